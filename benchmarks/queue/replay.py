"""Redis's CPU for a job at the load of many GPUs, on a machine too small to run their workers.

Only their calls to Redis are made. Each worker is a thread that runs the real claim, lease and store steps,
and ends each job when its GPU would. Clients submit prepared jobs at random times, one by one, hear of each
result and acknowledge it. Redis's CPU is that of its main thread, which is what limits it.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import orjson
import uvloop

from benchmarks.queue.scale import (
    ANSWER_TOKENS,
    GPU_TASKS_PER_SECOND,
    PROMPT,
    PROMPT_TOKENS,
    SLOTS,
    STEP_SECONDS,
)
from benchmarks.support.common import Report
from stokehold.coalescer import Coalescer
from stokehold.receipts import Receipts
from stokehold_core.celery.messages import JobOptions, make_order
from stokehold_core.celery.outcomes import encode_success
from stokehold_core.connection import connect
from stokehold_core.jobs.requests import parse_request
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.services.upkeep import keep_up, registrations
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store
from stokehold_core.store.records import Claim, Order, Outcome
from stokehold_worker.tasks.cycle import Cycle
from stokehold_worker.tasks.decode import Work
from stokehold_worker.tasks.events import Ended
from stokehold_worker.tasks.held import HeldTask
from stokehold_worker.tasks.lease import Lease
from stokehold_worker.tasks.notifications import Notifications

_FLEET = Fleet(models={"chat": {"model": "fake", "backend": "fake", "slots": SLOTS}})
_REQUEST = parse_request("generate", PROMPT, {"max_tokens": ANSWER_TOKENS})
_ANSWER = {
    "model": "chat",
    "text": (2 * PROMPT)[: len(PROMPT) * ANSWER_TOKENS // PROMPT_TOKENS],
    "choices": [{"index": 0, "text": None, "finish_reason": "length"}],
    "usage": {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": ANSWER_TOKENS, "cached_tokens": 0},
}
_JOB_SECONDS = ANSWER_TOKENS * STEP_SECONDS


class _Worker:
    """Stands in for Celery's event loop, the decode step and the engine."""

    def __init__(self, url: str, number: int) -> None:
        redis, model, self._loop = connect(url), _FLEET.models["chat"], uvloop.new_event_loop()
        notifications = Notifications(redis, model.name)
        lease = Lease(redis, model, f"chat-{number}@replay")
        self._cycle = Cycle(lease, notifications, model, None, None, None, None, lambda: None)
        self._cycle.decoder = self._cycle.runner = self
        self._running: deque[tuple[float, Work]] = deque()
        notifications.open(self)
        self._loop.call_later(random.uniform(0, STEP_SECONDS), self._step)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def add_reader(self, socket: Any, *call: Any) -> None:
        self._loop.add_reader(socket, self._then_cycle, *call)

    def call_later(self, seconds: float, *call: Any) -> asyncio.TimerHandle:
        return self._loop.call_later(seconds, self._then_cycle, *call)

    def decode(self, claim: Claim) -> Work:
        return Work(HeldTask(claim.id, claim.record), SimpleNamespace(size=1), None, None)

    def start(self, batch: list[Work]) -> None:
        # Answers differ in length, so jobs that were claimed together end apart.
        ends = [(time.monotonic() + _JOB_SECONDS * random.uniform(0.8, 1.2), work) for work in batch]
        self._running = deque(sorted([*self._running, *ends], key=lambda entry: entry[0]))

    def _then_cycle(self, callback: Callable[..., None], *arguments: Any) -> None:
        callback(*arguments)
        self._cycle.run()

    def _step(self) -> None:
        self._loop.call_later(STEP_SECONDS, self._step)
        while self._running and self._running[0][0] <= time.monotonic():
            task = self._running.popleft()[1].task
            result = _ANSWER | {"queue_seconds": task.record["started"] - task.record["at"]}
            outcome = Outcome(encode_success(task.id, result), None, PROMPT_TOKENS, ANSWER_TOKENS)
            self._cycle.events.append(Ended(task, outcome))
        self._cycle.run()


def _run_workers(url: str, count: int) -> None:
    for number in range(count):
        _Worker(url, number)
    threading.Event().wait()


