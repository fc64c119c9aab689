import json
import os
import pty
import subprocess
import time

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError

from stokehold import JobCancelled, JobFailed
from stokehold_core.celery import canvas
from stokehold_core.connection import connect
from stokehold_core.jobs.status import EngineInfo, WorkerStatus
from tests.cli.commands import STOKEHOLD
from tests.faults.helpers import in_session
from tests.supervisor.processes import worker_process, worker_when
from tests.support import PATIENCE, eventually, fake_model


@pytest.fixture(autouse=True)
def _named_by_the_environment(redis_server, monkeypatch):
    monkeypatch.setenv("STOKEHOLD_REDIS_URL", redis_server.url)


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_with_no_worker_the_backlog_shows_and_a_job_says_why_it_waits(stokehold, register, client):
    register(m=fake_model())
    first, second = client.generate("m", "a"), client.generate("m", "b")
    shown = stokehold("status").out
    assert rows(shown)[1][:3] == ["m", "2", "0"]
    assert "m: no worker is up" in shown
    assert "appendfsync no" in shown
    assert ["jobs", "ahead", "1"] in rows(stokehold("job", second.id).out)
    assert "no worker is up" in stokehold("job", first.id, "--json").json()["reason"]


def test_a_waiting_command_says_why(launch, register):
    register(m=fake_model())
    launch("embed", "m", "a").until_it_says("is queued: no worker is up for model m")


def test_cancel_says_whether_it_won(stokehold, register, client):
    register(m=fake_model())
    job = client.generate("m", "a")
    assert stokehold("cancel", job.id, "--json").json() == {
        "id": job.id,
        "cancelled": True,
        "state": "cancelled",
    }
    assert "had already ended" in stokehold("cancel", job.id).out
    assert stokehold("job", job.id, "--wait").code == 1
    with pytest.raises(JobCancelled):
        job.result(0)


def test_a_job_whose_result_was_dropped_still_shows(stokehold, supervise, client, redis_server):
    supervise(m=fake_model({"dimensions": 1000}))
    job = client.embed("m", ["a"] * 100)
    job.result(PATIENCE)
    with connect(redis_server.url) as redis:
        redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 1000)
    eventually(lambda: job.status().error)
    shown = stokehold("job", job.id, "--json").json()
    assert (shown["state"], shown["error"]["code"], shown["result"]) == ("succeeded", "result_dropped", None)
    waited = stokehold("job", job.id, "--wait")
    assert (waited.code, "result_dropped" in waited.out) == (1, True)


def test_status_shows_workers_the_last_failed_start_and_tenants(stokehold, supervise, client, tmp_path):
    (tmp_path / "fail-start").touch()
    supervise(m=fake_model({"fault_folder": tmp_path}))
    client.generate("m", "one two", max_tokens=5, tenant="[red]acme[/]").result(PATIENCE)
    shown = stokehold("status").out
    assert any(row[1:3] == ["m", "ready"] for row in rows(shown))
    assert "the last failed start: the fake engine was told to fail" in shown
    assert ["[red]acme[/]", "m", "2", "5"] in rows(shown)
    assert stokehold("status", "--json").json()["models"][0]["totals"]["succeeded"] == 1


def test_status_gives_the_last_death_and_not_an_older_failed_start(stokehold, supervise, tmp_path):
    (tmp_path / "fail-start").touch()
    supervisor = supervise(m=fake_model({"fault_folder": tmp_path}))
    killed_at = time.time()
    worker_process(supervisor, "m").kill()
    worker = worker_when(supervisor, "m", lambda worker: (worker.state, worker.restarts) == ("ready", 2))
    supervisor.stop()

    death = stokehold("status", "--json").json()["models"][0]["last_death"]
    assert killed_at <= death["time"] <= time.time()
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(death["time"]))
    shown = stokehold("status").out
    assert f"m: the last death: its process was ended by signal 9 (Killed) ({worker.name}, {moment}" in shown
    assert "failed start" not in shown


