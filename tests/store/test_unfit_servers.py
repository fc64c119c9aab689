"""A Redis that can never serve is named at once, and one that cannot for now is not ready."""

import socketserver
import subprocess
import sys
import threading

import pytest

from stokehold import Client, InvalidRequest, Unavailable
from stokehold.background import blocking
from stokehold_core.processes.embedded import EmbeddedRedis, free_port
from tests.support import PATIENCE

# What Redis 6.2.6 answers.
REDIS_6 = {
    b"EVALSHA": b"-NOSCRIPT No matching script. Please use EVAL.\r\n",
    b"SCRIPT": b"-ERR Error compiling script (new function): user_script:1: unexpected symbol near '#'\r\n",
}


class Redis6(socketserver.StreamRequestHandler):
    def handle(self):
        while header := self.rfile.readline():
            words = [self.rfile.read(int(self.rfile.readline()[1:]) + 2) for _ in range(int(header[1:]))]
            self.wfile.write(REDIS_6.get(words[0].strip(), b"-ERR unknown command\r\n"))


@pytest.fixture(scope="module")
def redis_6():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Redis6) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        yield f"redis://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"cluster-enabled": "yes", "cluster-port": free_port()}
    with EmbeddedRedis(tmp_path_factory.mktemp("cluster"), settings=settings) as server:
        yield server.url


@pytest.fixture(scope="module")
def cluster_database_1(cluster):
    return cluster.removesuffix("/0") + "/1"


NEEDS = {
    "redis_6": "needs Redis 7",
    "cluster": "needs one primary",
    "cluster_database_1": "needs one primary",
}


@pytest.mark.parametrize("server", NEEDS)
def test_a_client_names_the_need(request, server):
    with Client(request.getfixturevalue(server)) as client:
        for call in (lambda: client.generate("m", "a"), lambda: client.job("id").result(PATIENCE)):
            with pytest.raises(InvalidRequest, match=NEEDS[server]):
                call()


@pytest.mark.parametrize("command", ["worker", "gateway", "up"])
def test_a_service_stops_at_its_start_and_names_the_need(cluster, command, tmp_path):
    fleet = tmp_path / "fleet.toml"
    fleet.write_text(
        f'[gateway]\nport = {free_port()}\n[models.m]\nmodel = "fake"\nbackend = "fake"\ngpus = []'
    )
    arguments = [sys.executable, "-m", "stokehold_cli", command, fleet, "--redis-url", cluster]
    ran = subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE)
    assert ran.returncode == 2
    assert "needs one primary" in ran.stderr
    assert "Traceback" not in ran.stderr


def test_redis_is_ready_while_it_takes_writes_even_if_it_is_full(real_bench):
    def check():
        blocking(real_bench.store.check_ready)

    check()
    real_bench.redis.config_set("min-replicas-to-write", 1)
    with pytest.raises(Unavailable, match="replicas"):
        check()
    real_bench.redis.config_set("min-replicas-to-write", 0, "maxmemory", 1)
    check()
