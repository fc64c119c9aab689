"""A worker's real cycle, when bulk outcomes are so large that storing them takes a while."""

import json
from threading import Event
from types import SimpleNamespace
from unittest import mock

import pytest
from kombu import Connection

from stokehold_core.store.records import Outcome
from stokehold_worker.celery.consumer import Delivery
from stokehold_worker.tasks.cycle import Cycle
from stokehold_worker.tasks.events import Ended
from stokehold_worker.tasks.lease import Lease

SLOTS = 8


class Worker:
    """Its engine runs nothing: the test ends the jobs."""

    def __init__(self, bench):
        channel, self.woken = Connection("memory://").channel(), Event()
        self.notifications = mock.Mock(pending=True)
        self.cycle = Cycle(
            Lease(bench.redis, bench.models["m"], "w"),
            self.notifications,
            bench.models["m"],
            engine=SimpleNamespace(info=SimpleNamespace(slots=SLOTS)),
            loop=mock.Mock(),
            deliver=lambda envelope: Delivery(channel.message_to_python(envelope)),
            send_canvas=print,
            wake=self.woken.set,
        )

    def end(self, jobs, size):
        self.cycle.events += [
            Ended(self.cycle.held[job.id], Outcome(b'"%b"' % (b"a" * size))) for job in jobs
        ]


def states(bench, jobs):
    return [json.loads(bench.redis.get(f"stokehold:job:{job.id}"))["state"] for job in jobs]


@pytest.fixture
def behind(bench):
    """A worker whose slots' worth of bulk jobs have just ended, with 2 MiB each, and those jobs."""
    worker, jobs = Worker(bench), [bench.submit(priority="bulk") for _ in range(SLOTS)]
    worker.cycle.run()
    worker.end(jobs, 2**21)
    return worker, jobs


def test_an_urgent_job_is_claimed_and_stored_before_the_large_outcomes_all_are(bench, behind):
    (worker, jobs), urgent = behind, bench.submit()
    worker.notifications.pending = True
    worker.cycle.run()
    assert states(bench, [urgent]) == ["running"]
    worker.end([urgent], 10)
    worker.woken.clear()
    worker.cycle.run()
    assert states(bench, [urgent, *jobs]) == ["succeeded"] * 7 + ["running"] * 2
    while worker.woken.is_set():  # as Celery's loop runs it, between two polls
        worker.woken.clear()
        worker.cycle.run()
    assert states(bench, jobs) == ["succeeded"] * SLOTS


def test_an_outcome_that_is_not_stored_yet_keeps_more_bulk_work_out(bench, behind):
    (worker, _), more = behind, [bench.submit(priority="bulk") for _ in range(SLOTS)]
    worker.cycle.recorder.store()
    assert [claim.id for claim in worker.cycle.claimer.claim()] == [job.id for job in more[:2]]


def test_a_worker_that_closes_stores_them_all(bench, behind):
    worker, jobs = behind
    worker.cycle.close(None)
    assert states(bench, jobs) == ["succeeded"] * SLOTS
