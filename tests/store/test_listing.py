"""Listing and cancelling jobs by filter."""

import json
from unittest import mock

import pytest

from stokehold import InvalidRequest, JobCancelled, UnknownModel
from stokehold.background import blocking
from stokehold_core.jobs.listing import JobFilter
from stokehold_core.store import selection
from stokehold_core.store.backlogs import tenant_backlogs
from stokehold_core.store.keys import inbox_keys
from stokehold_core.store.selection import Selection
from stokehold_core.store.walk import Walk


def listed(bench, limit=1000, **filter):
    """The ids on every page."""
    ids, after = [], None
    while True:
        page = bench.client.jobs(limit=limit, after=after, **filter)
        assert len(page.jobs) <= limit
        ids, after = ids + [job.id for job in page.jobs], page.next
        if not after:
            return ids


def age(bench, job, seconds):
    name = f"stokehold:job:{job.id}"
    record = json.loads(bench.redis.get(name))
    bench.redis.set(name, json.dumps(record | {"at": record["at"] - seconds}))


@pytest.fixture
def one_of_each(bench):
    """Ids by where they are, in the order that they are listed."""
    worker, ids = bench.worker(), {}
    for name in ("succeeded", "failed", "running", "delayed"):
        bench.submit()
        [ids[name]] = worker.claim()
    worker.finish(ids["succeeded"])
    worker.fail(ids["failed"])
    worker.lease.release([(ids["delayed"], bench.now() + 3600)])
    ids["plain"] = bench.push_plain()
    ids["queued"] = bench.submit(tenant="ann").id
    cancelled = bench.submit(tenant="ann")
    cancelled.cancel()
    ids["cancelled"] = cancelled.id
    order = ("delayed", "plain", "queued", "running", "failed", "cancelled", "succeeded")
    return {name: ids[name] for name in order}


def test_a_job_is_listed_wherever_it_is(bench, one_of_each):
    ids = list(one_of_each.values())
    assert listed(bench) == listed(bench, limit=1) == ids
    assert listed(bench, state="queued") == ids[:3]
    for state in ("running", "failed", "cancelled", "succeeded"):
        assert listed(bench, state=state) == [one_of_each[state]]
    assert listed(bench, state="expired") == []
    [running] = bench.client.jobs(state="running").jobs
    assert (running.model, running.kind, running.priority, running.worker) == ("m", "generate", "normal", "w")
    assert bench.client.jobs().notes == []


def test_a_job_is_cancelled_wherever_it_is_and_a_dry_run_changes_nothing(bench, one_of_each):
    assert bench.client.cancel_jobs(model="m", dry_run=True).cancelled == 4
    assert listed(bench, state="cancelled") == [one_of_each["cancelled"]]
    assert bench.client.cancel_jobs(model="m").cancelled == 4
    for name in ("delayed", "plain", "queued", "running"):
        with pytest.raises(JobCancelled):
            bench.client.job(one_of_each[name]).result(0)
    assert bench.client.job(one_of_each["succeeded"]).result(0).text == "done"
    assert (bench.survey().waiting, bench.client.cancel_jobs(model="m").cancelled) == (0, 0)


def test_each_filter_chooses_the_same_jobs_to_list_and_to_cancel(bench):
    bench.register("other", aliases=["gpt"])
    old, bobs, low = bench.submit(), bench.submit(tenant="bob"), bench.submit(priority="low")
    others, new = bench.submit("other"), bench.submit()
    age(bench, old, 3600)
    choices = [({"older_than": 60}, old), ({"tenant": "bob"}, bobs), ({"priority": "low"}, low)]
    assert old.id not in listed(bench, newer_than=60)
    for filter, job in [*choices, ({"model": "gpt"}, others), ({"newer_than": 60}, new)]:
        assert listed(bench, state="queued", **filter) == [job.id]
        assert bench.client.cancel_jobs(**filter).cancelled == 1
        assert job.status().state == "cancelled"


