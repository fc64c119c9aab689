"""What a task costs Redis in CPU and memory, and how the queue behaves when it is very deep.

Tasks pass through the real client and a real worker with the fake engine. Redis's CPU is
that of its main thread, which is what limits it.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.support.common import Report
from stokehold import AsyncClient, AsyncJob
from stokehold.local import LocalSupervisor
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.services.upkeep import register
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store

PROMPT_TOKENS, ANSWER_TOKENS = 150, 190
GPU_TASKS_PER_SECOND = 55  # an 8B model on an H100; with these answers, about 10,500 tokens a second
SLOTS = 512
STEP_SECONDS = SLOTS / 2 / GPU_TASKS_PER_SECOND / ANSWER_TOKENS  # which keeps an engine half full

_AT_ONCE = 2000
_WORDS = ("what", "is", "the", "best", "way", "to", "keep", "every", "boiler", "fed", "with", "coal")
PROMPT = " ".join(random.Random(0).choices(_WORDS, k=PROMPT_TOKENS))


class Bench:
    def __init__(
        self, url: str, folder: Path, store: Store, client: AsyncClient, model: dict[str, Any]
    ) -> None:
        self.store, self.client = store, client
        self.start_worker = lambda: LocalSupervisor(url, {"models": {"chat": model}}, folder)

    def submit(self, **options: Any) -> Awaitable[AsyncJob[Any]]:
        return self.client.generate("chat", PROMPT, max_tokens=ANSWER_TOKENS, **options)

    async def fill(self, count: int, **options: Any) -> None:
        for start in range(0, count, _AT_ONCE):
            await asyncio.gather(*(self.submit(**options) for _ in range(min(_AT_ONCE, count - start))))

    async def cpu(self) -> float:
        """Microseconds so far."""
        used = await self.store.redis.info("cpu")
        return 1e6 * (used["used_cpu_sys_main_thread"] + used["used_cpu_user_main_thread"])

    async def memory(self) -> int:
        used = await self.store.redis.info("memory")
        return used["used_memory"] - used["mem_clients_normal"] - used["mem_aof_buffer"]

    async def succeeded(self, at_least: int) -> int:
        while (count := (await self.store.survey())[0].totals["succeeded"]) < at_least:
            await asyncio.sleep(0.1)
        return count


@asynccontextmanager
async def bench(fsync: str, replicas: int = 1, **engine: Any) -> AsyncIterator[Bench]:
    model = {"model": "fake", "backend": "fake", "gpus": [], "replicas": replicas, "engine": engine}
    model |= {"slots": SLOTS, "max_backlog": 10**9, "drain_seconds": 0}
    with (
        tempfile.TemporaryDirectory(prefix="stokehold-scale-") as folder,
        EmbeddedRedis(Path(folder), settings={"appendfsync": fsync}) as redis,
    ):
        async with Store(redis.url) as store, AsyncClient(redis.url) as client:
            await register(store, Fleet(models={"chat": model}))
            yield Bench(redis.url, Path(folder), store, client, model)


async def at_pace(plan: argparse.Namespace, *, stream: bool) -> float:
    """CPU for each task, when they come one by one and keep each engine half full."""
    rate = plan.gpus * GPU_TASKS_PER_SECOND
    count = int(plan.seconds * rate)
    async with bench(plan.fsync, plan.gpus, token_seconds=STEP_SECONDS, in_step=True) as fleet:

        async def one(delay: float) -> None:
            await asyncio.sleep(delay)
            await (await fleet.submit(stream=stream)).result()

        with fleet.start_worker().wait_until_ready():
            await one(0)
            cpu = await fleet.cpu()
            await asyncio.gather(*(one(number / rate) for number in range(count)))
            return (await fleet.cpu() - cpu) / count


async def at_depth(depth: int, sample: int, fsync: str, report: Report) -> None:
    """Costs in full batches, with `depth` jobs of one tenant waiting."""

    def add(name: str, value: float) -> None:
        report.add(f"{depth} queued: {name}", round(value, 1))

    async with bench(fsync) as fleet:
        memory = await fleet.memory()
        await fleet.fill(depth - sample, tenant="heavy")
        cpu = await fleet.cpu()
        await fleet.fill(sample, tenant="heavy")
        add("Redis CPU to submit, µs a task", (await fleet.cpu() - cpu) / sample)
        add("memory, bytes a task", (await fleet.memory() - memory) / depth)
        add("one submit, median ms", await _median_ms(lambda: fleet.submit(tenant="heavy")))
        add("the last job's status, median ms", await _median_ms((await fleet.submit(tenant="heavy")).status))
        add("the fleet's status, median ms", await _median_ms(fleet.store.survey))
        with fleet.start_worker().wait_until_ready():
            done, cpu = await fleet.succeeded(1), await fleet.cpu()
            first = await (await fleet.submit(tenant="newcomer")).result()
            add("another tenant's first job waits, ms", 1e3 * first.queue_seconds)
            done = await fleet.succeeded(sample) - done
            add("Redis CPU to claim and finish, µs a task", (await fleet.cpu() - cpu) / done)


async def _median_ms(call: Callable[[], Awaitable[object]]) -> float:
    seconds = []
    for _ in range(101):
        start = time.perf_counter()
        await call()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


async def measure(plan: argparse.Namespace, report: Report) -> None:
    runs: dict[str, list[float]] = {"plain": [], "streamed": []}
    for _ in range(3):
        for kind in runs:
            runs[kind].append(await at_pace(plan, stream=kind == "streamed"))
    cpu = {}
    for kind in runs:
        least, cpu[kind], most = sorted(runs[kind])
        figures = {"median": round(cpu[kind]), "range": [round(least), round(most)]}
        report.add(f"{kind}: Redis CPU at the pace of {plan.gpus} GPUs, µs a task", figures)
        report.add(f"{kind}: share of Redis's core", cpu[kind] * plan.gpus * GPU_TASKS_PER_SECOND / 1e6)
    report.add("a streamed job's CPU against a plain one's", cpu["streamed"] / cpu["plain"])
    if not plan.depth:
        return
    sample = min(20_000, plan.depth)
    for size in sorted({sample, plan.depth}):
        await at_depth(size, sample, plan.fsync, report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=1_000_000, help="queued jobs; 0 leaves that part out")
    parser.add_argument("--seconds", type=float, default=15, help="of each run at the GPUs' pace")
    parser.add_argument("--gpus", type=int, default=1, help="workers, each given one GPU's load")
    parser.add_argument(
        "--fsync", choices=["always", "everysec"], default="always", help="Redis's appendfsync"
    )
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    uvloop.run(measure(arguments, Report(arguments.output)))


if __name__ == "__main__":
    main()
