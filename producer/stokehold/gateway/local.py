"""A gateway as a child process, for our own tests and the benchmarks."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import httpx

from stokehold_core.errors import Unavailable


class LocalGateway:
    """Serves `fleet`, the tables of a fleet file, on a free port. Its file and log go in `folder`."""

    def __init__(
        self,
        redis_url: str,
        fleet: Mapping[str, Any],
        folder: Path,
        *,
        data_dir: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.url = ""
        fleet_file, self.log_file = folder / "gateway.json", folder / "gateway.log"
        fleet_file.write_text(json.dumps(fleet, default=str))
        arguments = [str(fleet_file), "--port", "0", "--data-dir", str(data_dir or folder)]
        with self.log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "stokehold.gateway", *arguments],
                env={**os.environ, "STOKEHOLD_REDIS_URL": redis_url, "STOKEHOLD_API_KEY": "", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self, timeout: float = 120) -> Self:
        give_up = time.monotonic() + timeout
        while not (listening := re.search(r"listens on (http://[\w.\[\]:]+:\d+)\D", self.log())):
            if self.process.poll() is not None or time.monotonic() > give_up:
                self.stop()
                raise Unavailable(f"the gateway did not start:\n{self.log()[-4000:]}")
            time.sleep(0.05)
        self.url = listening[1]
        httpx.get(f"{self.url}/health", timeout=timeout, trust_env=False)  # answered once the app is up
        return self

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
