"""`stokehold apply` among the faults, and a watch on the workers that each change must leave alone."""

import asyncio
import copy
import itertools
import random
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.chaos.checker import Fault
from benchmarks.chaos.faults import Saboteur, is_serving
from benchmarks.chaos.fleet import HOSTS, VISITOR, Fleet, is_alive
from benchmarks.chaos.workload import Order
from stokehold import StokeholdError, Unavailable
from stokehold.local import write_fleet
from stokehold_cli.applying import Applier
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes

Tables = dict[str, dict[str, Any]]

_KINDS = ("revision", "bad revision", "replicas", "adapters", "aliases", "add and remove")
_VISITOR_JOBS = 30
_TRIES = 20  # of one change, since a fault may end its supervisor
_APPLY_SECONDS = 180
_REPORT_SECONDS = 15  # for a death to show in the status


class Operator:
    def __init__(
        self,
        fleet: Fleet,
        store: Store,
        saboteur: Saboteur,
        seed: int,
        accept: Callable[[Order], Awaitable[None]],
    ) -> None:
        """`accept` returns once the job is accepted."""
        self.changes: list[Fault] = []
        self.interrupted = self.watched = self.pending = 0
        self.restarted: list[str] = []  # workers of untouched models
        self.not_applied: list[str] = []
        self._fleet, self._store, self._saboteur, self._accept = fleet, store, saboteur, accept
        self._draw = random.Random(f"changes {seed}")
        self._numbers = itertools.count()
        self._locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._kinds = {
            host: itertools.cycle(self._draw.sample(_KINDS, len(_KINDS))) for host in range(len(HOSTS))
        }

    async def change(self) -> None:
        """The hosts take turns, and each goes through every kind."""
        number = next(self._numbers)
        host = number % len(HOSTS)
        self.pending += 1
        async with self._locks[host]:
            kind, touched, tables = self._next_change(host, number)
            began = time.time()
            for _ in range(_TRIES):
                if not (problem := await self._try(host, kind, touched, tables)):
                    self.changes.append(Fault(kind, began, time.time(), lethal=False))
                    break
                self.interrupted += 1
                await asyncio.sleep(1)
            else:
                self.not_applied.append(f"{kind} on host {host}: {problem}")
            if kind == "add a model" and not problem:  # these are still open when it is removed
                prompts = (uuid.uuid4().hex for _ in range(_VISITOR_JOBS))
                await asyncio.gather(*(self._accept(Order("stream", p, 20, touched)) for p in prompts))
        self.pending -= 1

    def _next_change(self, host: int, number: int) -> tuple[str, str | None, Tables]:
        """Its kind, the model that may get new workers, and the models after it."""
        tables, name, visitor = copy.deepcopy(self._fleet.tables[host]), HOSTS[host][0], f"{VISITOR}{host}"
        if tables.pop(visitor, None):
            return "remove a model", visitor, tables
        match kind := next(self._kinds[host]):
            case "revision":
                tables[name]["engine"]["revision"] = f"r{number}"
            case "bad revision":
                tables[name]["engine"]["no_such_argument"] = number
            case "replicas":
                tables[name]["replicas"] = 3 - tables[name]["replicas"]
            case "adapters":
                tables[name]["loras"] = {"style": f"adapters/v{number}"}
                return kind, None, tables
            case "aliases":
                tables[name]["aliases"] = [f"alias{number}"]
                return kind, None, tables
            case _:
                return (
                    "add a model",
                    visitor,
                    tables | {visitor: tables[name] | {"replicas": 1, "aliases": [], "slots": 2}},
                )
        return kind, name, tables

    async def _try(self, host: int, kind: str, touched: str | None, tables: Tables) -> str | None:
        """What went wrong, if anything."""
        supervisor, file, began = self._fleet.hosts[host], self._fleet.files[host], time.time()
        if not await self._has_read_its_file(supervisor):
            return "its host did not check in"
        untouched = {
            name: worker
            for name, (owner, worker) in self._fleet.workers().items()
            if owner is supervisor and name.partition(".")[0] != touched and is_serving(worker)
        }
        problem = "it was accepted" if kind == "bad revision" else None
        try:
            with Applier(self._store, write_fleet({"models": tables}, file), file.parent, str) as applier:
                async with asyncio.timeout(_APPLY_SECONDS):
                    await applier.apply(list(await applier.plan()), str)
        except TimeoutError:
            self.not_applied.append(problem := f"{kind} on host {host} did not end")
        except StokeholdError as error:
            problem = None if kind == "bad revision" and "no_such_argument" in str(error) else str(error)
        if self._fleet.hosts[host] is not supervisor:
            return "its host was replaced"
        if not problem and kind != "bad revision":
            self._fleet.tables[host] = tables
        self.watched += len(untouched)
        for name, worker in untouched.items():
            if not is_alive(worker) and not await self._met_a_fault(name, {supervisor, worker}, began):
                self.restarted.append(f"{name}, during: {kind}")
        return problem

    async def _has_read_its_file(self, supervisor: psutil.Process) -> bool:
        """One that is still starting would start on the new file, and no `apply` would have checked that."""
        give_up = time.monotonic() + _REPORT_SECONDS
        while is_alive(supervisor) and time.monotonic() < give_up:
            with suppress(Unavailable):
                if any(f".{supervisor.pid}@" in name for name in await Processes(self._store).running()):
                    return True
            await asyncio.sleep(0.2)
        return False

    async def _met_a_fault(self, name: str, processes: set[psutil.Process], since: float) -> bool:
        """A killer job strikes no process by name, so a death that the supervisor reports counts too."""
        give_up = time.monotonic() + _REPORT_SECONDS
        while processes.isdisjoint(self._saboteur.killed):
            with suppress(Unavailable):
                workers = [worker for model in await self._store.survey() for worker in model.workers]
                if any(w.name == name and w.last_death and w.last_death.time >= since for w in workers):
                    break
            if time.monotonic() > give_up:
                return False
            await asyncio.sleep(0.5)
        return True
