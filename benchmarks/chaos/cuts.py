"""The faults of a run on three hosts: cuts of the network, and a Redis that is full."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from redis import OutOfMemoryError

from benchmarks.chaos.checker import Fault
from benchmarks.chaos.clients import App
from benchmarks.chaos.cluster import GATEWAY_PORT, REDIS_PORT, Cluster
from benchmarks.chaos.network import Direction, Host
from benchmarks.chaos.workload import Order
from stokehold_core.store import Store

_WAYS: dict[str, list[Direction]] = {"to Redis": ["out"], "from Redis": ["in"], "both ways": ["in", "out"]}
_LEASES = {"under a lease": (0.3, 0.7), "over a lease": (1.3, 2.0)}
_LONGEST_STRING = 500 * 2**20
_LOOK_SECONDS = 0.2
_MEETING_SECONDS = 15


class Cutter:
    def __init__(self, cluster: Cluster, store: Store, apps: list[App], seed: int) -> None:
        self.faults: list[Fault] = []
        self.missed: list[str] = []  # faults that nobody met
        self.waiting = 0  # faults that have yet to begin
        self._cluster, self._store, self._apps = cluster, store, apps
        self._draw = random.Random(f"faults {seed}")
        self._whole = list(cluster.network.hosts)
        self._host_cuts, self._gateway, self._filling = asyncio.Semaphore(2), asyncio.Lock(), asyncio.Lock()
        # Each returns when it began, and whether anything met it.
        self._blows: dict[str, Callable[[], Awaitable[tuple[float, bool]]]] = {}
        for length, leases in _LEASES.items():
            for way, directions in _WAYS.items():
                self._blows[f"host cut {way}, {length}"] = partial(self._cut_host, directions, leases)
            self._blows[f"gateway cut from its clients, {length}"] = partial(self._cut_gateway, leases)
        self._blows["Redis full"] = self._fill_redis

    def schedule(self, count: int) -> list[str]:
        """Every kind once, in a drawn order, and so on."""
        decks = (self._draw.sample(list(self._blows), len(self._blows)) for _ in range(count))
        return [kind for deck in decks for kind in deck][:count]

    async def strike(self, kind: str) -> None:
        self.waiting += 1
        began, was_met = await self._blows[kind]()
        self.faults.append(Fault(kind, began, time.time(), lethal=kind.startswith("host")))
        self.missed += [] if was_met else [kind]

    async def _cut_host(self, directions: list[Direction], leases: tuple[float, float]) -> tuple[float, bool]:
        async with self._host_cuts:
            self._whole.remove(host := self._draw.choice(self._whole))
            try:
                return await self._cut(host, directions, REDIS_PORT, leases)
            finally:
                self._whole.append(host)

    async def _cut_gateway(self, leases: tuple[float, float]) -> tuple[float, bool]:
        async with self._gateway:
            directions = self._draw.choice(list(_WAYS.values()))
            return await self._cut(self._cluster.network.office, directions, GATEWAY_PORT, leases)

    async def _cut(
        self, host: Host, directions: list[Direction], port: int, leases: tuple[float, float]
    ) -> tuple[float, bool]:
        """It is timed from the first packet that meets it, since an earlier cut may have left TCP waiting."""
        with host.cut(directions, port=port) as dropped:
            began = time.time()
            while not dropped() and time.time() < began + _MEETING_SECONDS:
                await asyncio.sleep(_LOOK_SECONDS)
            self.waiting -= 1
            await asyncio.sleep(self._draw.uniform(*leases) * self._cluster.lease_seconds)
            return began, dropped() > 0

    async def _fill_redis(self) -> tuple[float, bool]:
        """To its limit, and again as it drops results. Those are read once more first, for the checker."""
        async with self._filling:
            for app in self._apps:
                await app.read_the_latest_again()
            self.waiting -= 1
            began, refusals = time.time(), sum(app.refusals_as_full for app in self._apps)
            end = began + self._draw.uniform(0.5, 1.6) * self._cluster.lease_seconds
            keys = await self._top_up([])
            probe = asyncio.create_task(self._apps[0].place(Order("generate", f"probe{began}", 3)))
            while time.time() < end:
                await asyncio.sleep(_LOOK_SECONDS)
                keys = await self._top_up(keys)
            await self._store.redis.delete(*keys)
            await probe  # a job of its own, in case no other came
            return began, sum(app.refusals_as_full for app in self._apps) > refusals

    async def _top_up(self, keys: list[str]) -> list[str]:
        keys = [*keys, f"ballast:{len(keys)}"]
        memory = await self._store.redis.info("memory")
        with suppress(OutOfMemoryError):
            room = memory["maxmemory"] - memory["used_memory"]
            await self._store.redis.setrange(keys[-1], min(max(room, 0), _LONGEST_STRING), "x")
        return keys
