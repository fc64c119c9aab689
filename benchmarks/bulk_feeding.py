"""Where a generate run's time goes outside the engine: before its first row, between rows, after its last.

The engine is the fake, at a fixed pace, and logs when each row starts and ends.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import Report, chat_lengths, running_fleet
from stokehold import Client

BATCH, SLOTS = 448, 504  # an engine's, and what a worker gives it
_WORDS = ("what", "is", "the", "best", "way", "to", "keep", "every", "boiler", "fed", "with", "coal")


def measure(lengths: list[tuple[int, int]], step_seconds: float, folder: Path) -> dict[str, float]:
    draw, log = random.Random(0), folder / "engine.log"
    prompts = [" ".join(draw.choices(_WORDS, k=prompt)) for prompt, _ in lengths]
    params = [{"max_tokens": answer} for _, answer in lengths]
    pq.write_table(pa.table({"prompt": prompts, "sampling_params": params}), folder / "in.parquet")
    engine = {"token_seconds": step_seconds, "in_step": True, "max_model_len": 4096, "run_log": str(log)}
    model = {"model": "fake", "backend": "fake", "gpus": [], "slots": SLOTS, "engine": engine}
    with running_fleet({"chat": model}) as fleet, Client(fleet.redis_url) as client:
        client.run(prompts[:1], folder / "warm-up", model="chat", task="generate", params={"max_tokens": 1})
        log.unlink()
        began = time.time()
        client.run(folder / "in.parquet", folder / "out", model="chat", task="generate")
        returned = time.time()

    events = [line.split() for line in log.read_text().splitlines()]
    times = np.array([float(event[-1]) for event in events])
    starts = np.array([event[0] != "end" for event in events])
    running = np.minimum(np.cumsum(np.where(starts, 1, -1)), BATCH)
    full, last_start = np.argmax(running == BATCH), np.flatnonzero(starts)[-1]
    filled = np.average(running[full:last_start], weights=np.diff(times)[full:last_start]) / BATCH
    return {
        "seconds in all": returned - began,
        "seconds until the first row starts": times[0] - began,
        "seconds until the batch is full": times[full] - began,
        "share of the batch filled, from then until the last row starts": float(filled),
        "seconds from the last row's end until the output is complete": returned - times[-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    report = Report(parser.parse_args().output)
    # The sizes and the pace of the two cases in bulk_generation.py.
    cases = {"chat lengths": (chat_lengths(1500, 102), 0.02), "long prompts": ([(2024, 8)] * 1500, 1.0)}
    for case, (lengths, step_seconds) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, value in measure(lengths, step_seconds, Path(folder)).items():
                report.add(f"{case}: {name}", value)


if __name__ == "__main__":
    main()