def test_status_counts_failed_rows_and_gives_a_runs_cause(
    stokehold, supervise, client, redis_server, tmp_path
):
    supervise(m=fake_model({"fail_on": "boom"}))
    client.run(["boom"] * 3, tmp_path / "night.jsonl", model="m", task="generate", batch_size=3)
    with connect(redis_server.url) as redis:
        redis.config_set("maxmemory", 1)
    shown = stokehold("status").out
    assert rows(shown)[1][-4:-1] == ["0", "1", "3"]  # tasks that succeeded and failed, and failed rows
    assert ["night.jsonl", "m", "default", "failed", "0", "3", "RuntimeError:"] in [
        r[:7] for r in rows(shown)
    ]
    assert "Redis is near its memory limit" in shown


def test_a_runs_cause_quotes_no_answer(stokehold, supervise, client, tmp_path):
    supervise(m=fake_model())
    schema = {"type": "object", "properties": {"team": {"enum": ["bugs"]}}}
    summary = client.run(['{"team":"private"}'], tmp_path / "out", model="m", task="generate", schema=schema)
    assert "private" in summary.first_error
    [run] = stokehold("status", "--json").json()["runs"]
    assert run["cause"] == "the answer does not fit the schema"


def test_status_says_why_a_model_runs_on_its_own_library(stokehold, register, redis_server):
    register(m=fake_model())
    engine = EngineInfo(slots=1, backend_reason="vLLM has no code for it")
    worker = WorkerStatus(name="w", model="m", state="ready", engine=engine)
    in_session(redis_server.url, lambda session: session.store.report([worker]))
    assert "m: runs on sentence-transformers, as vLLM has no code for it" in stokehold("status").out


def test_status_groups_workers_by_machine_and_gpu_and_a_machine_drains(stokehold, register, redis_server):
    register(m=fake_model())
    places = {"m.0.1@two": "10", "m.1.1@two": "9", "m.2.1@one": "0"}
    workers = [
        WorkerStatus(
            name=name, model="m", state="ready", gpus=[gpu], engine=EngineInfo(slots=1, revision=name[-3:])
        )
        for name, gpu in places.items()
    ]
    in_session(redis_server.url, lambda session: session.store.report(workers))

    assert stokehold("drain", "two").out.startswith("two is drained")
    shown = stokehold("status").out
    assert [row[:3] for row in rows(shown) if row and row[0].endswith(("one", "one:", "two", "two:"))] == [
        ["one:", "1", "GPU,"],
        ["m.2.1@one", "m", "ready"],
        ["two:", "2", "GPUs,"],
        ["m.1.1@two", "m", "paused"],
        ["m.0.1@two", "m", "paused"],
    ]
    assert "m: any of these revisions may answer a job: one, two" in shown
    assert stokehold("resume", "two").out == "two is resumed\n"
    assert "two: 2 GPUs, 2/2 ready" in stokehold("status").out
    assert "did you mean 'two'?" in stokehold("drain", "twoo").err


def test_resume_says_what_still_holds_the_jobs(stokehold, register, redis_server):
    register(m=fake_model(aliases=["alias"]))
    worker = WorkerStatus(name="w", model="m", state="ready")
    in_session(redis_server.url, lambda session: session.store.report([worker]))
    for command in (("drain", "w"), ("pause", "m")):
        stokehold(*command)
    assert "its jobs still wait: worker w is paused (drained" in stokehold("resume", "alias").err
    stokehold("pause", "m")
    assert "its jobs still wait: model m is paused" in stokehold("resume", "w").err
    assert stokehold("resume", "m").err == ""


def test_watch_follows_the_fleet_through_an_outage(launch, register, client, redis_server):
    register(m=fake_model())
    watch = launch("status", "--watch", "--json").until_it_says('"waiting": 0')
    redis_server.stop()
    watch.until_it_says("Redis is unavailable")
    redis_server.start()
    client.generate("m", "a")
    watch.until_it_says('"waiting": 1')


