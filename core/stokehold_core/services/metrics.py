"""The fleet's Prometheus metrics. They come from Redis, so they need no worker and never disagree."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from stokehold_core.jobs.errors import Unavailable
from stokehold_core.jobs.status import FINAL_STATES, Histogram, ModelStatus, TenantUsage, WorkerState
from stokehold_core.store import Store
from stokehold_core.store.reports import ROW_ERROR_CODES
from stokehold_core.store.runs import RunProgress, recent_runs, rows_left

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

MAX_TENANT_SERIES = 100  # pairs of tenant and model; callers invent tenants, and Prometheus pays for each
_PATIENCE_SECONDS = 5  # under Prometheus's default scrape timeout, so that a frozen Redis is reported


async def fleet_metrics(store: Store, *, with_tenants: bool = True) -> bytes:
    """Prometheus text. With Redis away it holds only `stokehold_redis_up 0`, not a false empty backlog."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            models, usage = await store.survey(), await store.usage(days=1)
            runs, full = await recent_runs(store, with_batches=True), await store.why_full()
    except (Unavailable, TimeoutError):
        return as_text(_redis_up(False))
    return as_text(
        _redis_up(True),
        GaugeMetricFamily("stokehold_redis_full", "Whether Redis is short of memory.", bool(full)),
        *_load(models, rows_left(runs)),
        *_workers(models),
        *_totals(models),
        *((*_runs(runs), _tenants(usage)) if with_tenants else ()),
    )


def as_text(*families: Metric) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _redis_up(up: bool) -> Metric:
    return GaugeMetricFamily("stokehold_redis_up", "Whether this exporter reaches Redis.", up)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"stokehold_{name}", meaning, labels=("model", *labels))


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"stokehold_{name}", meaning, labels=("model", *labels))


def _load(models: list[ModelStatus], left: Counter[str]) -> Iterator[Metric]:
    waiting = _gauge("tasks_waiting", "Tasks that no worker holds.", "priority")
    oldest = _gauge("oldest_wait_seconds", "How long the oldest waiting task has waited.", "priority")
    running = _gauge("tasks_running", "Tasks that a worker holds.")
    rows = _gauge("bulk_rows_left", "Rows of bulk runs and batches that have not ended, queued or not.")
    for model in models:
        rows.add_metric([model.name], left[model.name])
        running.add_metric([model.name], model.running)
        for step in model.backlog:
            waiting.add_metric([model.name, step.priority], step.waiting)
            oldest.add_metric([model.name, step.priority], step.oldest_seconds)
    yield from (waiting, oldest, running, rows)


def _workers(models: list[ModelStatus]) -> Iterator[Metric]:
    workers = _gauge("workers", "Workers, by state.", "state")
    restarts = _counter("worker_restarts", "Times that a supervisor started this worker again.", "worker")
    paused = _gauge("paused", "Whether the model is paused.")
    for model in models:
        paused.add_metric([model.name], model.paused)
        states = Counter(worker.state for worker in model.workers)
        for state in get_args(WorkerState):
            workers.add_metric([model.name, state], states[state])
        for worker in model.workers:
            restarts.add_metric([model.name, worker.name], worker.restarts)
    yield from (workers, restarts, paused)


def _totals(models: list[ModelStatus]) -> Iterator[Metric]:
    ended = _counter("tasks", "Tasks that have ended, by outcome.", "state")
    rows = _counter("bulk_rows", "Rows that workers have ended, by outcome.", "state", "cause")
    redelivered = _counter("tasks_redelivered", "Times that a task went back to the queue.")
    unreadable = _counter("messages_unreadable", "Messages that were set aside for having no task id.")
    tokens = _counter("tokens", "Tokens of the tasks that succeeded.", "kind")
    queue = HistogramMetricFamily("stokehold_queue_seconds", "From submit to a worker.", labels=["model"])
    engine = HistogramMetricFamily("stokehold_engine_seconds", "From a worker to the end.", labels=["model"])
    for model in models:
        for state in sorted(FINAL_STATES):
            ended.add_metric([model.name, state], model.totals[state])
        rows.add_metric([model.name, "succeeded", ""], model.totals["rows_succeeded"])
        for code in ROW_ERROR_CODES:
            rows.add_metric([model.name, "failed", code], model.totals[f"rows_{code}"])
        for kind in ("prompt", "completion"):
            tokens.add_metric([model.name, kind], model.totals[f"{kind}_tokens"])
        redelivered.add_metric([model.name], model.totals["redelivered"])
        unreadable.add_metric([model.name], model.totals["unreadable"])
        queue.add_metric([model.name], _buckets(model.queue_seconds), model.queue_seconds.sum)
        engine.add_metric([model.name], _buckets(model.engine_seconds), model.engine_seconds.sum)
    yield from (ended, rows, redelivered, unreadable, tokens, queue, engine)


def _buckets(histogram: Histogram) -> list[tuple[str, int]]:
    return [(floatToGoString(bound), count) for bound, count in histogram.buckets.items()]  # type: ignore[no-untyped-call]


def _runs(runs: list[RunProgress]) -> Iterator[Metric]:
    """By tenant, since these are its runners' own word."""
    states = GaugeMetricFamily("stokehold_bulk_runs", "The last hour's runs.", labels=["tenant", "state"])
    failed = GaugeMetricFamily("stokehold_bulk_run_failed_rows", "Their failed rows.", labels=["tenant"])
    for labels, count in Counter((run.tenant, run.state) for run in runs if not run.is_batch).items():
        states.add_metric(labels, count)
    for tenant, rows in sum((Counter({run.tenant: run.failed}) for run in runs), Counter[str]()).items():
        failed.add_metric([tenant], rows)
    yield from (states, failed)


def _tenants(usage: list[TenantUsage]) -> Metric:
    # No series sums the rest: it would fall when one of them joined the top, and read as a reset.
    tokens = _counter("tenant_tokens", "Tokens of the busiest tenants since midnight UTC.", "tenant", "kind")
    for used in heapq.nlargest(MAX_TENANT_SERIES, usage, key=lambda u: u.prompt_tokens + u.completion_tokens):
        tokens.add_metric([used.model, used.tenant, "prompt"], used.prompt_tokens)
        tokens.add_metric([used.model, used.tenant, "completion"], used.completion_tokens)
    return tokens
