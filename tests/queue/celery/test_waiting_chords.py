"""Celery keeps the count of a chord's parts only for `result_expires`. Parts may wait for longer."""

import subprocess
import sys

import pytest
from celery import chord

from stokehold import embed_signature, generate_signature, pool_signature
from stokehold.background import blocking
from stokehold_core.connection import connect
from stokehold_core.store import Store
from tests.support import PATIENCE, eventually, fake_model

# In a process of its own, since importing our signatures changes how any chord is sent.
PLAIN_CHORD = """if True:
    import sys, celery
    app = celery.Celery(broker=sys.argv[1], backend=sys.argv[1])
    app.conf.result_expires = 4
    def task(kind, *args, queue, **kwargs):
        return app.signature(f"stokehold.{kind}", args, kwargs, queue=f"stokehold.{queue}")
    parts = [task("generate", "a", queue="now"), task("generate", "b", queue="later")]
    print(celery.chord(parts, task("pool", task="plugin", queue="later")).delay().id)
    app.backend.result_consumer.subscribed_to.clear()
"""


@pytest.fixture
def redis(redis_server):
    with connect(redis_server.url) as redis:
        yield redis


def outwait(redis, seconds):
    redis.set("timer", "", ex=seconds)
    eventually(lambda: not redis.exists("timer"))


def test_a_plain_apps_chord_outwaits_its_own_expiry_and_the_workers(supervise, redis_server, redis, plain):
    supervise(now=fake_model(result_seconds=1), later=fake_model())
    redis.hset("stokehold:model:later", "paused", 1)
    body_id = subprocess.check_output(
        [sys.executable, "-c", PLAIN_CHORD, redis_server.url], text=True
    ).strip()
    eventually(lambda: redis.keys("celery-taskset-meta-*.j"))
    outwait(redis, 4)
    redis.hdel("stokehold:model:later", "paused")
    assert [part["text"] for part in plain.AsyncResult(body_id).get(PATIENCE)["data"]] == [" a", " b"]
    eventually(lambda: not redis.keys("celery-taskset-meta-*.[sjdt]"))


def test_a_chord_of_signatures_outwaits_it_with_all_of_the_fleet_down(register, supervise, redis, plain):
    register(m=fake_model())
    plain.conf.result_expires = 1
    plain.set_current()
    headers = [
        [generate_signature("m", word) for word in "ab"],
        [generate_signature("m", word) | embed_signature("m") for word in "abc"],
    ]
    results = [chord(parts, pool_signature("m", task="plugin")).delay() for parts in headers]
    outwait(redis, 1)
    supervise(m=fake_model())
    assert [len(result.get(PATIENCE)["data"]) for result in results] == [2, 3]


def test_upkeep_keeps_a_chord_only_once_so_that_an_abandoned_one_goes(redis_server, redis):
    async def upkeep():
        redis.delete("stokehold:clock")
        async with Store(redis_server.url) as store:
            await store.upkeep(15)

    size, day = "celery-taskset-meta-abandoned.s", 86_400
    redis.set(size, 2, ex=60)
    blocking(upkeep)
    assert 30 * day <= redis.ttl(size) <= 31 * day
    redis.expireat(size, redis.expiretime(size) - 29 * day)  # as 29 days later
    blocking(upkeep)
    assert redis.ttl(size) <= 2 * day
