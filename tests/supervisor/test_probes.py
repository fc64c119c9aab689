import socket
from contextlib import ExitStack

import pytest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import FleetFile
from stokehold_worker.supervisor.supervisor import supervise
from tests.supervisor.probed import Probed
from tests.supervisor.processes import running
from tests.support import PATIENCE, eventually, fake_model


@pytest.fixture
def probed(redis_server):
    with ExitStack() as started:
        yield lambda chat: started.enter_context(
            Probed(redis_server.url, {"chat": chat, "elsewhere": fake_model()}, only=["chat"])
        )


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

    def workers_in(families):
        samples = [sample for family in families if family.name == "python_info" for sample in family.samples]
        return [sample.labels["worker"][: len("chat.0")] for sample in samples]

    eventually(supervisor.passing)
    families = eventually(lambda: workers_in(found := supervisor.metrics()) == ["chat.0", "chat.1"] and found)
    names = [family.name for family in families]
    assert len(names) == len(set(names))
    [waiting] = [family for family in families if family.name == "stokehold_tasks_waiting"]
    assert {sample.labels["model"] for sample in waiting.samples} == {"chat", "elsewhere"}


def test_metrics_name_no_tenant_since_they_ask_for_no_key(probed, client):
    supervisor = probed(fake_model())
    eventually(lambda: "ready" in supervisor.passing())
    client.generate("chat", "hi", tenant="acme").result(PATIENCE)
    text = supervisor.http.get("/metrics").text
    assert 'stokehold_tasks_total{model="chat",state="succeeded"} 1' in text
    assert "acme" not in text


def test_a_wrong_model_or_a_taken_port_is_refused_before_anything_starts(redis_server, monkeypatch):
    monkeypatch.setattr("stokehold_worker.supervisor.supervisor.configure_logging", lambda: None)
    fleet, empty = (
        FleetFile(source="", version="", fleet=Fleet(models=m)) for m in ({"chat": fake_model()}, {})
    )
    with pytest.raises(InvalidRequest, match="did you mean 'chat'"):
        supervise(fleet, redis_server.url, only=["caht"])
    with pytest.raises(InvalidRequest, match="has no model"):
        supervise(empty, redis_server.url)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InvalidRequest, match="already in use"),
    ):
        supervise(fleet, redis_server.url, probe_address=taken.getsockname())
