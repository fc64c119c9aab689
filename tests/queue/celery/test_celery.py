"""A plain Celery app as the producer."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError

from stokehold import InvalidRequest, embed_signature, generate_signature, pool_signature
from stokehold_core.connection import connect
from stokehold_core.jobs.vectors import unpack_vectors
from tests.support import PATIENCE, eventually, fake_model, runs

QUICK, SLOW = "stokehold.quick", "stokehold.slow"


def task(app, kind, *args, queue=QUICK, **kwargs):
    return app.signature(f"stokehold.{kind}", args, kwargs, queue=queue)


def test_an_app_that_never_imports_stokehold_gets_a_result(fleet):
    program = """if True:
        import sys, celery
        app = celery.Celery(broker=sys.argv[1], backend=sys.argv[1])
        sent = app.send_task("stokehold.generate", ["a b", '{"max_tokens": "3"}'], queue="stokehold.quick")
        print(sent.get(60)["text"], any("stokehold" in name for name in sys.modules))
    """
    printed = subprocess.check_output([sys.executable, "-c", program, fleet.redis_url], text=True)
    assert printed == " a b a False\n"


def test_vectors_are_floats_unless_base64_is_asked_for(app):
    floats = task(app, "embed", ["a", "b"]).delay().get(PATIENCE)["vectors"]
    packed = task(app, "embed", ["a", "b"], {"encoding_format": "base64"}).delay().get(PATIENCE)["vectors"]
    assert unpack_vectors(packed).tolist() == floats


def test_a_large_result_reaches_a_caller_that_is_already_waiting(app):
    sent = task(app, "embed", ["a"] * 2000).apply_async(countdown=0.5)
    assert len(sent.get(PATIENCE)["vectors"]) == 2000


def test_the_client_and_celery_read_the_same_result(app, warm):
    job = warm.generate("quick", "from the client")
    assert app.AsyncResult(job.id).get(PATIENCE)["text"] == job.result().text
    sent = task(app, "generate", "from celery").delay()
    assert sent.get(PATIENCE)["text"] == warm.job(sent.id).result().text == " from celery"


def test_a_chain_hands_each_result_on(app, warm):
    steps = chain(
        task(app, "generate", "a b"), task(app, "generate", params={"max_tokens": 3}), task(app, "embed")
    )
    assert steps.delay().get(PATIENCE)["vectors"] == warm.embed("quick", "a b a").result().vectors.tolist()


def test_groups_and_chords_keep_their_order(app):
    header = [task(app, "generate", f"w{n}", {"max_tokens": 6 - n}, queue=SLOW) for n in range(1, 6)]
    expected = [f" w{n}" * (6 - n) for n in range(1, 6)]
    assert [result["text"] for result in group(header).delay().get(PATIENCE)] == expected
    gathered = (
        chord([part.clone() for part in header], task(app, "pool", task="plugin")).delay().get(PATIENCE)
    )
    assert [result["text"] for result in gathered["data"]] == expected


def test_a_chain_may_fan_out_and_gather_again(app):
    fan = group(task(app, "generate", params={"max_tokens": n}) for n in (1, 2))
    steps = task(app, "generate", "x") | fan | task(app, "pool", task="plugin")
    assert [result["text"] for result in steps.delay().get(PATIENCE)["data"]] == [" x", " x x"]


def test_a_failure_is_a_builtin_error_that_fails_its_chain_and_chord(app):
    with pytest.raises(ValueError, match=r"input\[1\] is empty"):
        task(app, "embed", ["a", ""]).delay().get(PATIENCE)
    tail = (task(app, "generate", "FAIL") | task(app, "embed")).delay()
    with pytest.raises(RuntimeError, match="told to fail"):
        app.AsyncResult(tail.id).get(PATIENCE)
    parts = [task(app, "generate", "fine"), task(app, "generate", "FAIL")]
    with pytest.raises(ChordError, match="told to fail"):
        app.AsyncResult(chord(parts, task(app, "pool", task="plugin")).delay().id).get(PATIENCE)


@pytest.mark.parametrize(("prompt", "option"), [("private words", "link"), ("FAIL", "link_error")])
def test_the_users_own_callback_is_sent_without_showing_the_answer(app, fleet, prompt, option):
    own = app.signature("own.task", queue=f"own-{option}")
    sent = task(app, "generate", prompt).apply_async(**{option: own})
    message = json.loads(connect(fleet.redis_url).blpop([f"own-{option}"], 9)[1])
    assert (message["headers"]["task"], message["headers"]["parent_id"]) == ("own.task", sent.id)
    assert "private" not in json.dumps(message["headers"])


def test_typed_signatures_are_checked_and_compose(app):
    app.set_current()
    steps = generate_signature("quick", "bees make honey") | pool_signature("quick", task="token_embed")
    assert len(steps.delay().get(PATIENCE)["data"][0]) == 3
    assert len(embed_signature("quick", "a", dimensions=2).delay().get(PATIENCE)["vectors"][0]) == 2
    with pytest.raises(InvalidRequest, match="temperature"):
        generate_signature("quick", temperature="warm")


def test_a_countdown_waits_in_redis(app, fleet):
    due = time.time() + 1
    sent = task(app, "generate", "later").apply_async(eta=datetime.fromtimestamp(due, UTC))
    assert sent.get(PATIENCE)["text"] == " later"
    (run,) = runs(fleet.run_log, sent.id)
    assert run.time >= due


def test_inspect_lists_a_waiting_countdown_once_without_its_prompt(supervise, plain):
    supervise(m=fake_model(replicas=2))
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    sent = task(plain, "generate", "private words", queue="stokehold.m").apply_async(eta=due)

    def scheduled():
        replies = plain.control.inspect(limit=2, timeout=PATIENCE).scheduled()
        return [entry for entries in replies.values() for entry in entries]

    (entry,) = eventually(scheduled)
    assert (entry["request"]["id"], entry["request"]["name"]) == (sent.id, "stokehold.generate")
    assert entry["eta"] == due.isoformat()
    assert "private" not in str(entry)
    sent.revoke()
    eventually(lambda: not scheduled())


@pytest.mark.parametrize(
    "option", [{"expires": datetime.now(UTC) - timedelta(seconds=5)}, {"time_limit": 0.2}]
)
def test_expires_and_time_limit_end_a_task(app, warm, option):
    sent = task(app, "generate", "a", {"max_tokens": 5000}, queue=SLOW).apply_async(**option)
    with pytest.raises(TaskRevokedError):
        sent.get(PATIENCE)
    assert warm.job(sent.id).status().state == "expired"


def test_a_running_task_shows_as_started_without_its_prompt_and_can_be_revoked(app, fleet):
    sent = task(app, "generate", "private words", {"max_tokens": 5000}, queue=SLOW).delay()
    eventually(lambda: sent.state == "STARTED")
    active = eventually(lambda: sent.id in (reply := str(app.control.inspect(limit=2).active())) and reply)
    assert "private" not in active
    sent.revoke()
    with pytest.raises(TaskRevokedError):
        sent.get(PATIENCE)
    eventually(lambda: runs(fleet.run_log, sent.id, "end"))


def test_a_revoke_is_remembered_for_a_task_that_no_worker_has_seen(app, fleet):
    app.control.revoke("not-sent-yet", reply=True, limit=2, timeout=PATIENCE)
    assert app.AsyncResult("not-sent-yet").state == "PENDING"  # it might be one of the user's own
    with pytest.raises(TaskRevokedError):
        task(app, "generate", "a").apply_async(task_id="not-sent-yet").get(PATIENCE)
    assert not runs(fleet.run_log, "not-sent-yet")


def test_a_message_delivered_twice_runs_once(app, fleet):
    sent = [task(app, "generate", "a", queue=SLOW).apply_async(task_id="twice") for _ in range(2)]
    sent[0].get(PATIENCE)
    task(app, "generate", "a", queue=SLOW).apply_async(task_id="twice")
    task(app, "generate", "behind it", queue=SLOW).delay().get(PATIENCE)
    assert len(runs(fleet.run_log, "twice")) == 1


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("own.task", {"args": ["private"]}, "unknown task 'own.task'"),
        ("celery.accumulate", {}, "unknown task"),
        ("stokehold.rows", {"kwargs": {"of": "embed", "input": ["private"]}}, "private"),
        ("stokehold.embed", {"args": ["private"], "serializer": "pickle"}, "must be sent as JSON"),
        ("stokehold.embed", {"kwargs": {"inputs": "private"}}, "did you mean 'input'"),
        ("stokehold.embed", {"args": ["private"], "kwargs": {"input": "b"}}, "each once"),
        ("stokehold.embed", {}, "takes input, params"),
        ("stokehold.embed", {"args": ["private \ud800"]}, "cannot be written as JSON"),
        ("stokehold.generate", {"args": ["private", {"temperature": "warm"}]}, "temperature"),
        ("stokehold.generate", {"args": ["private", {"extra": {"other": 1}}]}, "allow_extra"),
        ("stokehold.generate", {"args": ["private"], "headers": {"eta": "never"}}, "malformed"),
    ],
)
def test_a_bad_message_fails_alone_and_stays_out_of_the_log(app, fleet, name, options, cause):
    bad = app.send_task(name, queue=QUICK, **options)
    good = task(app, "generate", "fine").delay()
    with pytest.raises(ValueError, match=cause):
        bad.get(PATIENCE)
    assert good.get(PATIENCE)["text"] == " fine"
    assert "private" not in fleet.log()


def test_what_is_not_a_celery_message_is_set_aside(app, fleet):
    redis = connect(fleet.redis_url)
    torn = {
        "headers": {"id": "torn", "task": "stokehold.embed"},
        "properties": {"delivery_tag": "t"},
        "body": "{",
    }
    junk = [b"\xff\x00", b"[]", b"7", b'{"headers": null}', b'{"headers": {"id": 3}}', b"[" * 5000]
    redis.lpush(QUICK, *junk, json.dumps(torn), '{"headers": {"id": "bare"}}')
    assert task(app, "generate", "fine").delay().get(PATIENCE)["text"] == " fine"
    assert redis.llen("stokehold:unreadable:quick") == len(junk)
    assert [app.AsyncResult(name).state for name in ("torn", "bare")] == ["FAILURE"] * 2


def test_inspect_answers_without_the_redis_password(app, fleet):
    inspect = app.control.inspect(limit=2, timeout=PATIENCE)
    stats, conf = inspect.stats(), inspect.conf()
    assert [worker["pool"]["max-concurrency"] for worker in stats.values()] == [256, 256]
    assert len(conf) == 2
    assert urlsplit(fleet.redis_url).password not in f"{stats}{conf}"
