import json
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stokehold_core.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet
from stokehold_worker.supervisor import supervise
from tests.supervisor.processes import running
from tests.support import eventually, fake_model

PROGRAM = """
import json, sys
from stokehold_core.settings.fleet import Fleet
from stokehold_worker.supervisor import supervise
fleet = Fleet(models=json.loads(sys.argv[1]))
sys.exit(supervise(fleet, sys.argv[2], only=["chat"], probe_address=("127.0.0.1", int(sys.argv[3]))))
"""


class Probed:
    def __init__(self, redis_url, chat):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        models = json.dumps({"chat": chat, "elsewhere": fake_model()})
        self.process = subprocess.Popen([sys.executable, "-c", PROGRAM, models, redis_url, str(port)])
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)

    def passing(self):
        with suppress(httpx.ConnectError):
            return {name for name in ("alive", "started", "ready") if self.http.get(f"/{name}").is_success}


@pytest.fixture
def probed(redis_server):
    started = []
    yield lambda chat: started.append(Probed(redis_server.url, chat)) or started[-1]
    for supervisor in started:
        supervisor.http.close()
        supervisor.process.kill()
        supervisor.process.wait()


def test_a_loading_supervisor_is_alive_and_no_more(probed):
    supervisor = probed(fake_model({"start_seconds": 1000}))
    assert eventually(supervisor.passing) == {"alive"}
    assert "is starting" in supervisor.http.get("/started").text
    assert supervisor.http.get("/other").status_code == 404


def test_only_readiness_follows_redis_and_draining(probed, redis_server, client):
    supervisor = probed(fake_model({"token_seconds": 0.1}, drain_seconds=1000))
    eventually(lambda: supervisor.passing() == {"alive", "started", "ready"})
    redis_server.stop()
    eventually(lambda: supervisor.passing() == {"alive", "started"})
    assert "stokehold_redis_up 0" in supervisor.http.get("/metrics").text
    redis_server.start()
    eventually(lambda: "ready" in supervisor.passing())
    running(client.generate("chat", "on and on", max_tokens=100_000))
    supervisor.process.terminate()
    eventually(lambda: supervisor.passing() == {"alive", "started"})


def test_metrics_hold_the_fleets_and_each_workers_own(probed):
    supervisor = probed(fake_model(replicas=2))

    def scrape():
        return list(text_string_to_metric_families(supervisor.http.get("/metrics").text))

    def workers_in(families):
        samples = [sample for family in families if family.name == "python_info" for sample in family.samples]
        return [sample.labels["worker"][: len("chat.0")] for sample in samples]

    eventually(supervisor.passing)
    families = eventually(lambda: workers_in(found := scrape()) == ["chat.0", "chat.1"] and found)
    names = [family.name for family in families]
    assert len(names) == len(set(names))
    [waiting] = [family for family in families if family.name == "stokehold_tasks_waiting"]
    assert {sample.labels["model"] for sample in waiting.samples} == {"chat", "elsewhere"}


def test_a_wrong_model_or_a_taken_port_is_refused_before_anything_starts(redis_server, monkeypatch):
    monkeypatch.setattr("stokehold_worker.supervisor.supervisor.configure_logging", lambda: None)
    fleet = Fleet(models={"chat": fake_model()})
    with pytest.raises(InvalidRequest, match="did you mean 'chat'"):
        supervise(fleet, redis_server.url, only=["caht"])
    with pytest.raises(InvalidRequest, match="has no model"):
        supervise(Fleet(), redis_server.url)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InvalidRequest, match="already in use"),
    ):
        supervise(fleet, redis_server.url, probe_address=taken.getsockname())
