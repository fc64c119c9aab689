"""A Redis and workers that a client starts for its own runs, when no running stack has the model."""

import asyncio
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from stokehold.link import Link
from stokehold.local import LocalSupervisor
from stokehold_core.jobs.errors import StokeholdError, Unavailable
from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.logs import note
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.processes.readiness import all_warm
from stokehold_core.settings.fleet import Fleet

_POLL_SECONDS = 0.25
_WATCH_SECONDS = 1
# A run's output is its record, so this Redis need keep nothing.
_IN_MEMORY_ONLY = {"appendonly": "no"}


class TemporaryStack:
    """It has a port and a folder of its own, and no other program can find it."""

    link: Link  # once it has started

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.runs = 0  # those that use it now
        self.is_sound = False  # its engines have loaded, and it has not ended since
        self._owner = os.getpid()
        self._guard = threading.Lock()
        self._processes = ExitStack()
        self._folder: Path | None = None
        self._told: set[str] = set()
        self._is_stopped = self._keep_logs = False

    @property
    def is_ours(self) -> bool:
        """False after a fork: the processes are the parent's."""
        return self._owner == os.getpid()

    async def wait_until_warm(self, *, aloud: bool) -> None:
        from stokehold.loading import LoadingLines, why_it_cannot_start  # rich is slow to import

        await asyncio.to_thread(self._start)
        lines = LoadingLines(live=False)
        one_of_each = dict.fromkeys(self.fleet.models, 1)  # the others join the run as they are ready
        while not self.is_sound:
            await asyncio.sleep(_POLL_SECONDS)
            ending = self.why_it_ended()  # read first, so that the survey has the workers' last states
            workers = await self._workers()
            for worker in workers:
                # A fleet tries again for ever. Someone waits for this run, so it gets one more try.
                if worker.state == "failed" or (worker.state == "backoff" and worker.restarts):
                    raise self._failure(why_it_cannot_start(worker))
                if aloud:
                    lines.show(worker)
            if ending:
                raise self._failure(ending)
            self.is_sound = all_warm(workers, one_of_each)

    async def watch(self) -> None:
        """Raises once the stack has ended, since a run would wait for it for ever."""
        while not (ending := self.why_it_ended()):
            await asyncio.sleep(_WATCH_SECONDS)
            self._tell_of_failed_starts(await self._workers())
        self.is_sound = False
        raise self._failure(f"{ending}\nthe same command resumes")

    async def _workers(self) -> list[WorkerStatus]:
        """Empty while Redis does not answer. `why_it_ended` tells whether it never will."""
        try:
            models = await self.link.session().store.survey()
        except Unavailable:
            return []
        return [worker for model in models for worker in model.workers]

    def _tell_of_failed_starts(self, workers: list[WorkerStatus]) -> None:
        for worker in workers:
            if worker.start_failure and worker.state != "ready" and worker.start_failure not in self._told:
                self._told.add(worker.start_failure)
                note(f"a replica of {worker.model} did not start: {worker.start_failure}")

    def why_it_ended(self) -> str | None:
        for process in (self._redis, self._supervisor):
            if not process.is_running():
                return f"this run's {process.name} ended: {process.last_words()}"
        return None

    def _failure(self, cause: str) -> StokeholdError:
        self._keep_logs = True
        return StokeholdError(f"{cause}\nthe log is {self._supervisor.log_file}")

    def _start(self) -> None:
        with self._guard:
            if self._is_stopped:
                raise Unavailable("the stack that this run was to use has been stopped")
            if self._folder:
                return
            folder = Path(tempfile.mkdtemp(prefix="stokehold-"))
            self._processes.callback(self._clean_up, folder)
            self._redis = self._processes.enter_context(EmbeddedRedis(folder, settings=_IN_MEMORY_ONLY))
            self.link = Link(self._redis.url)
            # Nobody collects a job that ends after its run, so there is nothing to drain.
            models = {
                name: model.model_dump(mode="json", exclude_unset=True) | {"drain_seconds": 0}
                for name, model in self.fleet.models.items()
            }
            supervisor = LocalSupervisor(self._redis.url, {"models": models}, folder)
            self._supervisor = self._processes.enter_context(supervisor)
            self._folder = folder

    def stop(self) -> None:
        if self.is_ours:
            with self._guard:
                self._is_stopped, self.is_sound = True, False
                self._processes.close()

    def _clean_up(self, folder: Path) -> None:
        if self._keep_logs:
            self._supervisor.fleet_file.unlink(missing_ok=True)  # it may hold a token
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
    async def using(self, fleet: Fleet) -> AsyncIterator[TemporaryStack]:
        """The stack that runs this fleet. It may still have to start."""
        with self._guard:
            stack = next((stack for stack in self._stacks if _can_serve(stack, fleet)), None)
            if stack is None:
                stack = TemporaryStack(fleet)
                self._stacks.append(stack)
            stack.runs += 1
        try:
            await self.stop_idle()  # they hold the GPU that this one needs
            yield stack
        finally:
            with self._guard:
                stack.runs -= 1
            if not stack.is_sound:
                await self.stop_idle()

    async def stop_idle(self) -> None:
        with self._guard:
            idle = [stack for stack in self._stacks if not stack.runs]
            self._stacks[:] = [stack for stack in self._stacks if stack.runs]
        await _close(idle)

    async def close(self) -> None:
        with self._guard:
            stacks = self._stacks.copy()
            self._stacks.clear()
        await _close(stacks)


def _can_serve(stack: TemporaryStack, fleet: Fleet) -> bool:
    has_died = stack.is_sound and stack.why_it_ended()
    return stack.is_ours and stack.fleet == fleet and not has_died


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
