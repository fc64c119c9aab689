"""Each script, in the order that a job meets them."""

import pytest

from stokehold import JobFailed, UnknownJob
from stokehold.background import blocking
from tests.support import PATIENCE


def test_a_job_is_queued_claimed_streamed_finished_and_forgotten(bench):
    job, worker = bench.submit(stream=True, tenant="é:1", deadline=600), bench.worker()
    assert (job.status().state, job.status().position) == ("queued", 0)
    assert bench.upkeep() == 0

    assert worker.claim() == [job.id]
    assert (job.status().state, job.status().worker, bench.survey().running) == ("running", "w", 1)
    events = job.stream(timeout=PATIENCE)
    first = b'{"index":0,"text":"do"},'
    worker.lease.append([(job.id, 0, 0, first)])
    assert next(events).text == "do"
    worker.lease.append([(job.id, len(first), 1, b'{"index":0,"text":"ne"},')])
    assert worker.finish(job.id, "done", tokens=(1, 2))

    assert [event.text for event in events] == ["ne"]
    assert job.result(PATIENCE).text == "done"
    model = bench.survey()
    assert (model.totals["succeeded"], model.totals["completion_tokens"]) == (1, 2)
    assert (model.queue_seconds.count, model.engine_seconds.count) == (1, 1)
    blocking(bench.store.forget, [job.id])
    with pytest.raises(UnknownJob):
        job.status()


def test_a_failure_is_raised_and_listed(bench):
    job, worker = bench.submit(), bench.worker()
    worker.fail(*worker.claim(), message="out of coal")
    with pytest.raises(JobFailed, match="out of coal"):
        job.result(PATIENCE)
    [listed] = blocking(bench.store.failed)
    assert (listed.id, listed.error.message, listed.replayable) == (job.id, "out of coal", True)
