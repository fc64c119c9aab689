"""A large outcome is written by a plain SET, and finish renames it into place."""

import json
from dataclasses import replace

import pytest

from stokehold import JobCancelled
from stokehold_worker.tasks.lease import Ending, Lease
from tests.store.bench import success
from tests.support import PATIENCE, eventually

LARGE = "x" * 2**18


def running(bench):
    job, worker = bench.submit(), bench.worker()
    worker.claim()
    return job, worker


def test_it_is_stored_for_result_seconds_and_announced_to_celery(bench):
    job, worker = running(bench)
    with bench.redis.pubsub(ignore_subscribe_messages=True) as celery:
        celery.subscribe(f"celery-task-meta-{job.id}")
        eventually(lambda: bench.redis.pubsub_numsub(f"celery-task-meta-{job.id}")[0][1])
        assert worker.finish(job.id, LARGE, tokens=(1, 2))
        assert json.loads(eventually(celery.get_message)["data"])["result"]["text"] == LARGE
    assert job.result(PATIENCE).text == LARGE
    assert bench.redis.ttl(f"celery-task-meta-{job.id}") > 80_000
    assert (bench.survey().running, bench.survey().totals["completion_tokens"]) == (0, 2)


def test_it_does_not_pass_through_a_script(real_bench):
    job, worker = running(real_bench)
    worker.finish(job.id, LARGE)
    assert real_bench.redis.info("commandstats")["cmdstat_rename"]["calls"] == 1


def test_one_that_comes_too_late_or_from_another_lease_is_dropped(bench):
    job, worker = running(bench)
    assert not bench.worker("other").finish(job.id, LARGE)
    assert job.status().state == "running"
    job.cancel()
    worker.finish(job.id, LARGE)
    with pytest.raises(JobCancelled):
        bench.client.job(job.id).result(0)
    assert bench.redis.keys("stokehold:staged:*") == []


def test_one_that_redis_loses_between_the_steps_is_sent_again(bench, monkeypatch):
    job, worker = running(bench)
    monkeypatch.setattr(Lease, "_stage", lambda *_: True)
    assert worker.finish(job.id, LARGE)
    assert job.result(PATIENCE).text == LARGE


def test_a_bulk_tasks_is_stored_whole_without_being_staged(bench):
    job, worker = running(bench)
    outcome = replace(success(job.id, LARGE), rows={"succeeded": 1})
    assert not worker.lease.finish([Ending(job.id, outcome, False)])
    assert job.result(PATIENCE).text == LARGE


def test_a_full_redis_still_takes_it(real_bench):
    job, worker = running(real_bench)
    real_bench.redis.config_set("maxmemory", 1)
    assert worker.finish(job.id, LARGE)
    assert job.result(PATIENCE).text == LARGE


@pytest.mark.parametrize(
    ("limit", "least", "most"), [(2**33, 2**23, 2**23), (2**30, 2**20, 2**21), (2**26, 2**18, 2**18)]
)
def test_the_more_memory_is_free_the_more_a_worker_may_store_without_asking(real_bench, limit, least, most):
    real_bench.redis.config_set("maxmemory", limit)
    job, worker = running(real_bench)
    worker.finish(job.id, "x")
    assert least <= worker.lease.unreserved_bytes <= most
