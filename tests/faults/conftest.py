import itertools
from contextlib import ExitStack, closing

import pytest

from stokehold.local import LocalSupervisor
from stokehold_core.connection import connect
from tests.faults.relay import Relay
from tests.support import fake_model


@pytest.fixture
def run_log(tmp_path):
    return tmp_path / "runs.log"


@pytest.fixture
def gate(tmp_path):
    """While this file exists, a job whose prompt holds "gated" stays running after its first token."""
    path = tmp_path / "gate"
    path.touch()
    yield path
    path.unlink(missing_ok=True)  # or a drain would wait for it


@pytest.fixture
def model(run_log, gate, tmp_path):
    """A fake model that signs each attempt's answer, logs its runs and restarts quickly."""

    def model(engine=None, **settings):
        options = {"run_log": run_log, "sign_answers": True, "fault_folder": tmp_path, "wait_on": "gated"}
        return fake_model(options | (engine or {}), **{"retry_seconds": 0.05} | settings)

    return model


@pytest.fixture
def redis(redis_server):
    with connect(redis_server.url) as redis:
        yield redis


@pytest.fixture
def relay(redis_server):
    with closing(Relay(redis_server)) as relay:
        yield relay


@pytest.fixture
def supervise_at(tmp_path):
    """Like `supervise`, for a Redis that is reached by another URL."""
    folders = (tmp_path / f"remote-{number}" for number in itertools.count())
    with ExitStack() as running:

        def supervise_at(url, **models):
            supervisor = running.enter_context(LocalSupervisor(url, {"models": models}, next(folders)))
            return supervisor.wait_until_ready(90)

        yield supervise_at
