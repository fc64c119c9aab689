"""Redis stays within its limit: read results give way, and the tenant that holds the room waits."""

import json
from importlib.resources import files

import pytest
from kombu.exceptions import OperationalError
from redis import OutOfMemoryError

from stokehold import Client, JobCancelled, JobFailed, QueueFull, ResultDropped, ResultTimeout
from stokehold.background import blocking
from stokehold_core.store import Store
from tests.queue.test_stored_formats import SAMPLES, restore
from tests.store.bench import CycleWorker
from tests.support import PATIENCE, eventually

MIB = 2**20
LIMIT, RESULT = 32 * MIB, MIB - 1000


@pytest.fixture
def bench(real_bench):
    real_bench.redis.config_set("maxmemory", LIMIT)
    return real_bench


@pytest.fixture
def worker(bench):
    return CycleWorker(bench)


@pytest.fixture
def jobs(bench, worker):
    """Of the tenant `heavy`. Their results are twice the limit, and the worker has stored all that it may."""
    jobs = [bench.submit(tenant="heavy", idempotency_key=str(number)) for number in range(64)]
    worker.work(RESULT)
    return jobs


def used(bench, when="used_memory"):
    return bench.redis.info("memory")[when]


def collect(worker, job):
    def attempt():
        worker.work(RESULT)
        try:
            return job.result(0.01)
        except ResultTimeout:
            return None

    return len(eventually(attempt).text)


def held(bench, tenant):
    return sum(map(int, bench.redis.hvals(f"stokehold:room:{tenant}")))


def fill(clients, **options):
    accepted = []
    with pytest.raises(QueueFull, match="memory limit"):
        for number in range(2000):
            accepted.append(clients[number % len(clients)].generate("m", "x" * 50_000, **options))
    return accepted


def test_the_holders_jobs_wait_and_say_why_while_other_tenants_go_on(bench, worker, jobs):
    states = bench.states(jobs)
    assert states == sorted(states, key=["succeeded", "running", "queued"].index)
    assert 20 <= states.count("succeeded") <= 26
    assert "no room for more of this tenant's results" in jobs[-1].status().reason
    assert "(now waiting: heavy)" in blocking(bench.store.why_full)

    others = [
        bench.submit(tenant=tenant, priority=priority)
        for tenant in (None, "light")
        for priority in ("high", "bulk")
    ]
    worker.work(1000)
    assert bench.states(others) == ["succeeded"] * 4
    assert bench.states(jobs) == states
    assert used(bench, "used_memory_peak") < LIMIT


def test_the_default_tenant_is_held_back_like_any_other(bench, worker):
    jobs = [bench.submit() for _ in range(64)]
    worker.work(RESULT)
    other = bench.submit(tenant="light")
    worker.work(1000)
    assert bench.states([jobs[-1], other]) == ["queued", "succeeded"]
    assert worker.notifications.watch.call_args.args[0] == 0  # a peek at its inbox would return at once


def test_all_end_as_they_are_read_and_a_later_read_says_what_happened(bench, worker, jobs):
    assert [collect(worker, job) for job in jobs] == [RESULT] * len(jobs)
    assert used(bench, "used_memory_peak") < 1.1 * LIMIT
    assert bench.survey().totals["redelivered"] == 0

    with Client(bench.url) as later:
        first = later.generate("m", "a", tenant="heavy", idempotency_key="0")
        assert (first.id, first.status().state) == (jobs[0].id, "succeeded")
        assert first.status().error.code == "result_dropped"
        for read in (first.result, lambda: list(first.stream())):
            with pytest.raises(ResultDropped, match="ran short of memory"):
                read()
        assert len(later.job(jobs[-1].id).result(0).text) == RESULT  # read too, but there is room for it
    assert bench.redis.ttl(f"celery-task-meta-{first.id}") > 80_000


