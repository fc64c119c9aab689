"""How far each bulk run has come, for the fleet page, `status` and metrics. No run resumes from this.

Any tenant can report a run. So every value is bounded, and one tenant's runs never displace another's.
"""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stokehold_core.connection import text, translating
from stokehold_core.jobs.results import Record
from stokehold_core.store.keys import key
from stokehold_core.store.store import Store

SILENCE_SECONDS = 20  # a runner reports every second, and is taken for lost after this long
MAX_RUNS_PER_TENANT = 100
_KEPT_SECONDS = 3600
_CREDITED_MINUTES = 60  # more than an autoscaler should give a run to finish in
_LOST = "its runner stopped reporting: it was killed, or its machine or network is down"

# A runner reports one of the first three.
RunState = Literal["running", "finished", "stopped", "failed", "lost"]


def _shortened(length: int, value: object) -> object:
    return value[:length].encode(errors="replace").decode() if isinstance(value, str) else value


_Name = Annotated[str, BeforeValidator(partial(_shortened, 200))]
_Cause = Annotated[str, BeforeValidator(partial(_shortened, 500))]
RowCount = Annotated[int, Field(ge=0, le=10**12)]


class RunProgress(Record):
    id: _Name  # the same when the run resumes
    name: _Name  # the output's last path part: a whole path or URL may hold a secret
    model: _Name
    tenant: str
    state: RunState = "running"
    started_at: float = Field(ge=0, le=10**10)
    total: RowCount | None = None  # where the rows can be counted ahead
    ok: RowCount = 0
    failed: RowCount = 0
    cause: _Cause | None = None  # of its first failed row, or of its loss
    rows_left: dict[str, int] = Field(default_factory=dict)  # by model; only a window of them is queued
    is_batch: bool = False  # of the Batch API, whose own record is the one to show


@translating
async def report_run(store: Store, run: RunProgress) -> bool:
    """A runner calls this every second, and once at its end. Returns whether it is asked to stop."""
    limits = (_KEPT_SECONDS, MAX_RUNS_PER_TENANT)
    arguments = (run.id, run.tenant, run.model_dump_json(), _stop_key(run), *limits)
    return bool(await store.run("report_run", *arguments))


@translating
async def ask_run_to_stop(store: Store, run: RunProgress) -> None:
    await store.redis.set(_stop_key(run), "", ex=_KEPT_SECONDS)


def _stop_key(run: RunProgress) -> str:
    return key("stop-run", run.id, run.started_at)  # so that the run can be resumed at once


@translating
async def recent_runs(store: Store, *, with_batches: bool = False) -> list[RunProgress]:
    """Those heard of in the last hour, each in its true state. Newest first."""
    async with store.redis.pipeline(transaction=False) as reads:
        reads.time()
        tenants: Any = await store.redis.zrange(key("run-tenants"), 0, -1)
        for tenant in tenants:
            reads.zrange(key("runs", text(tenant)), 0, -1, withscores=True)
        (now, _), *by_tenant = await reads.execute()
    # A run that another tenant has resumed is in both lists, and its later report counts.
    heard = dict(sorted((entry for entries in by_tenant for entry in entries), key=lambda entry: entry[1]))
    stored = await store.redis.mget([key("run", text(id)) for id in heard]) if heard else []
    runs = (
        _as_it_stands(RunProgress.model_validate_json(run), silence=now - heard_at)
        for run, heard_at in zip(stored, heard.values(), strict=True)
        if run
    )
    return sorted((run for run in runs if with_batches or not run.is_batch), key=lambda run: -run.started_at)


def _as_it_stands(run: RunProgress, silence: float) -> RunProgress:
    if run.state == "running" and silence > SILENCE_SECONDS:
        return run.model_copy(update={"state": "lost", "cause": _LOST})
    if run.state != "running" and run.failed and not run.ok:
        return run.model_copy(update={"state": "failed"})
    return run


def rows_left(runs: Iterable[RunProgress]) -> Counter[str]:
    """By model, over those whose runners are alive."""
    return sum((Counter(run.rows_left) for run in runs if run.state == "running"), Counter())


@translating
async def credible_rows_left(store: Store, run_id: str, claimed: dict[str, int]) -> dict[str, int]:
    """A claim starts GPUs, so it counts for no more than an hour's work at the pace that workers measured."""
    if not claimed:
        return {}
    minute = (await store.redis.time())[0] // 60
    fields = [f"{run_id}:{model}" for model in claimed]
    last, current = [await store.redis.hmget(key("answered", one), fields) for one in (minute - 1, minute)]
    return {
        model: min(rows, _CREDITED_MINUTES * max(int(answered or 0) for answered in minutes))
        for (model, rows), *minutes in zip(claimed.items(), last, current, strict=True)
    }
