"""Helpers that tests import. Fixtures are in conftest.py."""

import time
from contextlib import contextmanager
from typing import NamedTuple

from celery import Celery

PATIENCE = 60  # seconds; reached only when a test is about to fail


def eventually(probe, timeout=PATIENCE):
    """The first true value that `probe` returns."""
    give_up = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < give_up, f"still {value!r} after {timeout} s"
        time.sleep(0.03)
    return value


def fake_model(engine=None, **settings):
    """A fleet file's table for a model on the fake engine. FakeOptions lists what `engine` takes."""
    return {
        "model": "fake",
        "backend": "fake",
        "gpus": [],
        "drain_seconds": 0,
        "engine": engine or {},
    } | settings


@contextmanager
def closing_app(app):
    """Without this, a result that is collected after Redis has gone spends half a minute unsubscribing."""
    with app:
        try:
            yield app
        finally:
            app.backend.result_consumer.subscribed_to.clear()


def plain_app(redis_url):
    """A Celery app that knows nothing of Stokehold, for a `with` block."""
    return closing_app(Celery("plain", broker=redis_url, backend=redis_url, set_as_current=False))


class Run(NamedTuple):
    event: str
    request: str
    pid: int
    time: float


def runs(run_log, job_id="", event="start"):
    """What a fake engine's `run_log` says of a job."""
    lines = (line.split() for line in (run_log.read_text().splitlines() if run_log.exists() else ()))
    entries = (Run(what, request, int(pid), float(at)) for what, request, pid, at in lines)
    return [run for run in entries if run.event == event and run.request.startswith(job_id)]