def test_the_copies_that_wait_for_a_celery_app_count_too(bench, worker, plain):
    sent = [plain.send_task("stokehold.generate", ["a"], queue="stokehold.m") for _ in range(40)]
    eventually(lambda: bench.redis.pubsub_numsub(f"celery-task-meta-{sent[-1].id}")[0][1])
    assert blocking(bench.store.why_full) is None  # the last measurement
    worker.work(RESULT)
    assert used(bench, "used_memory_peak") < LIMIT


def test_the_oldest_of_a_celery_apps_tasks_passes_whichever_worker_has_it(bench, worker, plain):
    sent = [plain.send_task("stokehold.generate", ["a"], queue="stokehold.m") for _ in range(60)]
    eventually(lambda: bench.redis.pubsub_numsub(f"celery-task-meta-{sent[-1].id}")[0][1])
    assert blocking(bench.store.why_full) is None
    slow = CycleWorker(bench, "slow")
    slow.cycle.run()
    worker.work(RESULT)
    slow.work(RESULT)
    assert bench.states(sent[:2]) == ["succeeded", "running"]


def test_celery_is_told_too(bench, worker, jobs, plain):
    for job in jobs[:12]:
        collect(worker, job)
    eventually(lambda: jobs[0].status().error)
    with pytest.raises(LookupError, match="dropped to free memory"):
        plain.AsyncResult(jobs[0].id).get(PATIENCE)


def test_a_status_is_no_read_and_nor_is_another_tenants_word(bench, worker, jobs):
    stored = [job for job in jobs if job.status().state == "succeeded"]
    blocking(bench.store.acknowledge, [job.id for job in stored], [], "light")
    bench.redis.config_set("maxmemory", 1)
    assert blocking(bench.store.why_full)  # which drops all that it may
    assert [len(job.result(0).text) for job in stored] == [RESULT] * len(stored)


def test_a_job_that_is_awaited_goes_ahead_so_that_any_order_of_reading_ends(bench, worker, jobs):
    waiting = bench.survey().waiting
    order = [jobs[-1], jobs[40], jobs[50], jobs[bench.states(jobs).index("queued") - 1]]
    assert [collect(worker, job) for job in order] == [RESULT] * 4
    assert bench.survey().waiting == bench.states(jobs).count("queued") == waiting - 3
    for job in jobs:
        if job not in order:
            collect(worker, job)
    worker.work(RESULT)
    assert (bench.survey().waiting, bench.survey().totals["succeeded"]) == (0, len(jobs))
    assert bench.redis.keys("stokehold:ended:*") + bench.redis.keys("stokehold:lane:*") == []


def test_callers_that_wait_and_never_read_let_only_one_job_pass(bench, worker, jobs):
    stored = bench.states(jobs).count("succeeded")
    for _ in range(5):
        blocking(bench.store.acknowledge, [], [job.id for job in jobs])
        eventually(lambda: worker.cycle.recorder.is_behind)
        worker.work(RESULT)
    assert bench.states(jobs).count("succeeded") == stored + 1


def test_a_waiting_result_can_be_cancelled_and_is_run_again_if_its_worker_goes(bench, worker, jobs):
    cancelled, handed_back = [job for job in jobs if job.status().state == "running"][-2:]
    assert cancelled.cancel()
    eventually(lambda: worker.work(RESULT) or cancelled.id not in worker.cycle.held)
    with pytest.raises(JobCancelled):
        cancelled.result(0)
    worker.cycle.close(None)
    bench.redis.config_set("maxmemory", 8 * LIMIT)
    bench.upkeep()
    assert collect(CycleWorker(bench, "next"), handed_back) == RESULT


def test_room_comes_back_when_results_expire(bench):
    bench.register("m", result_seconds=1)
    worker, _ = CycleWorker(bench), [bench.submit() for _ in range(40)]

    def all_have_ended():
        bench.upkeep()
        worker.work(RESULT)
        return bench.survey().totals["succeeded"] == 40

    eventually(all_have_ended)
    assert used(bench, "used_memory_peak") < LIMIT


