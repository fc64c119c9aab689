"""A supervisor with its probe port open."""

import json
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

PROGRAM = """
import json, sys
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import FleetFile
from stokehold_worker.supervisor.supervisor import supervise
models, redis_url, only, port = json.loads(sys.argv[1])
file = FleetFile(source="", version="", fleet=Fleet(models=models))
sys.exit(supervise(file, redis_url, only=only, probe_address=("127.0.0.1", port)))
"""


class Probed:
    def __init__(self, redis_url, models, only=()):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.redis_url = redis_url
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, json.dumps([models, redis_url, only, port])]
        )
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()

    def passing(self):
        with suppress(httpx.ConnectError):
            return {name for name in ("alive", "started", "ready") if self.http.get(f"/{name}").is_success}
        return set()

    def metrics(self):
        return list(text_string_to_metric_families(self.http.get("/metrics").text))
