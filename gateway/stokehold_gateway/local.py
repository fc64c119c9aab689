"""A gateway as a child process, for our own tests and the benchmarks."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stokehold.local import Component, write_fleet
from stokehold_core.processes.readiness import answers_http


class LocalGateway(Component):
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
        self.url = ""
        fleet_file = write_fleet(fleet, folder / "gateway.json")
        arguments = [str(fleet_file), "--port", "0", "--data-dir", str(data_dir or folder)]
        env = {"STOKEHOLD_REDIS_URL": redis_url, "STOKEHOLD_API_KEY": "", **(env or {})}
        super().__init__("gateway", arguments, env, folder)

    def is_ready(self) -> bool:
        listening = re.search(r"listens on (http://\[?([\w.:]+)]?:(\d+))\D", self.log())
        if not listening:
            return False
        self.url, host, port = listening.groups()
        return answers_http(host, int(port))
