"""The processes that `stokehold up` runs. Each is the command that compose or a cluster would run."""

import sys
from collections.abc import Mapping
from pathlib import Path

from stokehold.background import blocking
from stokehold.loading import LoadingLines, why_it_cannot_start
from stokehold_cli.terminal import note
from stokehold_core.jobs.errors import StokeholdError
from stokehold_core.processes.launcher import ChildProcess, python_module
from stokehold_core.processes.readiness import all_warm, answers_http, workers_of
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store


class Component(ChildProcess):
    """One `stokehold` command, started again whenever it ends."""

    signals_before_kill = 1  # requests to stop that it gets as SIGTERM; the next one is SIGKILL

    def __init__(self, name: str, arguments: list[str], env: Mapping[str, str], logs: Path | None) -> None:
        command = python_module("stokehold_cli", name, *arguments)
        super().__init__(name, command, env=env, log_file=logs / f"{name}.log" if logs else None)
        self.has_started = False  # its latest process has been ready

    def keep_running(self) -> None:
        """Start it again if it ended after being ready. If it ended before that, end the stack."""
        if self.is_running():
            self.has_started = self.is_ready() or self.has_started
        elif self.has_started:
            note(f"{self.name} ended; starting it again")
            self.has_started = False
            self.spawn()
        else:
            self.is_ready()  # raises if it knows a better cause than the log's
            raise StokeholdError(f"{self.name} did not start: {self.last_words()}")


class Server(Component):
    def __init__(
        self, name: str, arguments: list[str], env: Mapping[str, str], logs: Path | None, host: str, port: int
    ) -> None:
        super().__init__(name, [*arguments, "--host", host, "--port", str(port)], env, logs)
        self.port, self._host = port, {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def is_ready(self) -> bool:
        return self.has_started or answers_http(self._host, self.port)


class Workers(Component):
    """The supervisor. On a terminal, each worker has one line that is redrawn until all have started."""

    signals_before_kill = 2  # it drains on the first, and hands its jobs back on the second

    def __init__(
        self, arguments: list[str], env: Mapping[str, str], logs: Path | None, fleet: Fleet, store: Store
    ) -> None:
        super().__init__("worker", arguments, env, logs)
        self._replicas = {name: model.replicas for name, model in fleet.models.items()}
        self._store = store
        # Logs on the terminal would break up lines that are redrawn.
        self.lines = LoadingLines(live=bool(logs) and sys.stderr.isatty())

    def is_ready(self) -> bool:
        workers = workers_of(self.process.pid, blocking(self._store.survey, *self._replicas))
        for worker in workers:
            if worker.state == "failed" and not self.has_started:
                log = f"\nthe log is {self.log_file}" if self.log_file else ""
                raise StokeholdError(why_it_cannot_start(worker) + log)
            self.lines.show(worker)
        if ready := all_warm(workers, self._replicas):
            self.lines.stop_redrawing()
            self._replicas = {}  # the fleet may change from now on, so after a restart any worker will do
        return ready
