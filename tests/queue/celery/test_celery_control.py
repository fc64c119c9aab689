"""Celery's remote control: each command works, or refuses."""

import pytest
from celery.worker.control import Panel

import stokehold_worker.celery.control  # noqa: F401  (it registers our commands)
from tests.support import PATIENCE, eventually, fake_model

REFUSED = {
    "rate_limit": {"task_name": "stokehold.generate", "rate_limit": "1/m"},
    "time_limit": {"task_name": "stokehold.generate", "hard": 1, "soft": 1},
    "pool_grow": {"n": 1},
    "pool_shrink": {"n": 1},
    "pool_restart": {},
    "autoscale": {"max": 2, "min": 1},
    "revoke_by_stamped_headers": {"headers": {"a": "b"}, "terminate": True},
    "disable_events": {},
    "add_consumer": {"queue": "own"},
    "cancel_consumer": {"queue": "own"},
}


def ask(app, command, workers=1, **arguments):
    replies = app.control.broadcast(command, arguments, reply=True, limit=workers, timeout=PATIENCE)
    return [answer for reply in replies for answer in reply.values()]


@pytest.mark.parametrize("command", REFUSED)
def test_a_control_that_would_do_nothing_refuses(app, fleet, command):
    answers = ask(app, command, workers=2, **REFUSED[command])
    assert ["Stokehold worker" in answer["error"] for answer in answers] == [True, True]
    assert "Control command error" not in fleet.log()


def test_every_control_command_of_celery_has_been_considered():
    commands = {name for name, meta in Panel.meta.items() if meta.type == "control"}
    left_to_celery = {name for name in commands if Panel.data[name].__module__.startswith("celery.")}
    assert left_to_celery == {"heartbeat", "election"}


def test_shutdown_lets_a_running_job_end_on_its_worker(supervise, client, plain):
    supervisor = supervise(m=fake_model({"token_seconds": 0.02}, drain_seconds=PATIENCE))
    job = client.generate("m", "a", max_tokens=100)
    eventually(lambda: job.status().state != "queued")
    assert "draining" in ask(plain, "shutdown")[0]["ok"]
    assert job.result(PATIENCE).text == " a" * 100
    assert job.status().attempts == 1
    eventually(lambda: "starting again" in supervisor.log())
