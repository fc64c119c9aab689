"""Who goes next: by priority, then round-robin between tenants."""

from stokehold.background import blocking


def order_of(bench, jobs):
    """The jobs' names, in the order that a worker with one slot takes them."""
    names = {job.id: name for job, name in jobs.items()}
    return [names[job_id] for job_id in bench.worker().drain()]


def test_higher_priorities_go_first_and_each_job_knows_its_place(bench):
    priorities = ["bulk", "low", "normal", "high", "normal"]
    jobs = {bench.submit(priority=name): f"{name}{at}" for at, name in enumerate(priorities)}
    assert [job.status().position for job in jobs] == [4, 3, 1, 0, 2]
    assert order_of(bench, jobs) == ["high3", "normal2", "normal4", "low1", "bulk0"]


def test_tenants_are_served_round_robin_by_requests_and_an_idle_share_is_used(bench):
    jobs = {bench.submit(tenant="flood: *"): "flood" for _ in range(40)}
    jobs |= {bench.submit(n=4, tenant="wide"): "wide" for _ in range(3)}
    jobs |= {bench.submit(): "default" for _ in range(3)}
    late = bench.submit(tenant="late")
    assert late.status().position == 3
    order = order_of(bench, jobs | {late: "late"})
    assert set(order[:4]) == {"flood", "wide", "default", "late"}
    wide = [at for at, name in enumerate(order) if name == "wide"]
    assert order[wide[1] : wide[2]].count("flood") == 4
    assert order[-25:] == ["flood"] * 25


def test_a_tenant_earns_no_credit_while_it_is_idle(bench):
    early = {bench.submit(tenant="early"): "early" for _ in range(13)}
    assert len(bench.worker("first").claim(10)) == 10
    late = {bench.submit(tenant="late"): "late" for _ in range(3)}
    assert order_of(bench, early | late) == ["early", "late"] * 3


def test_a_claim_takes_only_what_fits_and_bulk_work_has_a_room_of_its_own(bench):
    bulk, wide, narrow = bench.submit(priority="bulk"), bench.submit(n=3), bench.submit()
    worker = bench.worker()
    assert worker.claim(0) == []
    assert worker.claim(3) == [wide.id]
    assert worker.claim(5, bulk_room=1) == [narrow.id]
    assert worker.claim(5, bulk_room=1) == [bulk.id]


def test_a_job_cancelled_with_no_worker_up_never_runs(bench):
    kept, dropped = bench.submit(), bench.submit()
    assert (dropped.cancel(), dropped.cancel()) == (True, False)
    assert bench.survey().waiting == 1
    # Even when its result has expired by the time a worker comes.
    bench.redis.delete(f"celery-task-meta-{dropped.id}")
    behind = bench.submit()
    assert order_of(bench, {kept: "kept", behind: "behind"}) == ["kept", "behind"]
    assert kept.cancel() is False


def test_upkeep_ends_a_queued_job_at_its_deadline_and_clears_its_message(bench):
    job = bench.submit(deadline=1e-6, tenant="t")
    bench.upkeep()
    assert job.status().state == "expired"
    assert bench.redis.keys("stokehold:lane:*") + bench.redis.keys("stokehold:turns:*") == []
    assert bench.redis.ttl(f"stokehold:job:{job.id}") > 0


def test_tokens_are_charged_to_the_tenant_once(bench):
    job, worker = bench.submit(tenant="team:one"), bench.worker()
    worker.claim()
    assert [worker.finish(job.id, tokens=(2, 5)) for _ in range(2)] == [True, False]
    [used] = blocking(bench.store.usage)
    assert (used.tenant, used.model, used.prompt_tokens, used.completion_tokens) == ("team:one", "m", 2, 5)