def test_pages_neither_skip_nor_repeat_while_the_queue_moves(bench):
    ids = [bench.submit().id for _ in range(12)]
    first = bench.client.jobs(state="queued", limit=5)
    bench.worker().claim(3)
    ids.append(bench.submit().id)
    second = bench.client.jobs(state="queued", limit=8, after=first.next)
    assert ([job.id for job in first.jobs + second.jobs], second.next) == (ids, None)


@pytest.mark.parametrize("place", ["running", "delayed", "suspects", "ended"])
def test_jobs_that_moved_in_one_step_are_each_on_one_page(bench, place):
    ids, worker = [bench.submit().id for _ in range(7)], bench.worker()
    worker.claim(7)
    if place == "delayed":
        due = bench.now() + 3600
        worker.lease.release([(id, due) for id in ids])
    elif place == "suspects":
        worker.lease.close("engine")
        worker = bench.worker()
        worker.claim(7)
        worker.lease.close("engine")
        assert bench.redis.llen("stokehold:suspects:m") == 7
    elif place == "ended":
        bench.client.cancel_jobs(state="running")
    assert sorted(listed(bench, limit=2)) == sorted(ids)
    assert bench.client.cancel_jobs(model="m").cancelled == (0 if place == "ended" else 7)


def test_a_search_that_takes_long_gives_short_pages_and_still_finds_all(bench, monkeypatch):
    monkeypatch.setattr(selection, "_SEARCH_SECONDS", -1)
    jobs = [bench.submit() for _ in range(10)]
    age(bench, jobs[0], 3600)
    age(bench, jobs[1], 3600)
    for job in jobs[2:-1]:
        job.cancel()
    assert bench.client.jobs(state="queued", newer_than=60).jobs == []
    assert listed(bench, state="queued", newer_than=60) == [jobs[-1].id]


@pytest.mark.parametrize("tenant", [None, "ann"])
@pytest.mark.parametrize(("older", "newer", "handed_back"), [(500, 20, 0), (20, 130, 0), (70, 70, 100)])
def test_the_newest_jobs_are_found_without_reading_the_older_ones(bench, tenant, older, newer, handed_back):
    jobs = [bench.submit(tenant=tenant) for _ in range(older + newer)]
    for job in jobs[:older]:
        age(bench, job, 3600)
    worker = bench.worker()
    taken = worker.claim(handed_back) if handed_back else []
    worker.lease.release([(id, None) for id in taken])  # which puts the newest of them first
    with mock.patch.object(Walk, "_read", autospec=True, side_effect=Walk._read) as read:
        assert sorted(listed(bench, state="queued", newer_than=60)) == sorted(job.id for job in jobs[older:])
    assert sum(call.args[2] for call in read.call_args_list) < newer + handed_back + 250
    assert bench.client.cancel_jobs(newer_than=60).cancelled == newer
    assert bench.survey().waiting == older


def test_a_long_queue_is_cancelled_and_freed_and_later_jobs_are_left(bench):
    for _ in range(120):
        bench.submit(tenant="ann")
    chosen = blocking(Selection.of, bench.store, JobFilter(tenant="ann"))
    later = bench.submit(tenant="ann")
    assert blocking(chosen.cancel).cancelled == 120
    assert bench.redis.llen("stokehold:lane:m:3:ann") == bench.survey().waiting == 1
    assert bench.worker().drain() == [later.id]


