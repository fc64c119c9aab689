"""All that the fleet page shows, as JSON. It holds no prompt and no answer."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import Any

from stokehold_core.jobs.status import FailedJob, ModelStatus, Sample
from stokehold_core.store.backlogs import tenant_backlogs
from stokehold_core.store.runs import RunProgress, recent_runs
from stokehold_gateway.batches.records import BatchRecords, StoredBatch
from stokehold_gateway.state import Gateway

_MAX_POINTS = 120  # in one chart
_MORE_BATCHES = 200  # read beyond those that are shown, to choose among
_MAX_CAUSE_LENGTH = 500


async def overview(gateway: Gateway, rows: int) -> dict[str, Any]:
    """Each table has at most `rows` rows, and `more_TABLE` counts the rest."""
    store = gateway.store
    batches = await BatchRecords(store.redis, gateway.fleet.files).recent_batches(rows + _MORE_BATCHES)
    work = [*map(_run, await recent_runs(store)), *map(_batch, batches)]
    usage = sorted(await store.usage(), key=lambda used: -used.prompt_tokens - used.completion_tokens)
    models = await store.survey()
    backlogs = await tenant_backlogs(store, models)
    failed = await store.failed(rows)
    return {
        "now": time.time(),
        "warnings": await gateway.session.warnings(),
        "models": [_model(model, await store.history(model.name)) for model in models],
        "backlogs": [backlog.model_dump() for backlog in backlogs[:rows]],
        "more_backlogs": max(0, len(backlogs) - rows),
        "unowned_queues": [queue.model_dump() for queue in await store.unowned_queues()],
        "work": _fair_choice(work, rows),
        "more_work": max(0, len(work) - rows),
        "failed": list(map(_failure, failed)),
        "more_failed": max(0, await store.count_failed() - rows) if len(failed) == rows else 0,
        "usage": [used.model_dump() for used in usage[:rows]],
        "more_usage": max(0, len(usage) - rows),
    }


def _fair_choice(work: list[dict[str, Any]], rows: int) -> list[dict[str, Any]]:
    """Open ones first, then the newest. Tenants take turns, so that none can crowd another out."""

    def order(item: dict[str, Any]) -> tuple[bool, float]:
        return not item["open"], -item["started_at"]

    turns: defaultdict[str, Iterator[int]] = defaultdict(count)
    in_turns = sorted(sorted(work, key=order), key=lambda item: next(turns[item["tenant"]]))
    return sorted(in_turns[:rows], key=order)


def _model(model: ModelStatus, history: Sequence[Sample]) -> dict[str, Any]:
    return model.model_dump(exclude={"queue_seconds", "engine_seconds"}) | {"series": series(history)}


def series(history: Sequence[Sample]) -> list[dict[str, float]]:
    """Points that each cover a few samples: their highest backlog, and their mean throughput."""
    step = math.ceil(len(history) / _MAX_POINTS) or 1
    edges = sorted({0, *range(len(history) - 1, 0, -step)})
    points = []
    for start, end in pairwise(edges):
        old, new = history[start], history[end]
        seconds = new.time - old.time
        if seconds > 0:
            waiting = max(sample.waiting for sample in history[start + 1 : end + 1])
            tokens = max(0, new.tokens - old.tokens) / seconds
            points.append({"time": new.time, "waiting": waiting, "tokens_per_second": tokens})
    return points


def _run(run: RunProgress) -> dict[str, Any]:
    return run.model_dump() | {"kind": "run", "open": run.state == "running"}


def _batch(batch: StoredBatch) -> dict[str, Any]:
    failed = batch.failed - batch.never_ended  # OpenAI's count includes the requests that a cancel cut off
    return {
        "kind": "batch",
        "id": batch.id,
        "name": batch.id,
        "model": batch.model,
        "tenant": batch.tenant,
        "state": "failed" if batch.status == "completed" and not batch.completed else batch.status,
        "open": batch.status in ("validating", "in_progress", "finalizing", "cancelling"),
        "started_at": batch.created_at,
        "total": batch.total or None,
        "ok": batch.completed,
        "failed": failed,
        "cause": batch.errors[0].message[:_MAX_CAUSE_LENGTH] if batch.errors else batch.first_error,
    }


def _failure(job: FailedJob) -> dict[str, Any]:
    cause = {"code": job.error.code, "cause": job.error.message[:_MAX_CAUSE_LENGTH]}
    return job.model_dump(exclude={"error"}) | cause
