"""A fleet on three hosts: gpu1 has Redis and the fleet file, the others join it, and gpu2 has the gateway."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.chaos.fleet import Fleet
from benchmarks.chaos.network import Host, Network
from stokehold.local import Component, write_fleet
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.settings.fleet_file import KEY_VARIABLE

REDIS_PORT, GATEWAY_PORT = 6379, 8000
PASSWORD = secrets.token_hex(16)
MODELS = ("chat", "left", "right")


@contextmanager
def redis_on(host: Host, folder: Path, settings: Mapping[str, str]) -> Iterator[EmbeddedRedis]:
    """As `stokehold up --listen` runs it."""
    settings = {"bind": f"127.0.0.1 {host.address}", **settings}
    server = EmbeddedRedis(
        folder / f"redis-{host.name}", port=REDIS_PORT, password=PASSWORD, settings=settings
    )
    with ExitStack() as running:
        with host.entered():
            running.enter_context(server)
        server.url = server.url.replace("127.0.0.1", host.address)
        yield server


class Cluster(Fleet):
    size = 3 * len(MODELS)

    def __init__(self, network: Network, redis: EmbeddedRedis, folder: Path, lease_seconds: float) -> None:
        super().__init__(redis, folder, "hosts", lease_seconds)
        self.network, self.api_key = network, secrets.token_hex(16)
        self.gateway_url = f"http://{network.hosts[1].address}:{GATEWAY_PORT}"
        self.env = {"STOKEHOLD_REDIS_URL": redis.url, KEY_VARIABLE: secrets.token_hex(32)}
        self._components: list[Component] = []

    def start_all(self) -> None:
        models = {name: self._model(name, 0) | {"replicas": 1} for name in MODELS}
        file = write_fleet({"models": models}, self.folder / "fleet.json")
        for number, host in enumerate(self.network.hosts):
            self.hosts[number] = self._start_on(host, "worker", [] if number else [str(file)])
        host = self.network.hosts[1]
        self._start_on(host, "gateway", ["--host", host.address, "--port", str(GATEWAY_PORT)])

    def _start_on(self, host: Host, command: str, arguments: list[str]) -> psutil.Process:
        (logs := self.folder / host.name).mkdir(exist_ok=True)
        env = self.env | {"STOKEHOLD_API_KEY": self.api_key, "STOKEHOLD_DATA_DIR": str(logs)}
        with host.entered():
            self._components.append(component := Component(command, arguments, env, logs))
        self._started.append(component.process)
        return psutil.Process(component.process.pid)
