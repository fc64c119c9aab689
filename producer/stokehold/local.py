"""Supervisors as child processes, for the shipped fake, our own tests and the benchmarks."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from stokehold.link import blocking
from stokehold_core.errors import Unavailable
from stokehold_core.status import ModelStatus
from stokehold_core.store import Store


def survey(redis_url: str) -> dict[str, ModelStatus]:
    async def ask() -> dict[str, ModelStatus]:
        async with Store(redis_url) as store:
            return {model.name: model for model in await store.survey()}

    return blocking(ask())


class LocalSupervisor:
    """Runs the workers of `fleet`, the tables of a fleet file. That file and the log go in `folder`."""

    def __init__(self, redis_url: str, fleet: Mapping[str, Any], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.redis_url = redis_url
        self.fleet_file, self.log_file = folder / "fleet.json", folder / "supervisor.log"
        self.fleet_file.write_text(json.dumps(fleet, default=str))
        self._replicas = {name: model.get("replicas", 1) for name, model in fleet["models"].items()}
        with self.log_file.open("ab") as log:
            # A process, not an import: the producer never loads the worker's code.
            self.process = subprocess.Popen(
                [sys.executable, "-m", "stokehold_worker.supervisor", str(self.fleet_file)],
                env=os.environ | {"STOKEHOLD_REDIS_URL": redis_url},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self, timeout: float = 600) -> Self:
        give_up = time.monotonic() + timeout
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > give_up:
                self.stop()
                raise Unavailable(f"the workers did not start:\n{self.log()[-4000:]}")
            time.sleep(0.05)
        return self

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def _is_ready(self) -> bool:
        ours = f".{self.process.pid}@"
        warm = [
            worker.model
            for model in survey(self.redis_url).values()
            for worker in model.workers
            if ours in worker.name and worker.state in ("ready", "asleep")
        ]
        return all(warm.count(name) >= replicas for name, replicas in self._replicas.items())
