"""One run: a calm start, jobs under faults, a quiet end, and the evidence."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.chaos.changes import Operator
from benchmarks.chaos.checker import Fault, Job
from benchmarks.chaos.clients import App
from benchmarks.chaos.cluster import Cluster, redis_on
from benchmarks.chaos.cuts import Cutter
from benchmarks.chaos.faults import Saboteur
from benchmarks.chaos.fleet import HOSTS, TOKEN_SECONDS, Fleet, Mode
from benchmarks.chaos.network import Network
from benchmarks.chaos.plain import PlainApp
from benchmarks.chaos.workload import PLAIN_JOBS, Order, orders
from stokehold import Unavailable
from stokehold_core.connection import text
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.store import Store
from stokehold_core.store.keys import key

_MAX_OPEN_ORDERS = 10_000
_MAX_OPEN_CHANGES = 8
_LONG_JOBS = 8
_START_SECONDS = 300
_REDIS_BYTES, _REDIS_BYTES_FOR_A_JOB = 64 * 2**20, 3000  # its limit, where it is to be filled


@dataclass(frozen=True)
class Plan:
    jobs: int = 100_000
    faults: int = 210
    applies: int = 100  # changes of a host's fleet file, among the faults
    fault_seconds: float = 1.5  # between faults, unless the jobs fall behind
    lease_seconds: float = 4
    patience: float = 60  # seconds with no news, after which the jobs still open are lost
    seed: int = 1
    mode: Mode = "stokehold"


@dataclass(frozen=True)
class Evidence:
    jobs: list[Job]
    faults: list[Fault]
    lasting_keys: list[str]
    processes: list[str]
    refusals: int
    missed: list[str]  # faults that nobody met
    operator: Operator | None


async def run(plan: Plan, folder: Path, network: Network | None) -> Evidence:
    """With a network, call it in its office."""
    limit = {"maxmemory": str(_REDIS_BYTES + _REDIS_BYTES_FOR_A_JOB * plan.jobs)}
    with redis_on(network.hosts[0], folder, limit) if network else EmbeddedRedis(folder / "redis") as redis:
        async with Store(redis.url) as store:
            game = _Run(plan, folder, network, redis, store)
            try:
                await game.play()
            finally:
                processes = game.fleet.stop(plan.patience)
            apps = [*game.apps, game.plain]
            for app in apps:
                await app.read_again()
            keys = await _lasting_keys(store)
    return Evidence(
        jobs=[job for app in apps for job in app.jobs],
        faults=game.saboteur.faults,
        lasting_keys=keys,
        processes=processes,
        refusals=sum(app.refusals for app in apps),
        missed=game.saboteur.missed if isinstance(game.saboteur, Cutter) else [],
        operator=game.operator,
    )


class _Run:
    def __init__(
        self, plan: Plan, folder: Path, network: Network | None, redis: EmbeddedRedis, store: Store
    ) -> None:
        self._plan, self._store = plan, store
        self.apps, self.plain = [App(redis.url)], PlainApp(redis.url)
        self.fleet: Fleet
        self.saboteur: Saboteur | Cutter
        self.operator: Operator | None = None
        if network:
            self.fleet = cluster = Cluster(network, redis, folder, plan.lease_seconds)
            self.apps.append(App(redis.url, cluster.gateway_url, cluster.api_key))
            self.saboteur = Cutter(cluster, store, self.apps, plan.seed)
        else:
            self.fleet = Fleet(redis, folder, plan.mode, plan.lease_seconds)
            self.saboteur = Saboteur(self.fleet, store, self.apps[0], plan.seed)
            if plan.mode == "stokehold":
                self.operator = Operator(self.fleet, store, self.saboteur, plan.seed, self._accept)
        self._open: set[asyncio.Task[None]] = set()
        self._news_at = time.monotonic()
        self._errors: list[BaseException] = []

    async def play(self) -> None:
        plan, polling = self._plan, asyncio.create_task(self.plain.poll())
        self.fleet.start_all()
        if not await self._comes_true(self._is_up, _START_SECONDS):
            raise RuntimeError(f"the fleet did not start; its logs are in {self.fleet.folder}")
        try:
            # With no fault about, jobs that outlast a lease must run once.
            tokens = int(1.5 * plan.lease_seconds / TOKEN_SECONDS)
            for number in range(_LONG_JOBS):
                self._place(Order("task" if plan.mode == "stock" else "stream", f"long{number}", tokens))
            await self._until_open(0)
            await self._storm()
            await self._until_open(0)
        finally:
            for task in (polling, *self._open):
                task.cancel()
        if plan.mode in ("stokehold", "hosts"):
            await self._comes_true(self._is_settled, plan.patience)

    async def _storm(self) -> None:
        """Faults keep step with jobs, so that on a slow machine they still meet a busy fleet."""
        plan, placed, applied = self._plan, _LONG_JOBS, 0
        operator = self.operator
        supply = orders(plan.seed, plain_only=plan.mode == "stock")
        for number, kind in enumerate(self.saboteur.schedule(plan.faults)):
            start, struck = time.monotonic(), False
            first, last = placed, plan.jobs * (number + 1) // plan.faults
            while placed < last or not struck or self._is_behind():
                share = min(1, (time.monotonic() - start) / plan.fault_seconds)
                while placed < first + (last - first) * share:
                    self._place(order := next(supply))
                    placed += order.jobs
                if share >= 0.5 and not struck:
                    self._spawn(self.saboteur.strike(kind))
                    struck = True
                    while operator and applied < plan.applies * (number + 1) // plan.faults:
                        self._spawn(operator.change())
                        applied += 1
                await asyncio.sleep(0.02)
                if not await self._until_open(_MAX_OPEN_ORDERS):
                    return

    def _is_behind(self) -> bool:
        if isinstance(self.saboteur, Cutter):
            return self.saboteur.waiting > 1
        return bool(self.operator and self.operator.pending > _MAX_OPEN_CHANGES)

    def _place(self, order: Order) -> None:
        if order.shape in PLAIN_JOBS:
            self._spawn(self.plain.place(order))
        else:  # a gateway takes the tenant from the key, so the jobs that name none go through it
            self._spawn(self.apps[0 if order.tenant else -1].place(order))

    async def _accept(self, order: Order) -> None:
        accepted = asyncio.Event()
        self._spawn(self.apps[0].place(order, accepted.set))
        await accepted.wait()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._open.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._open.discard(task)
        self._news_at = time.monotonic()
        if not task.cancelled() and (error := task.exception()):
            self._errors.append(error)

    async def _until_open(self, at_most: int) -> bool:
        """False if patience ran out first."""
        self._news_at = time.monotonic()
        while len(self._open) > at_most and time.monotonic() < self._news_at + self._plan.patience:
            await asyncio.sleep(0.1)
        for error in self._errors:
            raise error
        return len(self._open) <= at_most

    async def _is_up(self) -> bool:
        if self._plan.mode == "stock":
            return await self._store.redis.scard("_kombu.binding.celery.pidbox") == len(HOSTS)
        states = [worker.state for model in await self._store.survey() for worker in model.workers]
        return states.count("ready") + states.count("asleep") == self.fleet.size

    async def _is_settled(self) -> bool:
        """Whether every worker that has a process is up, and nothing is queued or held by the dead."""
        models, running = await self._store.survey(), self.fleet.workers()
        up = [w for m in models for w in m.workers if w.name in running and w.state in ("ready", "asleep")]
        idle = not any(model.waiting or model.running for model in models)
        return idle and len(up) == len(running) == await self._store.redis.zcard(key("leases"))

    async def _comes_true(self, probe: Callable[[], Awaitable[bool]], seconds: float) -> bool:
        give_up = time.monotonic() + seconds
        while time.monotonic() < give_up:
            with suppress(Unavailable):
                if await probe():
                    return True
            await asyncio.sleep(0.2)
        return False


async def _lasting_keys(store: Store) -> list[str]:
    keys, lasting = iter([name async for name in store.redis.scan_iter(count=10_000)]), []
    while batch := list(itertools.islice(keys, 10_000)):
        async with store.redis.pipeline(transaction=False) as lifetimes:
            for name in batch:
                lifetimes.ttl(name)
            lasting += [
                text(name) for name, ttl in zip(batch, await lifetimes.execute(), strict=True) if ttl == -1
            ]
    return lasting