def test_a_result_that_could_never_fit_fails_alone(bench, worker):
    huge, small = bench.submit(), bench.submit()
    worker.cycle.run()
    worker.end([huge], 17 * MIB)
    worker.end([small], 10)
    worker.cycle.run()
    with pytest.raises(JobFailed, match=r"over the limit of 16\.0 MiB, which is 50% of Redis's maxmemory"):
        huge.result(0)
    assert small.result(0).text == "a" * 10


def test_a_tenant_that_fills_the_queue_is_refused_alone_and_still_drains(bench, worker):
    with Client(bench.url) as second:
        jobs = fill([bench.client, second], tenant="heavy")
    assert 0.7 * LIMIT < used(bench) < 0.9 * LIMIT
    jobs.append(bench.client.generate("m", "x" * 50_000, tenant="light"))
    worker.work(1000)
    assert set(bench.states(jobs)) == {"succeeded"}
    assert bench.client.generate("m", "x" * 50_000, tenant="heavy").status().state == "queued"


def test_a_queue_that_plain_producers_filled_past_the_limit_still_drains(bench, worker, plain):
    with pytest.raises((OperationalError, OutOfMemoryError)):
        while True:
            plain.send_task(
                "stokehold.generate", ["x" * 200_000], queue="stokehold.m", ignore_result=True, retry=False
            )
    bench.redis.config_set("maxmemory", LIMIT // 2)
    assert blocking(bench.store.why_full)
    worker.work(1000)
    assert (bench.survey().waiting, bench.survey().running) == (0, 0)
    assert bench.survey().totals["succeeded"] > 80


def test_what_a_tenant_holds_returns_to_nothing_however_its_jobs_end(bench):
    jobs, worker = [bench.client.generate("m", "x" * 5000, tenant="t") for _ in range(5)], bench.worker()
    assert held(bench, "t") > 25_000
    worker.claim(3)
    worker.finish(jobs[0].id, "a" * 100_000)
    worker.fail(jobs[1].id)
    jobs[3].cancel()
    assert 115_000 < held(bench, "t") < 140_000
    blocking(bench.store.forget, [job.id for job in jobs])
    assert held(bench, "t") == 0


def test_the_list_of_read_results_empties_as_they_go(bench):
    job = bench.submit()
    bench.worker().drain()
    job.result(0)
    eventually(lambda: bench.redis.exists("stokehold:read"))
    blocking(bench.store.forget, [job.id])
    bench.upkeep()
    assert not bench.redis.exists("stokehold:read")


def test_a_result_that_a_release_stored_opens_whole_and_then_gives_way(bench):
    sample = json.loads(SAMPLES[0].read_text())
    restore(bench.redis, sample["keys"])
    job = bench.client.job(sample["jobs"]["generate"])
    assert job.result(0).choices[0].text == " one two"
    bench.redis.config_set("maxmemory", 1)
    eventually(lambda: blocking(bench.store.why_full) and job.status().error)
    assert bench.client.generate("m", "one two", stream=True, idempotency_key="k").id == job.id
    assert held(bench, "default") == 0


def test_no_script_calls_info():
    packages = ("stokehold_core.store", "stokehold_gateway")
    scripts = [script for package in packages for script in files(package).rglob("*.lua")]
    assert scripts
    assert [script.name for script in scripts if "'INFO'" in script.read_text().upper()] == []


def test_without_info_jobs_run_a_full_redis_refuses_and_the_operator_is_told(bench):
    bench.redis.execute_command("ACL", "SETUSER", "hosted", "on", ">secret", "~*", "&*", "+@all", "-info")
    url = f"redis://hosted:secret@{bench.url.rpartition('@')[2]}"
    with Client(url) as client:
        job = client.generate("m", "a")
        assert bench.worker().drain() == [job.id]
        assert job.result(0).text == "done"

        bench.redis.config_set("maxmemory", 8 * MIB)
        fill([client])
        assert bench.redis.info("memory")["used_memory"] < 9 * MIB

    async def risks():
        async with Store(url) as store:
            return await store.risks()

    [risk] = blocking(risks)
    assert "+info" in risk
