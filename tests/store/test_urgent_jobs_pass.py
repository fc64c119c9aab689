"""A worker's real cycle, when bulk outcomes are so large that storing them takes a while."""

import pytest

from tests.store.bench import SLOTS, CycleWorker


@pytest.fixture
def behind(bench):
    """A worker whose slots' worth of bulk jobs have just ended, with 2 MiB each, and those jobs."""
    worker, jobs = CycleWorker(bench), [bench.submit(priority="bulk") for _ in range(SLOTS)]
    worker.cycle.run()
    worker.end(jobs, 2**21 - 1000)
    return worker, jobs


def test_an_urgent_job_is_claimed_and_stored_before_the_large_outcomes_all_are(bench, behind):
    (worker, jobs), urgent = behind, bench.submit()
    worker.notifications.pending = True
    worker.cycle.run()
    assert bench.states([urgent]) == ["running"]
    worker.end([urgent], 10)
    worker.woken.clear()
    worker.cycle.run()
    # Two were stored before the urgent job was claimed, and one in each call since.
    assert bench.states([urgent, *jobs]) == ["succeeded"] * 5 + ["running"] * 4
    while worker.woken.is_set():  # as Celery's loop runs it, between two polls
        worker.woken.clear()
        worker.cycle.run()
    assert bench.states(jobs) == ["succeeded"] * SLOTS


def test_an_outcome_that_is_not_stored_yet_keeps_more_bulk_work_out(bench, behind):
    (worker, _), more = behind, [bench.submit(priority="bulk") for _ in range(SLOTS)]
    worker.cycle.recorder.store()
    assert [claim.id for claim in worker.cycle.claimer.claim()] == [job.id for job in more[:2]]


def test_a_worker_that_closes_stores_them_all(bench, behind):
    worker, jobs = behind
    worker.cycle.close(None)
    assert bench.states(jobs) == ["succeeded"] * SLOTS
