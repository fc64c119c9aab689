"""Generation from file to file: `client.run` against `LLM.generate`, and the wait of interactive jobs.

Both engines are on the GPU at once, so `--engine` must give each its share: set `kv_cache_memory_bytes`, and
a `gpu_memory_utilization` under a half.
"""

import argparse
import asyncio
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bulk.comparison import CASES, LONGEST, Comparison
from benchmarks.bulk.contenders import NAME, write_work
from benchmarks.support.chat_requests import chat_work, ending_at_a_stop
from benchmarks.support.common import Report
from stokehold import AsyncClient
from stokehold_core.store import Store

_PROBE_SECONDS = 8
_SETTLING_SECONDS = 4  # at first the engine only reads prompts, and no answer ends


def interactive_waits(
    redis_url: str, backlog: Path, params: dict[str, Any], prompts: list[str], rate: float
) -> dict[str, float]:
    """Jobs arrive at a steady rate, while a bulk run fills the fleet and has tasks waiting."""

    async def ask(client: AsyncClient, prompt: str, delay: float) -> tuple[float, float]:
        await asyncio.sleep(delay)
        started, first_token = time.perf_counter(), 0.0
        job = await client.generate(NAME, prompt, max_tokens=2, ignore_eos=True, stream=True)
        async for _ in job.stream():
            first_token = first_token or time.perf_counter()
        return (await job.result()).queue_seconds, first_token - started

    async def measure() -> dict[str, float]:
        async with AsyncClient(redis_url) as client, Store(redis_url) as store:
            options = {"task": "generate", "chat": False, "params": params, "overwrite": True}
            run = client.run(backlog, backlog.with_suffix(""), model=NAME, **options)
            bulk = asyncio.create_task(run)
            while not bulk.done() and not (
                (status := (await store.survey(NAME))[0]).running and status.waiting
            ):
                await asyncio.sleep(0.1)
            await asyncio.sleep(_SETTLING_SECONDS)
            probes = (ask(client, prompt, number / rate) for number, prompt in enumerate(prompts))
            waits, first_tokens = np.transpose(await asyncio.gather(*probes)) * 1e3
            [status] = await store.survey(NAME)
            bulk.cancel()
            with suppress(asyncio.CancelledError):
                await bulk
        return {
            "interactive p95 queue wait ms": float(np.percentile(waits, 95)),
            "interactive median first token ms": float(np.median(first_tokens)),
            "interactive p95 first token ms": float(np.percentile(first_tokens, 95)),
            "bulk tasks still waiting (0 voids these figures)": status.waiting,
        }

    return asyncio.run(measure())


def _case(given: str) -> tuple[str, int]:
    name, _, rows = given.partition(":")
    if name not in CASES or not rows.isdigit():
        raise argparse.ArgumentTypeError(f"give NAME:ROWS, with a name from {', '.join(CASES)}")
    return name, int(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a model id or folder")
    add("--cases", nargs="*", type=_case, default=[("unshared", 1500)], help=f"NAME:ROWS; {', '.join(CASES)}")
    add("--engine", type=json.loads, default={}, help="engine arguments for both, as JSON")
    add("--table", type=json.loads, default={}, help="more settings of the fleet's model, as JSON")
    add("--engines", type=int, default=1, help="also time so many bare engines, each on a share of the rows")
    add("--rounds", type=int, default=3)
    add("--probe-rate", type=float, default=20, help="interactive jobs a second; 0 for none")
    add("--probe-backlog", type=int, default=8000, help="rows of the run that they meet")
    add("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    report = Report(args.output)
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(args.model, Path(scratch))
        with comparison.loaded(args.engine, args.table, args.engines):
            for name, rows in args.cases:
                comparison.measure(report, name, rows, args.rounds)
            if args.probe_rate:
                redis_url = comparison.fleet.send("redis_url").wait(60)
                waits = probe(redis_url, args.model, Path(scratch), args.probe_backlog, args.probe_rate)
                for name, value in waits.items():
                    report.add(name, value)


def probe(redis_url: str, model: str, folder: Path, rows: int, rate: float) -> dict[str, float]:
    seed = time.time_ns()  # so that no cache has seen these prompts
    backlog = write_work(chat_work(model, rows, seed, LONGEST), folder / "backlog.parquet")
    prompts = [prompt for prompt, _ in chat_work(model, int(_PROBE_SECONDS * rate), seed + 1, longest=32)]
    return interactive_waits(redis_url, backlog, ending_at_a_stop(model, LONGEST), prompts, rate)


if __name__ == "__main__":
    main()
