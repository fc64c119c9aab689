"""Who owns an alias, removing a model, and queues that no model owns."""

import json

import pytest

from stokehold import Client, InvalidRequest, JobCancelled, UnknownModel, generate_signature
from stokehold.background import blocking
from stokehold.canvas import FleetSignature
from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.services import upkeep
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store
from tests.support import fake_model, plain_app


@pytest.fixture
def start(bench):
    """start(name, ...) registers a model as a new process would. Calling the result repeats that."""
    stores = []

    def start(name, **settings):
        stores.append(store := Store(bench.url))

        def repeat():
            blocking(upkeep.register, store, Fleet(models={name: fake_model(**settings)}))

        repeat()
        return repeat

    yield start
    for store in stores:
        blocking(store.close)


def owner(bench, name):
    with Client(bench.url) as client:
        return client.generate(name, "a").status().model


def names(bench):
    return [model.name for model in blocking(bench.store.models)]


def unowned(bench):
    return {queue.model: queue.waiting for queue in blocking(bench.store.unowned_queues)}


@pytest.mark.parametrize(("old", "new"), [("llama", "gemma"), ("gemma", "llama")])
def test_the_newest_registration_owns_an_alias(bench, start, old, new):
    repeat_old = start(old, aliases=["chat", "kept"])
    repeat_new = start(new, aliases=["chat"])
    repeat_old()
    assert (owner(bench, "chat"), owner(bench, "kept")) == (new, old)
    assert bench.survey(old).aliases == ["kept"]

    bench.redis.flushall()
    repeat_new()
    repeat_old()
    assert owner(bench, "chat") == new

    start(old, aliases=["chat", "kept"])  # a rollback
    assert owner(bench, "chat") == old


def test_a_models_name_can_become_an_alias_and_a_name_again(bench, start):
    start("chat")
    start("gemma", aliases=["chat"])
    assert owner(bench, "chat") == "gemma"
    start("chat")
    assert owner(bench, "chat") == "chat"


def test_a_signature_follows_the_newest_owner_of_an_alias(real_bench):
    for name in ("a", "z", "newest"):
        real_bench.register(name, aliases=["chat"])
    with plain_app(real_bench.url) as app:
        FleetSignature(generate_signature("chat", "a"), app=app).delay()
    assert real_bench.survey("newest").waiting == 1


def test_a_registration_with_no_time_is_the_oldest(bench, start):
    start("llama", aliases=["chat"])
    bench.redis.delete("stokehold:registered")  # as version 0.1 left it
    assert owner(bench, "chat") == "llama"
    start("gemma", aliases=["chat"])
    assert owner(bench, "chat") == "gemma"


def test_remove_cancels_a_models_jobs_wherever_they_are_and_spares_the_rest(bench):
    bench.register("other")
    spared, done = bench.submit("other"), bench.submit()
    worker = bench.worker()
    worker.drain()
    suspect = bench.submit()
    for _ in range(2):
        dying = bench.worker("dying")
        dying.claim()
        dying.lease.close("engine")
    bench.redis.delete("stokehold:quarantine:m")
    parked = bench.redis.rpop("stokehold:suspects:m")  # so that the next two can be claimed
    delayed, running = bench.submit(), bench.submit()
    worker.claim(2)
    worker.lease.release([(delayed.id, bench.now() + 600)])
    bench.redis.rpush("stokehold:suspects:m", parked)
    queued = [
        bench.submit(tenant=tenant, priority=name) for tenant in (None, "t") for name in ("high", "bulk")
    ]
    bench.submit().cancel()
    plain = bench.push_plain()
    bench.redis.lpush("stokehold.m", "not a message")

    assert blocking(bench.store.remove, "m") == 8

    for job in (suspect, delayed, running, *queued, bench.client.job(plain)):
        with pytest.raises(JobCancelled, match="model m was removed"):
            job.result(0)
        assert bench.redis.ttl(f"stokehold:job:{job.id}") > 0
    assert json.loads(bench.redis.get(f"celery-task-meta-{plain}"))["status"] == "REVOKED"
    assert not worker.finish(running.id)
    assert (done.result(0).text, spared.status().state) == ("done", "queued")
    assert (names(bench), unowned(bench)) == (["other"], {})
    assert [name for pattern in ("*:m", "*:m:*", "*.m*", "*:m|*") for name in bench.redis.keys(pattern)] == []


def test_a_removed_model_takes_no_job_until_a_new_process_registers_it(bench, start):
    repeat = start("m")
    bench.submit()  # so the client remembers the model
    blocking(bench.store.remove, "m")
    repeat()
    with pytest.raises(UnknownModel):
        bench.submit()
    start("m")
    assert bench.submit().status().position == 0


def test_a_client_follows_an_alias_at_once_when_its_old_model_is_removed(bench, start):
    start("llama", aliases=["chat"])
    bench.submit("chat")
    start("gemma", aliases=["chat"])
    blocking(bench.store.remove, "llama")
    assert bench.submit("chat").status().model == "gemma"


def test_remove_refuses_a_model_that_has_workers_and_a_name_that_is_unknown(bench):
    job = bench.submit()
    blocking(bench.store.report, [WorkerStatus(name="w", model="m", state="ready")])
    with pytest.raises(InvalidRequest, match="still has workers"):
        blocking(bench.store.remove, "m")
    for name in ("mm", "m\x06\x163", ""):
        with pytest.raises(UnknownModel):
            blocking(bench.store.remove, name)
    assert job.status().state == "queued"


def test_remove_works_in_bounded_steps_and_can_be_resumed(real_bench):
    for _ in range(600):
        real_bench.push_plain()
    assert blocking(real_bench.store.run, "remove", "m", 60) == [256, 1]
    assert unowned(real_bench) == {"m": 344}
    assert blocking(real_bench.store.remove, "m") == 344


def test_a_queue_with_no_model_is_shown_until_it_is_removed_or_registered(bench):
    for model in ("m", "chta", "chta", "later"):
        bench.push_plain(model)
    assert unowned(bench) == {"chta": 2, "later": 1}
    bench.register("later")
    assert blocking(bench.store.remove, "chta") == 2
    assert unowned(bench) == {}


def test_upkeep_finds_such_a_queue_among_many_keys(real_bench):
    real_bench.redis.mset({f"other:{number}": "" for number in range(20_000)})
    real_bench.push_plain("chta")
    for _ in range(25):
        real_bench.upkeep()
    assert unowned(real_bench) == {"chta": 1}
