"""The calls about the fleet. A tenant learns what its jobs and runs need, and an operator everything."""

from typing import Annotated, Any

from pydantic import Field

from stokehold.waiting import why_held
from stokehold_core.jobs.listing import Name
from stokehold_core.jobs.status import Histogram, ModelStatus, TenantUsage, UnownedQueue
from stokehold_core.store.runs import RowCount, RunProgress, credible_rows_left
from stokehold_gateway.context import Context

_FEW = Field(max_length=1000)  # models named in one call

# A field that is added to ModelStatus stays hidden from tenants until it is listed here.
_FOR_TENANTS = {
    **dict.fromkeys(
        ("name", "source", "aliases", "waiting", "running", "oldest_seconds", "paused", "engine"), True
    ),
    "workers": {"__all__": {"name", "model", "state", "engine"}},
}
_NO_HISTOGRAM = Histogram(buckets={}, count=0, sum=0)
_BLANKS = {
    "backlog": [],
    "tasks_per_second": 0,
    "tokens_per_second": 0,
    "last_start_failure": None,
    "totals": {},
    "queue_seconds": _NO_HISTOGRAM,
    "engine_seconds": _NO_HISTOGRAM,
}


async def models(context: Context, /) -> dict[str, Any]:
    """The webhooks that are allowed name other tenants' servers, so they are left out."""
    registered = [model.model_copy(update={"allow_webhooks": []}) for model in await context.store.models()]
    return {"tenant": context.tenant, "models": registered}


async def survey(context: Context, /, names: Annotated[list[Name], _FEW]) -> list[Any]:
    found: list[ModelStatus] = await context.store.survey(*names)
    if context.caller.operator:
        return found
    return [model.model_dump(include=_FOR_TENANTS) | _BLANKS for model in found]  # type: ignore[arg-type]


async def report_run(
    context: Context, /, run: RunProgress, rows_left: Annotated[dict[Name, RowCount], _FEW]
) -> bool:
    known = {model.name for model in await context.store.models()}
    id, rows_left = context.own_name(run.id), {model: rows_left[model] for model in known & rows_left.keys()}
    if not context.caller.operator:
        rows_left = await credible_rows_left(context.store, id, rows_left)
    own = {"id": id, "tenant": context.tenant, "rows_left": rows_left, "is_batch": False}
    return await context.session.report_run(run.model_copy(update=own))


async def runs(context: Context, /) -> list[RunProgress]:
    return await context.session.runs()


async def usage(context: Context, /, days: Annotated[int, Field(ge=1, le=366)]) -> list[TenantUsage]:
    return await context.store.usage(days)


async def unowned_queues(context: Context, /) -> list[UnownedQueue]:
    return await context.store.unowned_queues()


async def risks(context: Context, /) -> list[str]:
    return await context.session.warnings()


async def set_paused(context: Context, /, name: Name, paused: bool) -> bool:
    return await context.session.set_paused(name, paused)


async def remove(context: Context, /, model: Name) -> int:
    return await context.session.remove(model)


async def obstacle(context: Context, /, name: Name) -> str | None:
    return await why_held(context.store, name)


async def cancel_batch(context: Context, /, id: Name) -> str:
    """Any tenant's, which /v1/batches does not allow."""
    return (await context.batches.cancel(id)).status
