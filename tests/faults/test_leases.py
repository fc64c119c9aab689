"""Workers that are killed, frozen or merely slow."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.chaos.fleet import is_alive
from stokehold import Client
from tests.faults.helpers import LEASE, answer, frozen, kill_with_its_workers, read, running_on
from tests.support import PATIENCE, eventually, plain_app, runs

USERS_APP = """
import os, pathlib, time
from celery import Celery

app = Celery("own", broker=os.environ["OWN_REDIS"], backend=os.environ["OWN_REDIS"])

@app.task(name="own.slow", acks_late=True)
def slow():
    with open("own-runs", "a") as log:
        log.write("run ")
    while pathlib.Path("gate").exists():
        time.sleep(0.05)
    return "done"
"""


def test_tasks_far_longer_than_the_lease_run_once_on_our_workers_and_on_the_users_own(
    supervise, model, client, redis_server, redis, run_log, gate, tmp_path
):
    (tmp_path / "own.py").write_text(USERS_APP)
    command = [sys.executable, "-m", "celery", "-A", "own", "worker", "-P", "threads", "--without-mingle"]
    environment = os.environ | {"OWN_REDIS": redis_server.url}
    with (
        subprocess.Popen(command, cwd=tmp_path, env=environment) as stock,
        plain_app(redis_server.url) as app,
    ):
        try:
            supervise(chat=model(replicas=2, lease_seconds=LEASE))
            own, job = app.send_task("own.slow"), client.generate("chat", "gated and long", stream=True)
            eventually((tmp_path / "own-runs").exists)
            running_on(run_log, job.id)
            time.sleep(2.5 * LEASE)  # the passing of time is what is tested
            assert redis.hlen("unacked") == 1
            gate.unlink()

            assert read(job.stream(timeout=PATIENCE)) == (job.result(PATIENCE).text, 0)
            assert len(runs(run_log, job.id)) == job.status().attempts == 1
            assert own.get(PATIENCE) == "done"
            assert (tmp_path / "own-runs").read_text() == "run "
        finally:
            stock.kill()


def test_the_jobs_of_a_killed_machine_run_elsewhere_and_their_streams_reset(
    supervise, model, client, run_log, gate
):
    doomed = supervise(chat=model(lease_seconds=LEASE))
    job = client.generate("chat", "gated one two", stream=True)
    events = job.stream(timeout=PATIENCE)
    first = next(events)
    supervise(chat=model(lease_seconds=LEASE), wait=False)
    kill_with_its_workers(doomed)
    gate.unlink()

    result = job.result(PATIENCE)
    assert not result.text.startswith(first.text)
    assert read([first, *events]) == (result.text, 1)
    assert read([first, *job.stream(after=first.id)]) == (result.text, 1)
    assert read(job.stream()) == (result.text, 0)


def test_a_frozen_worker_that_wakes_overwrites_neither_result_nor_stream_and_serves_again(
    supervise, model, client, redis_server, run_log, gate
):
    supervisor = supervise(chat=model(replicas=2, lease_seconds=LEASE))
    job = client.generate("chat", "gated one two", stream=True)
    sleeper = running_on(run_log, job.id)
    with frozen(sleeper):
        other = running_on(run_log, job.id, attempt=2)
        gate.unlink()
        result = job.result(PATIENCE)
    eventually(lambda: "the lease lapsed" in supervisor.log())
    with frozen(other):
        later = client.generate("chat", "awake")
        assert answer(later) == "awake"

    assert running_on(run_log, later.id) == sleeper
    with Client(redis_server.url) as fresh:
        assert fresh.job(job.id).result(PATIENCE) == result
        assert read(fresh.job(job.id).stream()) == (result.text, 0)


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_kill_9_leaves_no_descendant_and_a_new_worker_finishes_the_job(
    victim, supervise, model, client, run_log, gate
):
    supervisor = supervise(chat=model(lease_seconds=LEASE))
    job = client.generate("chat", "gated")
    worker = psutil.Process(running_on(run_log, job.id))
    family = [worker, *worker.children(recursive=True)]
    os.kill(worker.pid if victim == "worker" else supervisor.process.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)))
    gate.unlink()
    if victim == "supervisor":
        supervise(chat=model(lease_seconds=LEASE))

    assert answer(job) == "gated"
    assert len(runs(run_log, job.id)) == 2