def test_a_plain_job_belongs_to_the_tenant_in_its_header_and_its_listed_id_works(bench):
    headers = {"task": "stokehold.embed", "id": "theirs", "stokehold_tenant": "ann"}
    bench.redis.lpush(inbox_keys("m")[0], json.dumps({"body": "", "headers": headers}), "not a task")
    kept, revoked = bench.push_plain(), bench.push_plain()
    blocking(bench.store.revoke, revoked)
    assert (listed(bench, tenant="ann"), listed(bench, tenant="default")) == (["theirs"], [kept])
    assert bench.client.job(kept).status().state == "queued"
    assert bench.client.cancel_jobs(tenant="ann").cancelled == 1
    assert json.loads(bench.redis.get("celery-task-meta-theirs"))["status"] == "REVOKED"
    # A worker still takes the cancelled ones, to tell the steps that follow them.
    states = {claim.id: claim.record["state"] for claim in bench.worker().lease.claim(9, 9).claims}
    assert states == {"theirs": "cancelled", kept: "running", revoked: "cancelled"}
    assert not bench.redis.exists("stokehold:ended:m")


def test_the_list_says_when_it_lacks_ended_jobs(bench):
    job, worker = bench.submit(), bench.worker()
    worker.drain()
    blocking(bench.store.forget, [job.id])
    [note] = bench.client.jobs().notes
    assert "model m has had more jobs succeed" in note
    assert bench.client.jobs(state="queued").notes == []


def test_neither_searches_the_keys_of_redis(real_bench):
    real_bench.submit(tenant="ann")
    real_bench.redis.config_resetstat()
    assert len(listed(real_bench)) == real_bench.client.cancel_jobs(older_than=0).cancelled == 1
    assert not {"cmdstat_scan", "cmdstat_keys"} & set(real_bench.redis.info("commandstats"))


@pytest.mark.parametrize(
    ("call", "given", "error", "words"),
    [
        ("cancel_jobs", {}, InvalidRequest, "name the jobs"),
        ("cancel_jobs", {"tenant": None}, InvalidRequest, "name the jobs"),
        ("cancel_jobs", {"tenant": ""}, InvalidRequest, "tenant"),
        ("cancel_jobs", {"tenent": "ann"}, InvalidRequest, "did you mean 'tenant'"),
        ("cancel_jobs", {"state": "failed"}, InvalidRequest, "only queued and running"),
        ("cancel_jobs", {"model": "mm"}, UnknownModel, "did you mean 'm'"),
        ("cancel_jobs", {"run": "out.jsonl"}, InvalidRequest, "unknown bulk run"),
        ("jobs", {"limit": 1001}, InvalidRequest, "from 1 to 1000"),
        ("jobs", {"older_than": -1}, InvalidRequest, "older_than"),
        ("jobs", {"after": "nonsense"}, InvalidRequest, "an earlier page"),
        ("jobs", {"after": "W1s5LCJtIiwwLCIiXSwiIl0"}, InvalidRequest, "an earlier page"),
    ],
)
def test_a_bad_filter_is_refused_and_cancels_nothing(bench, call, given, error, words):
    job = bench.submit()
    with pytest.raises(error, match=words):
        getattr(bench.client, call)(**given)
    assert job.status().state == "queued"


def test_each_tenants_backlog_leaves_out_what_has_ended(bench):
    first = bench.submit(tenant="ann")
    age(bench, first, 600)
    bench.submit(tenant="ann", priority="bulk")
    bench.submit(tenant="ann").cancel()
    bench.submit(tenant="bob").cancel()
    bench.push_plain()
    ann, default = blocking(tenant_backlogs, bench.store, [bench.survey()])
    assert (ann.tenant, ann.waiting, default.tenant, default.waiting) == ("ann", 2, "default", 1)
    assert ann.oldest_seconds >= 599 > default.oldest_seconds


def test_a_paused_model_accepts_and_finishes_jobs_but_starts_none(bench):
    bench.register("other")
    worker, running = bench.worker(), bench.submit()
    worker.claim()
    assert [blocking(bench.store.set_paused, "m", True) for _ in range(2)] == [True, False]
    waiting, others = bench.submit(), bench.submit("other")
    assert worker.finish(running.id)
    assert (worker.claim(), bench.worker(model="other").claim()) == ([], [others.id])
    assert "paused until `stokehold resume m`" in waiting.status().reason
    assert blocking(bench.store.set_paused, "m", False)
    assert worker.claim() == [waiting.id]
