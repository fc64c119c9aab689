"""What a released version left in Redis must open whole. Add a sample for each new format; change none."""

import json
from pathlib import Path

import pytest

from stokehold import JobFailed
from stokehold.local import survey
from stokehold_core.connection import connect
from tests.support import PATIENCE, eventually, fake_model

SAMPLES = sorted((Path(__file__).parent / "samples").glob("redis-*.json"))


def restore(redis, keys):
    for name, typed in keys.items():
        ((kind, value),) = typed.items()
        match kind:
            case "string":
                redis.set(name, value)
            case "list":
                redis.rpush(name, *value)
            case "hash":
                redis.hset(name, mapping=value)
            case "zset":
                redis.zadd(name, value)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_stored_results_open_and_stored_messages_run(path, client, redis_server, supervise):
    sample = json.loads(path.read_text())
    restore(connect(redis_server.url), sample["keys"])
    jobs = {name: client.job(job_id) for name, job_id in sample["jobs"].items()}

    assert jobs["generate"].result(0).text == " one two"
    assert [event.text for event in jobs["generate"].stream()] == [" one", " two", ""]
    assert client.generate("m", "one two", stream=True, idempotency_key="k").id == jobs["generate"].id
    assert jobs["pool"].result(0).data == [1, 0]
    with pytest.raises(JobFailed, match="told to fail"):
        jobs["failed"].result(0)
    assert jobs["queued_in_lane"].status().position == 1

    supervise(m=fake_model({"dimensions": 2}))
    assert jobs["queued"].result(PATIENCE).text == " still waiting still"
    vectors = jobs["queued_in_lane"].result(PATIENCE).vectors
    assert (len(vectors), vectors[:1].tolist()) == (71, jobs["embed"].result(0).vectors.tolist())


def test_a_message_of_a_later_format_is_left_for_a_newer_worker(client, redis_server, register, supervise):
    register(m=fake_model())
    later = client.generate("m", "a", priority="high")
    redis = connect(redis_server.url)
    redis.lset("stokehold.m", 0, redis.lindex("stokehold.m", 0).replace(b'"stokehold":1', b'"stokehold":2'))
    supervise(m=fake_model())
    assert client.generate("m", "b").result(PATIENCE).text == " b"
    eventually(lambda: later.status().state == "queued")
    assert survey(redis_server.url)["m"].totals["failed"] == 0
