"""The fleet, a job and the failed jobs, as text."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Sequence
from typing import TypedDict

from stokehold.session import Session
from stokehold_cli.terminal import duration, show, show_json, table
from stokehold_core.jobs.errors import Unavailable
from stokehold_core.jobs.status import (
    FailedJob,
    JobStatus,
    ModelStatus,
    TenantUsage,
    UnownedQueue,
    WorkerStatus,
)
from stokehold_core.logs import inert
from stokehold_core.store.runs import RunProgress

_USAGE_DAYS = 30
_ROWS_SHOWN = 10  # of tenants, and of runs
_WATCH_SECONDS = 1


class FleetView(TypedDict):
    models: list[ModelStatus]
    unowned_queues: list[UnownedQueue]
    runs: list[RunProgress]
    usage: list[TenantUsage]
    warnings: list[str]


async def look_at(session: Session) -> FleetView:
    store = session.store
    return FleetView(
        models=await store.survey(),
        unowned_queues=await store.unowned_queues(),
        runs=await session.runs(),
        usage=await store.usage(_USAGE_DAYS),
        warnings=await session.warnings(),
    )


async def watch_fleet(session: Session, *, as_json: bool) -> None:
    """Until interrupted, through any outage of Redis."""
    if as_json:
        async for view in _views(session):
            show_json({"error": str(view)} if isinstance(view, Unavailable) else view)
    elif not sys.stdout.isatty():
        async for view in _views(session):
            show(f"{_frame(view)}\n")
    else:
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as screen:
            async for view in _views(session):
                screen.update(Text(inert(_frame(view))), refresh=True)


async def _views(session: Session) -> AsyncIterator[FleetView | Unavailable]:
    while True:
        try:
            yield await look_at(session)
        except Unavailable as error:
            yield error
        await asyncio.sleep(_WATCH_SECONDS)


def _frame(view: FleetView | Unavailable) -> str:
    return f"{time.strftime('%H:%M:%S')}\n{view if isinstance(view, Unavailable) else fleet_text(view)}"


def fleet_text(fleet: FleetView) -> str:
    models = fleet["models"]
    workers = [worker for model in models for worker in model.workers]
    remarks = [f"{model.name}: {remark}" for model in models for remark in _remarks(model)]
    remarks += map(_unowned, fleet["unowned_queues"])
    sections = [
        _models(models) if models else "No worker or gateway has registered a model in this Redis.",
        workers and _workers(workers),
        fleet["runs"] and _runs(fleet["runs"]),
        fleet["usage"] and _usage(fleet["usage"]),
        "\n".join(remarks + fleet["warnings"]),
    ]
    return "\n\n".join(section for section in sections if section)


def _models(models: list[ModelStatus]) -> str:
    header = ("MODEL", "WAITING", "RUNNING", "OLDEST", "TASKS/S", "TOKENS/S")
    outcomes = ("SUCCEEDED", "FAILED", "FAILED ROWS")
    rows = (
        (
            model.name,
            model.waiting,
            model.running,
            duration(model.oldest_seconds) if model.waiting else "-",
            f"{model.tasks_per_second:.1f}",
            f"{model.tokens_per_second:.0f}",
            model.totals["succeeded"],
            model.totals["failed"],
            model.totals["rows_failed"],
            f"{sum(worker.state == 'ready' for worker in model.workers)}/{len(model.workers)}",
        )
        for model in models
    )
    return table((*header, *outcomes, "READY"), rows)


def _workers(workers: list[WorkerStatus]) -> str:
    """By machine, and within one by GPU."""
    workers = sorted(workers, key=lambda w: (w.machine, [(len(gpu), gpu) for gpu in w.gpus]))
    rows = ((w.name, w.model, w.state, ",".join(w.gpus) or "-", w.restarts, w.detail or "") for w in workers)
    header, *lines = table(("WORKER", "MODEL", "STATE", "GPUS", "RESTARTS", "DETAIL"), rows).split("\n")
    machines = [worker.machine for worker in workers]
    for name in sorted(set(machines), reverse=True) if len(set(machines)) > 1 else ():
        lines.insert(machines.index(name), "\n" + _machine(name, [w for w in workers if w.machine == name]))
    return "\n".join([header, *lines])


def _machine(name: str, workers: list[WorkerStatus]) -> str:
    gpus = len({gpu for worker in workers for gpu in worker.gpus})
    ready = sum(worker.state == "ready" for worker in workers)
    return f"{name}: {gpus or 'no'} GPU{'s' * (gpus != 1)}, {ready}/{len(workers)} ready"


def _runs(runs: list[RunProgress]) -> str:
    ranked = sorted(runs, key=lambda run: run.state != "running")
    rows = [(r.name, r.model, r.tenant, r.state, r.ok, r.failed, r.cause or "") for r in ranked]
    return _first_rows(("RUN", "MODEL", "TENANT", "STATE", "OK", "FAILED", "CAUSE"), rows)


def _usage(usage: list[TenantUsage]) -> str:
    ranked = sorted(usage, key=lambda used: -used.prompt_tokens - used.completion_tokens)
    rows = [(u.tenant, u.model, u.prompt_tokens, u.completion_tokens) for u in ranked]
    return _first_rows(("TENANT", "MODEL", "PROMPT TOKENS", f"COMPLETION TOKENS ({_USAGE_DAYS} DAYS)"), rows)


def _first_rows(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    rest = len(rows) - _ROWS_SHOWN
    return table(header, rows[:_ROWS_SHOWN]) + (f"\nand {rest} more, which --json lists" if rest > 0 else "")


def _remarks(model: ModelStatus) -> list[str]:
    remarks = [] if model.workers else ["no worker is up"]
    if model.paused:
        remarks.append(f"paused; its jobs wait until `stokehold resume {model.name}`")
    if death := model.last_death:
        event = "failed start" if death.at_start else "death"
        when = f"{_moment(death.time)}, {duration(max(0, time.time() - death.time))} ago"
        remarks.append(f"the last {event}: {death.cause} ({death.worker}, {when})")
    revisions = {worker.engine.revision or "" for worker in model.workers if worker.engine}
    if len(revisions) > 1:
        remarks.append(f"any of these revisions may answer a job: {', '.join(sorted(revisions))}")
    if model.engine and model.engine.backend_reason:
        remarks.append(f"runs on sentence-transformers, as {model.engine.backend_reason}")
    return remarks


def _unowned(queue: UnownedQueue) -> str:
    return (
        f"{queue.model}: no such model is registered, but its queue holds tasks ({queue.waiting}): "
        "add it to the fleet file, or cancel them with `stokehold remove`"
    )


def job_text(job: JobStatus) -> str:
    facts = {
        "state": job.state,
        "why": job.reason,
        "jobs ahead": job.position,
        "estimated wait": None if job.estimated_wait is None else duration(job.estimated_wait),
        "error": job.error and f"{job.error.message} ({job.error.code})",
        "task": f"{job.kind} on {job.model}",
        "tenant": job.tenant,
        "submitted": _moment(job.submitted_at),
        "attempts": job.attempts,
        "worker": job.worker,
        "metadata": job.metadata and json.dumps(job.metadata, ensure_ascii=False),
    }
    return table(("job", job.id), (fact for fact in facts.items() if fact[1] is not None))


def failed_text(jobs: list[FailedJob]) -> str:
    rows = (
        (j.id, j.model, j.tenant, _moment(j.failed_at), "yes" if j.replayable else "no", j.error.message)
        for j in jobs
    )
    return (
        table(("JOB", "MODEL", "TENANT", "FAILED", "REPLAYABLE", "CAUSE"), rows)
        if jobs
        else "No failed jobs."
    )


def _moment(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_seconds))
