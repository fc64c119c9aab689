"""A Redis and workers that a client starts for its own runs, when no running stack has the model."""

import asyncio
import os
import shutil
import signal
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from stokehold.link import Link
from stokehold.loading import LoadingLines
from stokehold.local import LocalStack, Supervisor, write_fleet
from stokehold_core import extras
from stokehold_core.jobs.errors import StokeholdError, Unavailable
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.model import Workload

_POLL_SECONDS = 0.08
_WATCH_SECONDS = 1
# A run's output is its record, so this Redis need keep nothing.
_IN_MEMORY_ONLY = {"appendonly": "no"}


class TemporaryStack:
    """It has a port and a folder of its own, and no other program can find it."""

    link: Link  # once it has started

    def __init__(self) -> None:
        self.fleet = Fleet()  # empty until a run takes it
        self.runs = 0  # those that use it now
        self.is_sound = False  # its engines have loaded, and it has not ended since
        self.workloads = defaultdict[str, Workload](Workload)  # of all its runs so far
        self._told: dict[str, Workload] = {}
        self._owner = os.getpid()
        self._guard = threading.Lock()
        self._processes = LocalStack(lines=LoadingLines(live=False))
        self._is_stopped = self._keep_logs = False

    @property
    def is_ours(self) -> bool:
        """False after a fork: the processes are the parent's."""
        return self._owner == os.getpid()

    @property
    def has_died(self) -> bool:
        return self.is_sound and not self._processes.is_running()

    async def wait_until_warm(self) -> None:
        while not await asyncio.to_thread(self._check):
            await asyncio.sleep(_POLL_SECONDS)
        self.is_sound = True

    async def watch(self) -> None:
        """Raises once the stack has ended, since a run would wait for it for ever."""
        while True:
            await asyncio.to_thread(self._check)
            await asyncio.sleep(_WATCH_SECONDS)

    def _check(self) -> bool:
        with self._unless_stopped():
            if not self._told:
                self._start()
        try:
            # Outside the guard, since it needs the background loop, on which a dropped client may stop us.
            is_ready = self._processes.check()
        except StokeholdError as error:
            with self._unless_stopped():
                advice = "\nthe same command resumes" if self.is_sound else ""
                self.is_sound, self._keep_logs = False, True
            raise StokeholdError(f"{error}{advice}") from None
        with self._unless_stopped():
            if is_ready and any(now.outgrows(self._told[name]) for name, now in self.workloads.items()):
                self._tell_fleet()
                self._supervisor.process.send_signal(signal.SIGHUP)
        return is_ready

    @contextmanager
    def _unless_stopped(self) -> Iterator[None]:
        with self._guard:
            if self._is_stopped:
                raise Unavailable("the stack that this run was to use has been stopped")
            yield

    def _start(self) -> None:
        if not self._processes.components:
            self.spawn()
        self._tell_fleet()

    def spawn(self) -> None:
        """Redis, and a supervisor that loads nothing until it is told the fleet."""
        folder = Path(tempfile.mkdtemp(prefix="stokehold-"))
        self._fleet_file = folder / "fleet.json"
        self._processes.callback(self._clean_up, folder)
        redis = EmbeddedRedis(folder, settings=_IN_MEMORY_ONLY)
        redis.stop_seconds = 0
        self.link = Link(self._processes.add_redis(redis))
        arguments, env = [str(self._fleet_file), "--wait-for-file"], {"STOKEHOLD_REDIS_URL": redis.url}
        self._supervisor = self._processes.add(Supervisor(arguments, env, folder))
        self._supervisor.waits_for = "every model"  # the other workers join the run as they are ready

    def _tell_fleet(self) -> None:
        """The supervisor suits each model to its workload."""
        self._told = dict(self.workloads)
        # Nobody collects a job that ends after its run, so there is nothing to drain.
        models = {
            name: model.model_dump(mode="json", exclude_unset=True)
            | {"drain_seconds": 0, "workload": self._told[name].model_dump()}
            for name, model in self.fleet.models.items()
        }
        write_fleet({"models": models}, self._fleet_file)

    def stop(self) -> None:
        if self.is_ours:
            with self._guard:
                self._is_stopped, self.is_sound = True, False
                self._processes.close()

    def _clean_up(self, folder: Path) -> None:
        if self._keep_logs:
            self._fleet_file.unlink(missing_ok=True)  # it may hold a token
        else:
            shutil.rmtree(folder, ignore_errors=True)


class TemporaryStacks:
    """One client's. A stack stays warm until the client is closed or dropped, or another is needed."""

    def __init__(self) -> None:
        self._stacks: list[TemporaryStack] = []
        self._guard = threading.Lock()
        weakref.finalize(self, _stop_all, self._stacks)

    def is_warm(self, fleet: Fleet) -> bool:
        return any(_can_serve(stack, fleet) and stack.is_sound for stack in list(self._stacks))

    @asynccontextmanager
    async def head_start(self, link: Link) -> AsyncIterator[None]:
        """With no stack to be found, a supervisor does its imports while the run does its own and checks."""
        if not (link.has_url or self._stacks or extras.missing("worker")):
            with self._guard, suppress(StokeholdError, OSError):  # a run that needs it meets the fault again
                self._stacks.append(spare := TemporaryStack())
                spare.spawn()
        try:
            yield
        finally:
            await self._stop(lambda stack: not stack.fleet.models)

    @asynccontextmanager
    async def using(
        self, fleet: Fleet, workloads: Mapping[str, Workload] | None = None
    ) -> AsyncIterator[TemporaryStack]:
        """The stack that runs this fleet. It may still have to start. `workloads` are by model."""
        with self._guard:
            stack = next((stack for stack in self._stacks if _can_serve(stack, fleet)), None)
            if stack is None:
                self._stacks.append(stack := TemporaryStack())
            stack.fleet = fleet
            stack.runs += 1
            for name in fleet.models:
                stack.workloads[name] += (workloads or {}).get(name, Workload(is_open_ended=True))
        try:
            await self._stop(_is_idle)  # they hold the GPU that this one needs
            yield stack
        finally:
            with self._guard:
                stack.runs -= 1
            if not stack.is_sound:
                await self._stop(_is_idle)

    async def close(self) -> None:
        await self._stop(lambda _: True)

    async def _stop(self, is_chosen: Callable[[TemporaryStack], bool]) -> None:
        with self._guard:
            chosen = list(filter(is_chosen, self._stacks))
            self._stacks[:] = [stack for stack in self._stacks if stack not in chosen]
        await _close(chosen)


def _is_idle(stack: TemporaryStack) -> bool:
    return not stack.runs


def _can_serve(stack: TemporaryStack, fleet: Fleet) -> bool:
    return stack.is_ours and (stack.fleet == fleet or not stack.fleet.models) and not stack.has_died


async def _close(stacks: list[TemporaryStack]) -> None:
    if not stacks:
        return
    try:
        for stack in stacks:
            if hasattr(stack, "link"):
                await stack.link.close()
    finally:
        await asyncio.to_thread(_stop_all, stacks)


def _stop_all(stacks: list[TemporaryStack]) -> None:
    for stack in stacks:
        stack.stop()
