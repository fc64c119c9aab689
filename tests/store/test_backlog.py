"""What counts as waiting, for how long, and what it costs Redis to say so."""

import asyncio

import pytest

from stokehold import JobExpired, QueueFull
from stokehold.background import blocking
from stokehold.direct import RedisSession
from stokehold_core.celery.messages import JobOptions
from stokehold_core.jobs.requests import GenerateRequest
from tests.support import eventually


def submit_all(bench, options):
    """The ids of jobs submitted with these JobOptions."""

    async def submit():
        async with RedisSession(bench.url) as session:
            request = GenerateRequest.parse("a")
            return await asyncio.gather(*(session.submit("m", request, one) for one in options))

    return [mailbox.job_id for mailbox in blocking(submit)]


def expire(bench, job_id):
    bench.redis.zadd("stokehold:deadlines", {job_id: 0})
    bench.upkeep()


def cancel(bench, job_id):
    bench.client.job(job_id).cancel()


def forget(bench, job_id):
    blocking(bench.store.forget, [job_id])


@pytest.mark.parametrize("end", [cancel, expire, forget])
@pytest.mark.parametrize("options", [JobOptions(), JobOptions(tenant="t", max_tenant_backlog=4)])
def test_ended_jobs_do_not_count_against_a_limit(bench, options, end):
    bench.register("m", max_backlog=100 if options.tenant else 4)
    live, *ended = submit_all(bench, [options] * 4)
    for job_id in ended:
        end(bench, job_id)
    later = submit_all(bench, [options] * 3)
    with pytest.raises(QueueFull, match="limit of 4 waiting"):
        submit_all(bench, [options])

    assert bench.worker().drain() == [live, *later]
    submit_all(bench, [options] * 4)
    with pytest.raises(QueueFull, match="limit of 4 waiting"):
        submit_all(bench, [options])


def test_one_live_job_and_49_cancelled_leave_room_under_a_limit_of_50(real_bench):
    real_bench.register("m", max_backlog=50)
    for job_id in submit_all(real_bench, [JobOptions()] * 50)[1:]:
        cancel(real_bench, job_id)
    assert real_bench.submit().status().position == 1


def test_an_expired_job_is_listed_with_its_cause_and_a_cancelled_one_is_not(bench):
    queued, claimed, cancelled = bench.submit(deadline=600), bench.submit(deadline=1e-6), bench.submit()
    cancelled.cancel()
    expire(bench, queued.id)
    assert bench.worker().drain() == []
    with pytest.raises(JobExpired):
        claimed.result(0)

    listed = blocking(bench.store.failed)
    assert {job.id for job in listed} == {queued.id, claimed.id}
    for job in listed:
        assert (job.error.code, job.replayable) == ("expired", False)
        assert "deadline passed" in job.error.message


@pytest.mark.parametrize("tenant", [None, "t"])
def test_the_oldest_wait_needs_no_upkeep_and_survives_a_hand_back(bench, tenant):
    job = bench.submit(tenant=tenant)
    submitted_at = job.status().submitted_at
    eventually(lambda: bench.now() > submitted_at + 0.1)
    assert_oldest_came_at(bench, submitted_at)

    bench.submit(tenant=tenant)
    worker = bench.worker()
    assert worker.claim() == [job.id]
    bench.upkeep()
    worker.lease.close(None)
    assert_oldest_came_at(bench, submitted_at)


def assert_oldest_came_at(bench, moment):
    before, oldest, after = bench.now(), bench.survey().oldest_seconds, bench.now()
    assert before - moment - 0.01 <= oldest <= after - moment + 0.01


def test_a_delayed_message_waits_from_the_time_that_it_is_due(bench):
    job_id, worker, due = bench.push_plain(), bench.worker(), bench.now() - 1000
    worker.claim()
    worker.lease.release([(job_id, due)])
    assert_oldest_came_at(bench, due)


def test_upkeep_finds_the_oldest_job_among_more_tenants_than_a_survey_reads(real_bench):
    oldest = real_bench.submit(tenant="flood").status().submitted_at
    eventually(lambda: real_bench.now() > oldest + 0.1)
    submit_all(real_bench, [JobOptions(tenant=f"t{number}") for number in range(100)])
    real_bench.redis.zadd("stokehold:turns:m:3", {"flood": 1000})  # it has been served the most
    for _ in range(60):  # each round misses it two times in three
        real_bench.upkeep()
    assert_oldest_came_at(real_bench, oldest)


def redis_milliseconds(bench, action, repeats=50):
    """Redis's CPU time for one call."""

    def used():
        cpu = bench.redis.info("cpu")
        return cpu["used_cpu_user"] + cpu["used_cpu_sys"]

    action()
    before = used()
    for _ in range(repeats):
        action()
    return (used() - before) * 1000 / repeats


def a_large_message_at_the_head(bench):
    bench.push_plain(body="x" * 10**7)
    bench.submit(priority="high").cancel()


def a_large_delayed_message(bench):
    job_id, worker = bench.push_plain(body="x" * 10**7), bench.worker()
    worker.claim()
    worker.lease.release([(job_id, bench.now() + 600)])


def a_large_suspect(bench):
    bench.push_plain(body="x" * 10**7)
    for _ in range(2):
        worker = bench.worker()
        worker.claim()
        worker.lease.close("engine")


def a_thousand_tenants(bench):
    ids = submit_all(bench, [JobOptions(tenant=f"t{number}") for _ in range(2) for number in range(1000)])
    cancel(bench, ids[-1])


@pytest.mark.parametrize(
    "crowd", [a_large_message_at_the_head, a_large_delayed_message, a_large_suspect, a_thousand_tenants]
)
def test_reports_and_upkeep_cost_redis_little_whatever_waits(real_bench, crowd):
    crowd(real_bench)
    job = real_bench.submit(tenant="last")
    real_bench.upkeep()
    assert job.status().position == (1000 if crowd is a_thousand_tenants else pytest.approx(1, abs=1))
    costs = [
        redis_milliseconds(real_bench, call) for call in (real_bench.survey, job.status, real_bench.upkeep)
    ]
    assert max(costs) < 5