async def _client(url: str, name: str, orders: list[Order], rate: float, waits: list[float]) -> None:
    async with Store(url) as store:
        submit = Coalescer(lambda batch: store.submit(batch, name))
        receipts, listening, unheard = (
            Receipts(store.acknowledge),
            asyncio.Event(),
            {order.id for order in orders},
        )

        def hear(message: bytes) -> None:
            for _, id, _, outcome in orjson.loads(message):
                unheard.remove(id)
                waits.append(outcome["result"]["queue_seconds"])
                receipts.on_read(id)

        listener = asyncio.create_task(store.listen(name, listening.set, hear))
        await listening.wait()
        due = time.monotonic()
        for order in orders:
            due += random.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
            submit(order)
        async with asyncio.timeout(10 * _JOB_SECONDS):  # which fails the run if a job is refused or lost
            while unheard:
                await asyncio.sleep(0.1)
        listener.cancel()
        await receipts.close()


async def _measure(url: str, plan: argparse.Namespace) -> dict[str, float]:
    rate, [model] = plan.gpus * GPU_TASKS_PER_SECOND / plan.clients, registrations(_FLEET)
    count, waits = int(rate * (plan.seconds + 1.4 * _JOB_SECONDS)), list[float]()
    tenants = [f"tenant-{n}" if plan.tenants else None for n in range(plan.clients)]
    orders = [
        [make_order(model, _REQUEST, JobOptions(tenant=tenant)) for _ in range(count)] for tenant in tenants
    ]
    async with Store(url) as store:

        async def reading() -> list[float]:
            facts = await store.redis.info("cpu", "commandstats")
            cpu = facts["used_cpu_sys_main_thread"] + facts["used_cpu_user_main_thread"]
            return [time.monotonic(), len(waits), cpu, facts["cmdstat_evalsha"]["calls"]]

        upkeep = asyncio.create_task(keep_up(store, lambda: _FLEET))
        while await store.redis.zcard("stokehold:leases") < plan.gpus:
            await asyncio.sleep(0.1)
        clients = asyncio.gather(
            *(_client(url, f"client-{n}", own, rate, waits) for n, own in enumerate(orders))
        )
        await asyncio.sleep(1.3 * _JOB_SECONDS)  # until as many jobs end as begin
        before = await reading()
        await asyncio.sleep(plan.seconds)
        seconds, jobs, cpu, calls = (
            after - first for after, first in zip(await reading(), before, strict=True)
        )
        await clients
        upkeep.cancel()
        [status] = await store.survey()
    percentiles = statistics.quantiles(waits, n=100)
    return {
        "Redis's CPU, ms a job": round(1e3 * cpu / jobs, 3),
        "jobs a second": round(jobs / seconds),
        "share of Redis's core": round(cpu / seconds, 2),
        "scripts run for a job": round(calls / jobs, 2),
        "wait for a worker, median ms": round(1e3 * percentiles[49], 1),
        "wait for a worker, p99 ms": round(1e3 * percentiles[98], 1),
        "jobs taken over": status.totals["redelivered"],
    }


def one_run(plan: argparse.Namespace) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory(prefix="stokehold-replay-") as folder,
        EmbeddedRedis(Path(folder), settings={"appendfsync": plan.fsync}) as redis,
    ):
        workers = multiprocessing.get_context("spawn").Process(
            target=_run_workers, args=(redis.url, plan.gpus)
        )
        workers.start()
        try:
            return uvloop.run(_measure(redis.url, plan))
        finally:
            workers.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=50, help="workers, each given one GPU's load")
    parser.add_argument(
        "--clients", type=int, default=8, help="each with its own connections, as a gateway has"
    )
    parser.add_argument("--tenants", action="store_true", help="give each client a tenant of its own")
    parser.add_argument("--seconds", type=float, default=10, help="of each run, once its load is steady")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--fsync", choices=["always", "everysec"], default="always", help="Redis's appendfsync"
    )
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    plan = parser.parse_args()
    runs, report = [one_run(plan) for _ in range(plan.runs)], Report(plan.output)
    for name in runs[0]:
        figures = sorted(run[name] for run in runs)
        report.add(name, {"median": statistics.median(figures), "range": [figures[0], figures[-1]]})
    if report.figures["jobs a second"]["median"] < 0.97 * plan.gpus * GPU_TASKS_PER_SECOND:
        raise SystemExit("this machine did not keep up the load, so these figures are for a lighter one")


if __name__ == "__main__":
    main()
