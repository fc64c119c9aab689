from dataclasses import dataclass
from pathlib import Path

import pytest

from stokehold import Client
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.local import LocalSupervisor
from stokehold_core.processes.embedded import EmbeddedRedis
from tests.s3 import s3, s3_server  # noqa: F401
from tests.support import fake_model, runs


@dataclass
class Fleet:
    url: str
    client: Client
    run_log: Path

    def engine_calls(self):
        return len(runs(self.run_log))


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """One worker for the tests that break nothing. Its model `m` takes 50 words at most."""
    folder = tmp_path_factory.mktemp("bulk-fleet")
    engine = {"max_model_len": 50, "nan_on": "NAN", "fail_on": "FAIL", "run_log": folder / "runs"}
    models = {"m": fake_model(engine, aliases=["gpt-4o-mini"])}
    with (
        EmbeddedRedis(folder, settings={"appendonly": "no"}) as redis,
        LocalSupervisor(redis.url, {"models": models}, folder).wait_until_ready(),
        Client(redis.url) as client,
    ):
        yield Fleet(redis.url, client, folder / "runs")


@pytest.fixture
def over_each_transport(fleet, address_of, monkeypatch):
    """`fleet.client` is at Redis, and then at a gateway."""
    with Client(address_of(fleet.url)) as client:
        monkeypatch.setattr(fleet, "client", client)
        yield


@pytest.fixture
def sent(monkeypatch):
    """Each task's inputs, in the order of sending."""
    tasks, answer = [], Dispatcher.answer

    def record(self, model, request):
        tasks.append(request.input)
        return answer(self, model, request)

    monkeypatch.setattr(Dispatcher, "answer", record)
    return tasks


@pytest.fixture(params=["out", "out.jsonl", "out.csv"])
def output(request, tmp_path):
    """A place for each format of output in turn."""
    return tmp_path / request.param
