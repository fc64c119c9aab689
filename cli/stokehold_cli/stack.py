"""`stokehold up`: a stack's components as child processes, from their start to their end."""

import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import filelock

from stokehold.background import blocking
from stokehold.loading import LoadingLines
from stokehold.local import Component, LocalStack, Supervisor
from stokehold_cli.listening import Invitation
from stokehold_cli.terminal import show, table, without_login
from stokehold_core import extras
from stokehold_core.connection import URL_FILE, data_dir
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError
from stokehold_core.logs import note
from stokehold_core.processes.embedded import EmbeddedRedis, write_private
from stokehold_core.processes.launcher import free_port
from stokehold_core.processes.readiness import answers_http
from stokehold_core.settings.fleet import load_fleet
from stokehold_core.settings.fleet_file import APPLIED_VARIABLE, KEY_VARIABLE
from stokehold_core.store import Store

_FLOWER_PORT = 5555
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Server(Component):
    def __init__(
        self, name: str, arguments: list[str], env: Mapping[str, str], logs: Path | None, host: str, port: int
    ) -> None:
        super().__init__(name, [*arguments, "--host", host, "--port", str(port)], env, logs)
        self.port, self._host = port, {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def is_ready(self) -> bool:
        return self.has_started or answers_http(self._host, self.port)


class Stack:
    """Enter it, give it a Redis, add servers, and `run`. Leaving it stops whatever was started."""

    def __init__(self, source: str, folder: Path, *, verbose: bool) -> None:
        self._source, self._fleet = source, load_fleet(source)
        self._folder = folder.absolute()
        self._logs = None if verbose else self._folder / "logs"
        self._servers: list[Server] = []
        self._stop_requests = 0
        self._how_to_join = ""
        # Logs on the terminal would break up lines that are redrawn.
        self._lines = LoadingLines(live=bool(self._logs) and sys.stderr.isatty())
        self._processes = LocalStack(lasting=True, lines=self._lines)

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        pid_file = self._folder / "up.pid"
        try:
            self._processes.enter_context(filelock.FileLock(self._folder / "up.lock", blocking=False))
        except filelock.Timeout:
            owner = f" (process {pid_file.read_text()})" if pid_file.exists() else ""
            raise StokeholdError(
                f"a stack is already running in {self._folder}{owner}: "
                "stop it, or give this one another --data-dir"
            ) from None
        pid_file.write_text(str(os.getpid()))
        if self._logs:
            self._logs.mkdir(exist_ok=True, mode=0o700)
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_stop_signal)
        return self

    def __exit__(self, *_: object) -> None:
        with self._processes:
            self._lines.stop_redrawing()
            self._stop(self._processes.components)

    def use_redis(self, url: str | None, listen: str | None) -> None:
        """With no URL, start the folder's own. Other machines can reach that at `listen`."""
        if url and listen:
            raise InvalidRequest(
                "--listen is for the Redis that `up` starts. With your own, give each machine the "
                f"same STOKEHOLD_REDIS_URL and {KEY_VARIABLE}, and run `stokehold worker` on the others"
            )
        invitation = Invitation(listen, self._folder) if listen else None
        host, port = (invitation.host, invitation.port) if invitation else (None, None)
        url = url or self._processes.add_redis(
            EmbeddedRedis.kept_in(self._folder / "redis", host=host, port=port)
        )
        self._url, self._env = url, {"STOKEHOLD_REDIS_URL": url, "STOKEHOLD_DATA_DIR": str(self._folder)}
        if invitation:
            self._env[KEY_VARIABLE] = invitation.key
            self._how_to_join = f"\n{invitation.issue(url)}\n"
        for risk in blocking(Store(url).risks):
            note(f"warning: {risk}")
        write_private(self._folder / URL_FILE, url)

    def add_gateway(self, host: str | None, port: int | None) -> None:
        host = host or self._fleet.gateway.host
        port = (self._fleet.gateway.port if port is None else port) or free_port()
        self._add_server("gateway", [self._source], host, port, "--port")

    def add_flower(self, port: int | None) -> None:
        if port is None and not self._why_taken("127.0.0.1", _FLOWER_PORT):
            port = _FLOWER_PORT
        self._add_server("flower", [], "127.0.0.1", port or free_port(), "--flower-port")

    def _add_server(self, name: str, arguments: list[str], host: str, port: int, option: str) -> None:
        if hint := extras.missing(name):
            note(f"running with no {name}, since {hint}")
            return
        if reason := self._why_taken(host, port):
            raise InvalidRequest(f"{name} cannot listen on {host}:{port} ({reason}): give another {option}")
        server = Server(name, arguments, self._env_of(name), self._logs, host, port)
        self._servers.append(self._processes.add(server))

    def _env_of(self, component: str) -> dict[str, str]:
        applied = self._folder / f"applied-{component}.json"
        applied.unlink(missing_ok=True)  # an earlier stack's
        return self._env | {APPLIED_VARIABLE: str(applied)}

    def _why_taken(self, host: str, port: int) -> str | None:
        if any(server.port == port for server in self._servers):
            return "the gateway has it"
        try:
            socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
        except OSError as error:
            return str(error.strerror).partition(" (")[0]
        return None

    def run(self, probes: str | None) -> None:
        """Until a signal to stop, or a failure that a restart cannot cure."""
        arguments = [self._source, "--probes", probes] if probes else [self._source]
        where = f"; logs are in {self._logs}" if self._logs else ""
        note(f"starting {', '.join(self._fleet.models)}{where}")
        self._processes.add(Supervisor(arguments, self._env_of("worker"), self._logs))
        announced = False
        while not self._stop_requests:
            if self._processes.check() and not announced:
                show(f"\nStokehold is ready. Ctrl-C stops it.\n\n{self._addresses()}\n{self._how_to_join}")
                announced = True
            time.sleep(1 if announced else 0.25)

    def _addresses(self) -> str:
        places = {server.name: server.url for server in self._servers}
        if "gateway" in places:
            places["fleet page"] = f"{places['gateway']}/fleet"
        places["redis"] = f"{without_login(self._url)} (the whole URL is in {self._folder / URL_FILE})"
        option = "" if self._folder == data_dir() else f" --data-dir {self._folder}"
        places["try"] = f"stokehold status{option}"
        return table(("models", ", ".join(self._fleet.models)), places.items())

    def _on_stop_signal(self, *_: object) -> None:
        self._stop_requests += 1

    def _stop(self, components: list[Component]) -> None:
        """Redis stops after this, so that workers can hand their jobs back."""
        if self._stop_requests:
            note("\nstopping once running jobs end; Ctrl-C again puts them back in the queue")
        requests_passed_on = 0
        while running := [component for component in components if component.is_running()]:
            requests = max(1, self._stop_requests)  # a failure counts as the first request
            if requests > requests_passed_on:
                requests_passed_on = requests
                for component in running:
                    kill = requests > component.signals_before_kill
                    component.process.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
            time.sleep(0.05)
