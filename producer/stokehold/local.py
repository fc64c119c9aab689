"""A stack as child processes: that of `stokehold up`, of a run with no stack up, and of FakeFleet."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, TypeVar

from stokehold.background import blocking
from stokehold.loading import LoadingLines
from stokehold_core.jobs.errors import StokeholdError, Unavailable
from stokehold_core.jobs.status import ModelStatus, WorkerStatus
from stokehold_core.logs import note
from stokehold_core.processes.embedded import EmbeddedRedis, write_private
from stokehold_core.processes.launcher import POLL_SECONDS, ChildProcess, python_module
from stokehold_core.processes.readiness import workers_of
from stokehold_core.store import Store


def survey(redis_url: str) -> dict[str, ModelStatus]:
    async def ask() -> dict[str, ModelStatus]:
        async with Store(redis_url) as store:
            return {model.name: model for model in await store.survey()}

    return blocking(ask)


def write_fleet(fleet: Mapping[str, Any], file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_private(file, json.dumps(fleet, default=str))
    return file


class Component(ChildProcess):
    """A `stokehold` command, as compose or a cluster would run it. It starts at once."""

    signals_before_kill = 1  # requests to stop that it gets as SIGTERM; the next one is SIGKILL

    def __init__(self, name: str, arguments: list[str], env: Mapping[str, str], logs: Path | None) -> None:
        command = python_module("stokehold_cli", name, *arguments)
        super().__init__(name, command, env=env, log_file=logs / f"{name}.log" if logs else None)
        self.has_started = False  # its latest process has been ready
        self.spawn()


class Supervisor(Component):
    """A process and not an import, because the client never loads the worker's code."""

    signals_before_kill = 2  # it drains on the first, and hands its jobs back on the second
    waits_for: Literal["every worker", "every model", "any worker"] = "every worker"

    def __init__(self, arguments: list[str], env: Mapping[str, str], logs: Path | None) -> None:
        super().__init__("worker", arguments, env, logs)
        self.redis_url = env["STOKEHOLD_REDIS_URL"]
        self.workers: list[WorkerStatus] = []  # as `is_ready` last saw them; they are reported together

    def is_ready(self) -> bool:
        try:
            self.workers = workers_of(self.process.pid, survey(self.redis_url).values())
        except Unavailable:  # on a busy machine one look can time out, and the next will answer
            return False
        warm = [worker.model for worker in self.workers if worker.state in ("ready", "asleep")]
        is_enough = {
            "every worker": len(warm) == len(self.workers),
            "every model": all(worker.model in warm for worker in self.workers),
            "any worker": True,
        }
        return bool(warm) and is_enough[self.waits_for]


class LocalSupervisor(Supervisor):
    """Runs the workers of `fleet`, the tables of a fleet file. That file and the log go in `folder`."""

    def __init__(self, redis_url: str, fleet: Mapping[str, Any], folder: Path) -> None:
        self.fleet_file = write_fleet(fleet, folder / "fleet.json")
        super().__init__([str(self.fleet_file)], {"STOKEHOLD_REDIS_URL": redis_url}, folder)


C = TypeVar("C", bound=Component)


class LocalStack(ExitStack):
    """Closing it stops its components, and then its Redis. `lines` shows how the workers are.

    A `lasting` one starts again whatever ends after it has been ready, and waits for a start that is tried
    again. Any other has someone waiting for it, so it gives up.
    """

    def __init__(self, *, lasting: bool = False, lines: LoadingLines | None = None) -> None:
        super().__init__()
        self.components: list[Component] = []
        self._lasting, self._lines = lasting, lines
        self._redis: EmbeddedRedis | None = None

    def add_redis(self, redis: EmbeddedRedis) -> str:
        self._redis = self.enter_context(redis)
        return redis.url

    def add(self, component: C) -> C:
        self.components.append(self.enter_context(component))
        return component

    def is_running(self) -> bool:
        return all(process.is_running() for process in (self._redis, *self.components) if process)

    def wait_until_ready(self) -> None:
        while not self.check():
            time.sleep(POLL_SECONDS)

    def check(self) -> bool:
        """Whether every component has started. Raises once the stack cannot go on."""
        if self._redis and not self._redis.is_running():
            if not self._lasting:
                raise StokeholdError(f"the {self._redis.name} ended: {self._redis.last_words()}")
            note("redis ended; starting it again")
            self._redis.start()
        for component in self.components:
            self._check(component)
        return all(component.has_started for component in self.components)

    def _check(self, component: Component) -> None:
        has_ended = not component.is_running()  # read first, so that the workers' last states are seen
        is_ready = component.is_ready()
        if isinstance(component, Supervisor):
            self._check_workers(component, is_ready)
        if not has_ended:
            component.has_started |= is_ready
        elif component.has_started and self._lasting:
            note(f"{component.name} ended; starting it again")
            component.has_started = False
            component.spawn()
        else:
            what = "ended" if component.has_started else "did not start"
            raise StokeholdError(f"{component.name} {what}: {component.last_words()}{_log_of(component)}")

    def _check_workers(self, supervisor: Supervisor, is_ready: bool) -> None:
        for worker in supervisor.workers:
            has_failed_twice = worker.state == "backoff" and worker.restarts and not self._lasting
            if (worker.state == "failed" or has_failed_twice) and not supervisor.has_started:
                cause = worker.start_failure or worker.detail
                raise StokeholdError(f"model {worker.model} cannot start: {cause}{_log_of(supervisor)}")
            if self._lines:
                self._lines.show(worker)
        if is_ready:
            supervisor.waits_for = "any worker"  # after a restart, since the fleet may have changed
            if self._lines:
                self._lines.stop_redrawing()


def _log_of(component: Component) -> str:
    return f"\nthe log is {component.log_file}" if component.log_file else ""
