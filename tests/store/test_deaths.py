"""A model's status keeps the last death of one of its workers."""

from stokehold.background import blocking
from stokehold_core.jobs.status import Death, WorkerStatus


def report(bench, name, state="ready", **fields):
    blocking(bench.store.report, [WorkerStatus(name=name, model="m", state=state, **fields)])


def fall_silent(bench, name):
    _, status = bench.redis.hget("stokehold:workers", name).split(b" ", 1)
    bench.redis.hset("stokehold:workers", name, b"1010.000 " + status)


def test_the_latest_death_is_kept_whoever_reports_last_and_a_queued_job_names_it(bench):
    newer, older = Death(worker="a", time=20, cause="killed"), Death(worker="b", time=10, cause="hung")
    report(bench, "a", "backoff", last_death=newer, start_failure="long ago")
    report(bench, "b", "backoff", last_death=older)
    assert bench.survey().last_death == newer
    assert bench.submit().status().reason.endswith("the last death of a worker: killed")


def test_a_silent_supervisor_counts_as_a_death_until_it_is_heard_again(bench):
    report(bench, "gone")
    report(bench, "given up", "failed")
    fall_silent(bench, "given up")
    assert bench.survey().last_death is None
    fall_silent(bench, "gone")
    death = bench.survey().last_death
    assert (death.worker, death.time) == ("gone", 1000)
    assert "stopped reporting" in death.cause

    bench.upkeep()
    report(bench, "another")
    assert bench.survey().last_death == death
    report(bench, "gone")
    assert bench.survey().last_death is None
