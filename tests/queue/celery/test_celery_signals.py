"""Monitoring that is built on Celery's task signals."""

import json
import threading

import pytest
from celery import signals

from stokehold import JobFailed
from stokehold_core.store.records import Outcome
from stokehold_worker.celery import signals as task_signals
from stokehold_worker.tasks.held import HeldTask
from tests.support import PATIENCE, eventually, fake_model

SECRET = "classified"
MONITORING = """
import contextvars, json, os
from celery import signals

span = contextvars.ContextVar("span")

def write(signal, sender, **given):
    request = sender.request
    if signal is signals.task_prerun:
        span.set(request.id)
    entry = {"signal": signal.name, "name": sender.name, "span": span.get(), "request": vars(request)}
    with open(os.environ["SIGNAL_LOG"], "a") as log:
        print(json.dumps(entry | given, default=repr), file=log)

@signals.worker_process_init.connect
def connect(**_):
    for signal in (signals.task_prerun, signals.task_success, signals.task_failure, signals.task_postrun):
        signal.connect(write)

@signals.task_prerun.connect
def broken(**_):
    raise OSError("the monitoring service is down")
"""
RECORD = {"task": "stokehold.embed", "model": "m", "step": 3, "tenant": "a", "attempts": 1}


def test_each_way_to_end_sends_its_signals_without_the_prompt(supervise, client, plain, tmp_path):
    (tmp_path / "monitoring.py").write_text(MONITORING)
    log = tmp_path / "signals.jsonl"
    env = {"PYTHONPATH": str(tmp_path), "SIGNAL_LOG": str(log)}
    engine = {"fail_on": "boom", "token_seconds": 0.01}
    supervisor = supervise(m=fake_model(engine, imports=["monitoring"], env=env))

    cancelled, handed_back = (client.generate("m", SECRET, max_tokens=10**6) for _ in range(2))
    good, bad = client.generate("m", SECRET, tenant="acme"), client.generate("m", f"boom {SECRET}")
    refused = plain.send_task("stokehold.embed", kwargs={SECRET: 1}, queue="stokehold.m")
    good.result(PATIENCE)
    with pytest.raises(JobFailed):
        bad.result(PATIENCE)
    cancelled.cancel()
    eventually(lambda: log.exists() and log.read_text().count('"task_postrun"') == 4)
    supervisor.__exit__(None, None, None)

    entries = [json.loads(line) for line in log.read_text().splitlines()]

    def heard(job):
        return [entry for entry in entries if entry["request"]["id"] == job.id]

    def story(job):
        return [entry.get("state", entry["signal"]) for entry in heard(job)]

    assert story(good) == ["task_prerun", "task_success", "SUCCESS"]
    assert story(bad) == story(refused) == ["task_prerun", "task_failure", "FAILURE"]
    assert story(cancelled) == ["task_prerun", "REVOKED"]
    assert story(handed_back) == ["task_prerun", "RETRY"]
    success = heard(good)[1]
    assert (success["name"], success["request"]["tenant"]) == ("stokehold.generate", "acme")
    assert success["result"] == {"model": "m", "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    assert heard(bad)[1]["exception"] == "RuntimeError('engine_error')"
    assert heard(refused)[1]["exception"] == "ValueError('invalid_request')"
    assert all(entry["span"] == entry["request"]["id"] for entry in entries)
    assert SECRET not in log.read_text()


def test_a_module_that_is_missing_fails_the_start_by_name(supervise):
    supervisor = supervise(m=fake_model(imports=["no_such_monitoring"]), wait=False)
    eventually(lambda: "m cannot start: ModuleNotFoundError: No module named 'no_such_" in supervisor.log())


def test_with_no_receiver_nothing_is_built_or_started(monkeypatch):
    monkeypatch.delattr(task_signals, "_Run")
    sender, task = task_signals.TaskSignals(), HeldTask("id", RECORD)
    before = set(threading.enumerate())
    sender.on_start(task)
    sender.on_end(task, Outcome(b"{}"))
    assert set(threading.enumerate()) <= before


def test_a_slow_receiver_holds_back_new_work_and_misses_nothing():
    gate, heard = threading.Event(), []

    def receiver(task_id, **_):
        gate.wait(PATIENCE)
        heard.append(task_id)

    sender, ids = task_signals.TaskSignals(), [str(number) for number in range(1001)]
    signals.task_prerun.connect(receiver)
    try:
        for job_id in ids:
            sender.on_start(HeldTask(job_id, RECORD))
        assert sender.are_behind
        gate.set()
        eventually(lambda: heard == ids and not sender.are_behind)
    finally:
        signals.task_prerun.disconnect(receiver)
