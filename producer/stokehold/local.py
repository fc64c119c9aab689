"""A supervisor as a child process, for FakeFleet, our own tests and the benchmarks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stokehold.background import blocking
from stokehold_core.jobs.errors import Unavailable
from stokehold_core.jobs.status import ModelStatus
from stokehold_core.processes.launcher import ChildProcess, python_module
from stokehold_core.processes.readiness import all_warm, workers_of
from stokehold_core.store import Store


def survey(redis_url: str) -> dict[str, ModelStatus]:
    async def ask() -> dict[str, ModelStatus]:
        async with Store(redis_url) as store:
            return {model.name: model for model in await store.survey()}

    return blocking(ask)


def write_fleet(fleet: Mapping[str, Any], file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(fleet, default=str))
    return file


class LocalSupervisor(ChildProcess):
    """Runs the workers of `fleet`, the tables of a fleet file. That file and the log go in `folder`."""

    def __init__(self, redis_url: str, fleet: Mapping[str, Any], folder: Path) -> None:
        self.redis_url = redis_url
        self.fleet_file = write_fleet(fleet, folder / "fleet.json")
        self._replicas = {name: model.get("replicas", 1) for name, model in fleet["models"].items()}
        env = {"STOKEHOLD_REDIS_URL": redis_url}
        # A process and not an import, because the client never loads the worker's code.
        command = python_module("stokehold_cli", "worker", str(self.fleet_file))
        super().__init__("supervisor", command, env=env, log_file=folder / "supervisor.log")
        self.spawn()

    def is_ready(self) -> bool:
        try:
            models = survey(self.redis_url).values()
        except Unavailable:  # on a busy machine one look can time out, and the next will answer
            return False
        return all_warm(workers_of(self.process.pid, models), self._replicas)
