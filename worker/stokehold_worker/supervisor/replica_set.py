"""The replicas that a supervisor has, and the tasks that keep them running."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from stokehold_core.coroutines import cancel
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.layout.placement import Placement, compete, sharing_groups
from stokehold_worker.supervisor.replica import Replica
from stokehold_worker.supervisor.turns.sharing import TurnScheduler


class _Driver(NamedTuple):
    replicas: list[Replica]
    task: asyncio.Task[None]
    scheduler: TurnScheduler | None  # None for a replica that always runs


class ReplicaSet:
    def __init__(self, placements: Sequence[Placement], context: Context) -> None:
        self.replicas = [Replica(placement, context, placement.replica) for placement in placements]
        self.drained_gone: list[Placement] = []  # of drained replicas that a change has yet to replace
        self._context = context
        self._drivers: list[_Driver] = []

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._drive(load=True)

    async def cancel(self) -> None:
        await cancel(*(driver.task for driver in self._drivers))

    def add(self, placement: Placement) -> Replica:
        """Call it while `changing`. A number is free only once its last worker has handed its jobs back."""
        taken = {replica.number for replica in self.replicas if replica.model.name == placement.model.name}
        number = next(number for number in itertools.count() if number not in taken)
        self.replicas.append(replica := Replica(placement, self._context, number))
        self._context.changes.notify()
        return replica

    async def remove(self, replica: Replica) -> None:
        """Lets its running jobs end. Call it while `changing`."""
        replica.retire()
        await replica.wait_until_down()
        self.replicas.remove(replica)
        self._context.changes.notify()

    @asynccontextmanager
    async def changing(self, *placements: Placement) -> AsyncIterator[None]:
        """Meanwhile no scheduler wakes, loads or unloads anything that competes with these."""
        held = [
            driver
            for driver in self._drivers
            if driver.scheduler and any(compete(r.placement, p) for r in driver.replicas for p in placements)
        ]
        for driver in held:
            assert driver.scheduler
            driver.scheduler.finishing = True
        if held:
            await asyncio.wait([driver.task for driver in held])
        try:
            yield
        finally:
            if not self._context.stopping:
                self._drive(load=False)

    async def release(self, replica: Replica) -> None:
        """Stop restarting a replica that has always run, so that a scheduler can take it over."""
        await cancel(*(d.task for d in self._drivers if d.replicas == [replica] and not d.scheduler))

    async def make_room(self, replica: Replica) -> None:
        """Put to sleep those of its share that it does not fit beside. Call it while `changing`."""
        if replica.model.share:
            group = next(group for group in _groups(self.replicas) if replica in group)
            others = [other for other in group if other is not replica]
            await TurnScheduler(others, self._context).make_room(replica)

    def _drive(self, *, load: bool) -> None:
        self._drivers = [driver for driver in self._drivers if not driver.task.done()]
        driven = {replica for driver in self._drivers for replica in driver.replicas}
        idle = [replica for replica in self.replicas if replica not in driven]
        for replica in idle:
            if not replica.placement.is_scheduled:
                self._drivers.append(
                    _Driver([replica], self._tasks.create_task(replica.keep_running()), None)
                )
        for group in _groups(idle):
            scheduler = TurnScheduler(group, self._context)
            self._drivers.append(_Driver(group, self._tasks.create_task(scheduler.run(load=load)), scheduler))


def _groups(replicas: list[Replica]) -> list[list[Replica]]:
    groups = sharing_groups([replica.placement for replica in replicas])
    return [[r for r in replicas if any(r.placement is placement for placement in group)] for group in groups]
