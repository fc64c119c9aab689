"""A bulk run on many fake GPUs, against that many times a run on one. Each GPU gets as many rows in both.

The runner, Redis and the workers are real. Each engine only keeps the pace that an H200 was measured at.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.support.common import Report, running_fleet
from stokehold import Client


class Work(NamedTuple):
    rows_per_second: float  # of one GPU
    model: dict[str, Any]
    options: dict[str, Any]


WORKS = {
    # An 8B model that runs 512 answers of 190 tokens at once.
    "generate": Work(55, {"slots": 512, "engine": {"request_seconds": 512 / 55}}, {"max_tokens": 190}),
    # EmbeddingGemma on long documents. The texts here are short, since no GPU would tokenise them.
    "embed": Work(1716, {"slots": 2048, "engine": {"texts_per_second": 1716, "dimensions": 768}}, {}),
}


def rows_per_second(task: str, gpus: int, seconds: float, repeats: int) -> float:
    """The median, from the call to the finished output."""
    work, paces = WORKS[task], []
    rows = gpus * round(work.rows_per_second * seconds)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    model = {"model": "fake", "backend": "fake", "gpus": "all", "drain_seconds": 0} | work.model
    with running_fleet({"m": model}) as fleet, Client(fleet.redis_url) as client:
        if len(fleet.workers) != gpus:
            raise SystemExit(f"{len(fleet.workers)} workers started, and not {gpus}")
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(prefix="stokehold-many-gpus-") as name:
                source, output = Path(name, "in.parquet"), Path(name, "out")
                pq.write_table(pa.table({"text": [f"row {n} says hello" for n in range(rows)]}), source)
                began = time.monotonic()
                summary = client.run(source, output, model="m", task=task, **work.options)
                paces.append(rows / (time.monotonic() - began))
                written = sum(pq.read_metadata(part).num_rows for part in output.glob("*.parquet"))
                if (summary.ok, written) != (rows, rows):
                    raise SystemExit(f"of {rows} rows, {summary.ok} succeeded and {written} were written")
    return statistics.median(paces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=WORKS, default="generate")
    parser.add_argument("--gpus", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=18.6, help="of work for each GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    plan = parser.parse_args()
    report = Report(plan.output)
    one, many = (rows_per_second(plan.task, gpus, plan.seconds, plan.repeats) for gpus in (1, plan.gpus))
    report.add("rows a second on one GPU", one)
    report.add(f"rows a second on {plan.gpus}", many)
    report.add(f"against {plan.gpus} times one", many / (plan.gpus * one))


if __name__ == "__main__":
    main()
