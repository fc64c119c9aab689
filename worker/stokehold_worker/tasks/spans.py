"""OpenTelemetry's spans for a job's wait and its run. They never hold a prompt or an answer."""

import sys
from typing import Any

from stokehold_core.store.records import Outcome
from stokehold_worker.tasks.held import HeldTask


class Spans:
    """Only for a job with a `traceparent`, in a worker where something has imported OpenTelemetry."""

    def __init__(self) -> None:
        self._runs: dict[HeldTask, Any] = {}

    def on_start(self, task: HeldTask, parent: dict[str, str] | None) -> dict[str, str] | None:
        """Returns the headers that put the engine's own spans under that of the run."""
        if not (parent and "opentelemetry.trace" in sys.modules):
            return parent
        from opentelemetry.trace import SpanKind, get_current_span, get_tracer, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        record, tracer, propagator = task.record, get_tracer("stokehold"), TraceContextTextMapPropagator()
        context = propagator.extract(parent)
        if not get_current_span(context).get_span_context().is_valid:
            return None
        attributes: dict[str, Any] = {
            "messaging.message.id": task.id,
            "gen_ai.request.model": record["model"],
            "stokehold.tenant": record["tenant"],
            "stokehold.attempt": record["attempts"],
        }
        # The record's times are on Redis's clock, so only the time between them is used.
        started, waited = int(task.time_start * 1e9), int(max(0, record["started"] - record["at"]) * 1e9)
        wait = tracer.start_span(
            "stokehold.wait", context, attributes=attributes, start_time=started - waited
        )
        wait.end(started)
        run = tracer.start_span("stokehold.run", context, SpanKind.CONSUMER, attributes, start_time=started)
        self._runs[task], headers = run, dict[str, str]()
        propagator.inject(headers, set_span_in_context(run))
        return headers

    def on_end(self, task: HeldTask, outcome: Outcome | None, otherwise: str) -> None:
        """`otherwise` says what became of a run that has no outcome from this worker."""
        if (run := self._runs.pop(task, None)) is None:
            return
        from opentelemetry.trace import StatusCode

        if outcome and not outcome.code:
            run.set_attribute("gen_ai.usage.input_tokens", outcome.prompt_tokens)
            run.set_attribute("gen_ai.usage.output_tokens", outcome.completion_tokens)
        else:
            run.set_attribute("error.type", outcome.code if outcome else otherwise)
            run.set_status(StatusCode.ERROR)
        run.end()
