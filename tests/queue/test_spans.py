"""A job's `traceparent` gives spans. The worker runs in this process, so that one exporter sees them all."""

import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stokehold import Client, JobFailed
from stokehold.testing import MemoryFleet
from stokehold_worker.tasks.held import HeldTask
from stokehold_worker.tasks.spans import Spans
from tests.support import PATIENCE, eventually

SECRET = "classified"
PARENT = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "v=1"}
RECORD = {"model": "m", "tenant": "a", "attempts": 2, "at": 100.0, "started": 107.5}


@pytest.fixture
def exporter(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the API can set one only once in a process
    return exporter


def test_a_traced_job_has_a_wait_and_a_run_that_says_how_it_ended(exporter):
    def spans_of(job):
        spans = exporter.get_finished_spans()
        return [span for span in spans if span.attributes.get("messaging.message.id") == job.id]

    with MemoryFleet("m", fail_on="boom", token_seconds=0.01) as fleet, Client(fleet.redis_url) as client:
        untraced = client.generate("m", SECRET)
        with trace.get_tracer("app").start_as_current_span("request") as request:
            good, bad = client.generate("m", SECRET, tenant="acme"), client.generate("m", f"boom {SECRET}")
            endless = client.generate("m", SECRET, max_tokens=10**6, ignore_eos=True)
        untraced.result(PATIENCE)
        result = good.result(PATIENCE)
        with pytest.raises(JobFailed):
            bad.result(PATIENCE)
        eventually(lambda: spans_of(endless))
        endless.cancel()
        eventually(lambda: all(len(spans_of(job)) == 2 for job in (good, bad, endless)))

    wait, run = spans_of(good)
    assert (wait.name, run.name) == ("stokehold.wait", "stokehold.run")
    for span in (wait, run):
        assert (span.context.trace_id, span.parent.span_id) == (
            request.context.trace_id,
            request.context.span_id,
        )
        assert span.attributes["stokehold.tenant"] == "acme" and span.status.is_ok
    assert (wait.end_time - wait.start_time) / 1e9 == pytest.approx(result.queue_seconds, abs=1e-5)
    assert wait.end_time == run.start_time <= run.end_time - result.engine_seconds * 1e9
    assert run.attributes["gen_ai.usage.output_tokens"] == result.usage.completion_tokens > 0
    for job, cause in ((bad, "engine_error"), (endless, "interrupted")):
        run = spans_of(job)[1]
        assert (run.status.is_ok, run.attributes["error.type"]) == (False, cause)
    assert spans_of(untraced) == []
    assert not [span for span in exporter.get_finished_spans() if SECRET in span.to_json()]


def test_the_engines_spans_go_under_the_run(exporter):
    spans, task = Spans(), HeldTask("id", RECORD)
    headers = spans.on_start(task, PARENT)
    spans.on_end(task, None, otherwise="handed_back")
    wait, run = exporter.get_finished_spans()
    assert wait.end_time - wait.start_time == 7.5e9
    assert headers == PARENT | {"traceparent": f"00-{'a' * 32}-{run.context.span_id:016x}-01"}


@pytest.mark.parametrize(
    "traceparent", ["nonsense", PARENT["traceparent"][:-1] + "0"], ids=["bad", "unsampled"]
)
def test_a_parent_that_is_bad_or_not_sampled_gives_no_span(exporter, traceparent):
    spans, task = Spans(), HeldTask("id", RECORD)
    spans.on_start(task, {"traceparent": traceparent})
    spans.on_end(task, None, otherwise="handed_back")
    assert exporter.get_finished_spans() == ()


def test_with_no_provider_the_engine_gets_the_callers_headers(monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    assert Spans().on_start(HeldTask("id", RECORD), PARENT) == PARENT


def test_a_worker_never_imports_opentelemetry_by_itself(monkeypatch):
    monkeypatch.delitem(sys.modules, "opentelemetry.trace")
    assert Spans().on_start(HeldTask("id", RECORD), PARENT) == PARENT
    assert "opentelemetry.trace" not in sys.modules
