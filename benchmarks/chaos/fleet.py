"""The processes under test: one Redis, and hosts that each run a supervisor or a stock Celery worker."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil

from stokehold.local import LocalSupervisor
from stokehold_core.processes.embedded import EmbeddedRedis

Mode = Literal["stokehold", "hosts", "stock", "no-renewal"]

HOSTS = (("chat", "chat"), ("chat",), ("left", "right"), ("left", "right"))  # the last two share a device
VISITOR = "visitor"  # begins the name of a model that `apply` adds and removes
KILLER_PHRASE = "poison"
TOKEN_SECONDS = 0.05


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send(number: signal.Signals, *processes: psutil.Process) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


class Fleet:
    size = sum(map(len, HOSTS))  # workers

    def __init__(self, redis: EmbeddedRedis, folder: Path, mode: Mode, lease_seconds: float) -> None:
        self.redis, self.folder, self.mode, self.lease_seconds = redis, folder, mode, lease_seconds
        self.hosts: dict[int, psutil.Process] = {}
        self.files: dict[int, Path] = {}
        self.tables = {  # each host's models, as last applied
            host: {name: self._model(name, host) for name in names} for host, names in enumerate(HOSTS)
        }
        self._started: list[subprocess.Popen[bytes]] = []
        self._ever_seen: set[psutil.Process] = set()
        self._numbers = itertools.count()

    def start_all(self) -> None:
        for host in range(len(HOSTS)):
            self.start(host)

    def start(self, host: int) -> None:
        folder = self.folder / f"host-{host}-{next(self._numbers)}"
        if self.mode == "stock":
            process = self._start_stock(folder)
        else:
            supervisor = LocalSupervisor(self.redis.url, {"models": self.tables[host]}, folder)
            process, self.files[host] = supervisor.process, supervisor.fleet_file
        self._started.append(process)
        self.hosts[host] = psutil.Process(process.pid)

    def workers(self) -> dict[str, tuple[psutil.Process, psutil.Process]]:
        """Each one's host and process, by name. Notes every descendant too, to find any that is orphaned."""
        workers, hosts = {}, {host.pid: host for host in self.hosts.values()}
        ours = {process.pid for process in self._started}
        for process in psutil.Process().children(recursive=True):  # parents come first
            with suppress(psutil.Error, IndexError):
                if ours & {process.pid, process.ppid()}:
                    ours.add(process.pid)
                    self._ever_seen.add(process)
                if process.name() == "sh":  # a worker's orphan guard
                    continue
                if host := hosts.get(process.pid if self.mode == "stock" else process.ppid()):
                    workers[process.cmdline()[-1]] = (host, process)
        return dict(sorted(workers.items()))

    def stop(self, patience: float) -> list[str]:
        """Stop the hosts as an operator would. Returns the processes that were left, having killed them."""
        self.workers()
        send(signal.SIGCONT, *self._ever_seen)
        for process in self._started:
            process.terminate()
        for process in self._started:
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
        left = [process for process in self._ever_seen if is_alive(process)]
        names = [str(process) for process in left]
        send(signal.SIGKILL, *left)
        return names

    def _model(self, name: str, host: int) -> dict[str, Any]:
        engine = {
            "token_seconds": TOKEN_SECONDS,
            "request_seconds": TOKEN_SECONDS,
            "switch_seconds": 0.05,
            "sign_answers": True,
            "enable_lora": True,
            "revision": f"host {host}",  # so that each host has a file of its own
            "die_on": KILLER_PHRASE,
            "fault_folder": self.folder,
        }
        model = {
            "model": "fake",
            "backend": "fake",
            "gpus": [],
            "replicas": HOSTS[host].count(name),
            "engine": engine,
        }
        model |= {"lease_seconds": self.lease_seconds, "hang_seconds": self.lease_seconds}
        model |= {"drain_seconds": 0.2, "retry_seconds": 0.05}  # so that a drain also hands jobs back
        if name != "chat":
            model |= {"share": "device", "max_wait_seconds": 2}
        if self.mode == "no-renewal":
            folders = (str(Path(__file__).with_name("no_renewal")), os.environ.get("PYTHONPATH"))
            model["env"] = {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        return model

    def _start_stock(self, folder: Path) -> subprocess.Popen[bytes]:
        folder.mkdir()
        options = "-P threads -c 64 -Q stokehold.chat --without-mingle --without-gossip -n"
        with (folder / "worker.log").open("wb") as log:
            return subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "celery",
                    "-A",
                    "stock",
                    "worker",
                    *options.split(),
                    f"{folder.name}@stock",
                ],
                cwd=Path(__file__).parent,
                env=os.environ
                | {"CELERY_BROKER_URL": self.redis.url, "CELERY_RESULT_BACKEND": self.redis.url},
                stdout=log,
                stderr=log,
            )
