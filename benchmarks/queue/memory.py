"""What a finished job takes in Redis; and results of ten times `maxmemory`, collected in several orders.

The reader starts only once the fleet has stopped for lack of room. The peak is Redis's `used_memory_peak`.
"""

import argparse
import asyncio
import random
import time
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.queue.scale import bench
from benchmarks.support.common import Report, running_fleet
from stokehold import AsyncClient, AsyncJob
from stokehold_core.store import Store
from stokehold_core.store.keys import key

MIB = 2**20
_TEXTS, _DIMENSIONS = 200, 1440  # about 1.5 MiB of result for each job
_MODEL = {
    "model": "fake",
    "backend": "fake",
    "gpus": [],
    "slots": 2048,
    "engine": {"dimensions": _DIMENSIONS},
}


async def finished_job_bytes(count: int, *, stream: bool) -> int:
    """With all its keys, once it is read. The list of the latest jobs does not count: it is bounded."""
    async with bench("no") as fleet:

        async def memory_after(jobs: int) -> int:
            for job in await asyncio.gather(*(fleet.submit(stream=stream) for _ in range(jobs))):
                await job.result()
            await asyncio.sleep(1)  # for the receipts
            await fleet.store.redis.delete(key("history", "chat"))
            return await fleet.memory()

        with fleet.start_worker().wait_until_ready():
            before = await memory_after(count // 10)
            return round((await memory_after(count) - before) / count)


async def _collect(jobs: list[AsyncJob[Any]], order: str) -> None:
    async def check(job: AsyncJob[Any]) -> None:
        if (await job.result(120)).vectors.shape != (_TEXTS, _DIMENSIONS):
            raise SystemExit(f"job {job.id} has the wrong result")

    if order == "all at once":
        await asyncio.gather(*map(check, jobs))
        return
    for job in jobs if order == "in order" else random.Random(0).sample(jobs, len(jobs)):
        await check(job)


async def measure(url: str, limit: int, order: str) -> dict[str, float]:
    async with Store(url) as store, AsyncClient(url) as client:
        first = await client.embed("mini", ["text"] * _TEXTS)
        await first.result()
        [(_, size)] = await store.tenants_and_sizes([first.id])
        texts = ([f"text {job} {n}" for n in range(_TEXTS)] for job in range(10 * limit // size + 1))
        jobs = await asyncio.gather(*(client.embed("mini", some, tenant="heavy") for some in texts))
        while not await store.is_held_back("heavy"):
            await asyncio.sleep(0.1)
        start = time.monotonic()
        await (await client.embed("mini", "a", tenant="other")).result(60)
        other_seconds, start = time.monotonic() - start, time.monotonic()
        await _collect(jobs, order)
        [model] = await store.survey()
        return {
            "jobs collected": len(jobs),
            "run twice": model.totals["redelivered"],
            "results against maxmemory": round(len(jobs) * size / limit, 1),
            "peak against maxmemory": round(
                (await store.redis.info("memory"))["used_memory_peak"] / limit, 2
            ),
            "seconds to collect": round(time.monotonic() - start, 1),
            "seconds for another tenant's job, when full": round(other_seconds, 2),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maxmemory", type=int, default=40, help="in MiB")
    parser.add_argument("--jobs", type=int, default=5000, help="to find the size of one")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    plan = parser.parse_args()
    report, limit = Report(plan.output), plan.maxmemory * MIB
    for kind in ("plain", "streamed"):
        size = uvloop.run(finished_job_bytes(plan.jobs, stream=kind == "streamed"))
        report.add(f"a finished job, {kind}: bytes", size)
    for order in ("in order", "all at once", "at random"):
        models = {"mini": _MODEL | {"replicas": plan.workers}}
        with running_fleet(models, redis_settings={"maxmemory": str(limit)}) as fleet:
            report.add(order, uvloop.run(measure(fleet.redis_url, limit, order)))


if __name__ == "__main__":
    main()
