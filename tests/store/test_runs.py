"""Bulk runs as the fleet page, `status` and the metrics read them, and the list of failed jobs."""

import asyncio

import pytest

from stokehold import AsyncClient
from stokehold.background import blocking
from stokehold.bulk.sinks.output import Output
from stokehold_core.jobs.listing import JobFilter
from stokehold_core.store.keys import key, outcome_key
from stokehold_core.store.runs import (
    MAX_RUNS_PER_TENANT,
    SILENCE_SECONDS,
    RunProgress,
    recent_runs,
    report_run,
    rows_left,
)
from stokehold_core.store.selection import Selection
from tests.support import PATIENCE


def report(bench, id="run", tenant="acme", **fields):
    run = RunProgress(id=id, name=id, model="m", tenant=tenant, **{"started_at": 1} | fields)
    return blocking(report_run, bench.store, run)


def runs(bench):
    return blocking(recent_runs, bench.store)


def test_a_runner_that_falls_silent_is_lost_and_its_rows_stop_counting_until_it_is_heard_again(bench):
    for id in ("killed", "alive"):
        report(bench, id, rows_left={"m": 5})
    bench.redis.zincrby(key("runs", "acme"), -SILENCE_SECONDS - 2, "killed")
    assert {run.id: run.state for run in runs(bench)} == {"killed": "lost", "alive": "running"}
    assert rows_left(runs(bench)) == {"m": 5}
    report(bench, "killed", tenant="another", rows_left={"m": 5})
    assert [run.state for run in runs(bench)] == ["running"] * 2


@pytest.mark.parametrize(
    ("reported", "ok", "failed", "shown"),
    [
        ("finished", 0, 3, "failed"),
        ("stopped", 0, 3, "failed"),
        ("running", 0, 3, "running"),
        ("finished", 1, 2, "finished"),
        ("finished", 0, 0, "finished"),
    ],
)
def test_a_run_that_ends_with_only_failed_rows_has_failed(bench, reported, ok, failed, shown):
    report(bench, state=reported, ok=ok, failed=failed)
    assert [run.state for run in runs(bench)] == [shown]


def test_a_flood_of_runs_displaces_only_its_own_tenants(bench):
    report(bench, "quiet")
    for number in range(MAX_RUNS_PER_TENANT + 20):
        report(bench, f"flood-{number}", tenant="loud", started_at=10**10)
    assert len(runs(bench)) == len(bench.redis.keys(key("run", "*"))) == MAX_RUNS_PER_TENANT + 1
    assert runs(bench)[-1].id == "quiet"


def test_a_run_is_heard_by_a_full_redis(real_bench):
    real_bench.redis.config_set("maxmemory", 1)
    report(real_bench)
    assert [run.state for run in runs(real_bench)] == ["running"]


def test_cancelling_a_run_that_has_ended_says_so_and_stops_nothing(bench):
    async def cancel():
        return await (await Selection.of(bench.store, JobFilter(run="run"))).cancel()

    report(bench, state="finished", ok=1)
    done = blocking(cancel)
    assert (done.runs, done.notes) == ([], ["the bulk run run had already ended: finished"])
    assert not report(bench)
    assert blocking(cancel).runs == ["run"]
    assert report(bench)


def test_failed_jobs_whose_results_have_gone_are_not_counted_and_hide_no_others(bench):
    worker, ids = bench.worker(), []
    for _ in range(6):
        ids.append(bench.submit().id)
        worker.fail(*worker.claim())
    bench.redis.delete(*map(outcome_key, ids[3:]))
    assert blocking(bench.store.count_failed) == 3
    assert [job.id for job in blocking(bench.store.failed, 2)] == [ids[2], ids[1]]


async def test_a_run_whose_output_cannot_be_closed_does_not_report_for_ever(
    real_bench, tmp_path, monkeypatch
):
    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(Output, "close", full_disk)
    async with AsyncClient(real_bench.url) as client:
        with pytest.raises(OSError, match="no space left"):
            await client.run([""], tmp_path / "out", model="m", task="embed")
        reporting = (task for task in asyncio.all_tasks() if "_keep_reporting" in repr(task))
        await asyncio.wait_for(asyncio.gather(*reporting), PATIENCE)
