"""Our client's answers are stored without repeats, and read back as a Celery app reads its own."""

from stokehold.background import blocking
from stokehold.direct import RedisSession
from stokehold_core.connection import connect
from tests.support import PATIENCE

PARAMS = {"n": 2, "logprobs": 1, "stop": ["three"]}


def test_an_answer_is_stored_once_and_reads_whole(fleet, warm, app):
    async def read(job_id):
        async with RedisSession(fleet.redis_url) as session:
            return await session.result(job_id, PATIENCE)

    for params in ({}, PARAMS):
        ours = warm.generate("quick", "one two three", **params)
        theirs = app.send_task("stokehold.generate", ["one two three", params], queue="stokehold.quick")
        assert blocking(read, ours.id)["choices"] == theirs.get(PATIENCE)["choices"]
        with connect(fleet.redis_url) as redis:
            stored = [redis.get(f"celery-task-meta-{job.id}").count(b" one two") for job in (ours, theirs)]
        assert stored[0] == stored[1] - 1 == params.get("n", 1)


def test_a_plain_delta_is_stored_as_its_text(fleet, warm):
    job = warm.generate("quick", "one two three", stream=True)
    assert [(event.index, event.text) for event in job.stream()][:3] == [
        (0, " one"),
        (0, " two"),
        (0, " three"),
    ]
    with connect(fleet.redis_url) as redis:
        assert b'," two"," three",' in redis.get(f"stokehold:stream:{job.id}")