def test_watch_redraws_a_terminal_and_leaves_names_as_they_are(register):
    register(**{"org/m": fake_model()})
    screen, terminal = pty.openpty()
    command = [*STOKEHOLD, "status", "--watch"]
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as watch:
        os.close(terminal)
        drawn = b""
        try:
            while drawn.count(b"org/m: no worker is up") < 2:
                drawn += os.read(screen, 4096)
        finally:
            watch.kill()
            os.close(screen)
    assert b"\x1b[1A" in drawn  # the cursor went back up


def test_failed_jobs_are_listed_and_run_again_once_the_fault_is_gone(stokehold, supervise, client):
    faulty = supervise(m=fake_model({"fail_on": "boom", "max_model_len": 3}))
    broken, refused = client.generate("m", "boom", tenant="acme"), client.generate("m", "a b c d")
    for job in (broken, refused):
        with pytest.raises(JobFailed):
            job.result(PATIENCE)
    listed = {job["id"]: job["replayable"] for job in stokehold("failed", "--json").json()}
    assert listed == {broken.id: True, refused.id: False}
    assert "over the model's limit of 3" in stokehold("failed").out
    assert stokehold("failed", "--replay", refused.id).code == 2

    faulty.stop()
    supervise(m=fake_model())
    (replayed,) = map(json.loads, stokehold("failed", "--replay-all", "--json").out.splitlines())
    again = client.job(replayed["replayed_as"])
    assert (again.result(PATIENCE).text, again.status().tenant) == (" boom", "acme")
    eventually(lambda: broken.id not in stokehold("failed").out)


def test_status_shows_a_queue_that_no_model_owns_and_remove_ends_it(stokehold, register, plain):
    register(chat=fake_model())
    result = plain.send_task("stokehold.generate", ["a"], queue="stokehold.chta")
    assert "chta: no such model is registered, but its queue holds tasks (1)" in stokehold("status").out
    assert stokehold("status", "--json").json()["unowned_queues"] == [{"model": "chta", "waiting": 1}]

    assert stokehold("remove", "chta", "--json").json() == {"model": "chta", "cancelled": 1}
    with pytest.raises(TaskRevokedError, match="removed"):
        result.get(PATIENCE)
    assert stokehold("remove", "chta").code == 2
    assert "model chat was removed" in stokehold("remove", "chat").out
    assert stokehold("status", "--json").json()["models"] == []


def test_remove_ends_the_chains_and_chords_of_its_tasks_and_sends_their_errbacks(
    stokehold, plain, redis_server, monkeypatch
):
    def task():
        return plain.signature("stokehold.generate", ["a"], queue="stokehold.gone")

    own = plain.signature("own.step", queue="own")
    chained, joined = (task() | own.clone()).delay(), chord([task(), task()], own.clone()).delay()
    with_errback = task().on_error(plain.signature("own.errback", queue="own")).delay()
    revoked = task().on_error(plain.signature("own.unwanted", queue="own")).delay()
    plain.backend.mark_as_revoked(revoked.id)

    with monkeypatch.context() as outage:
        outage.setattr(canvas, "send_successors", lambda *_, **__: False)
        assert "run this again" in stokehold("remove", "gone").err
    stokehold("remove", "gone")

    with pytest.raises(TaskRevokedError, match="removed"):
        plain.AsyncResult(chained.id).get(PATIENCE)  # with no parent to look at
    with pytest.raises((ChordError, TaskRevokedError), match="removed"):
        plain.AsyncResult(joined.id).get(PATIENCE)
    with connect(redis_server.url) as redis:
        [sent] = [json.loads(message)["headers"] for message in redis.lrange("own", 0, -1)]
        assert (sent["task"], sent["parent_id"]) == ("own.errback", with_errback.id)
        assert not redis.exists("stokehold:removed-canvases")
