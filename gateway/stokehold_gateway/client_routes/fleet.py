"""The calls about the fleet. A tenant learns what its jobs and runs need, and an operator everything."""

from typing import Annotated, Any

from pydantic import Field

from stokehold_core.jobs.status import Histogram, ModelStatus, TenantUsage, UnownedQueue
from stokehold_core.store.runs import RowCount, RunProgress, credible_rows_left
from stokehold_gateway.client_routes.call import Call, Name

_MAX_MODELS = 1000  # named in one call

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


async def models(call: Call, /) -> dict[str, Any]:
    """The webhooks that are allowed name other tenants' servers, so they are left out."""
    registered = [model.model_copy(update={"allow_webhooks": []}) for model in await call.store.models()]
    return {"tenant": call.caller.tenant, "models": registered}


async def survey(call: Call, /, names: Annotated[list[Name], Field(max_length=_MAX_MODELS)]) -> list[Any]:
    found: list[ModelStatus] = await call.store.survey(*names)
    if call.caller.operator:
        return found
    return [model.model_dump(include=_FOR_TENANTS) | _BLANKS for model in found]  # type: ignore[arg-type]


async def report_run(
    call: Call, /, run: RunProgress, rows_left: Annotated[dict[Name, RowCount], Field(max_length=_MAX_MODELS)]
) -> bool:
    known = {model.name for model in await call.store.models()}
    id, rows_left = call.own_name(run.id), {model: rows_left[model] for model in known & rows_left.keys()}
    if not call.caller.operator:
        rows_left = await credible_rows_left(call.store, id, rows_left)
    own = {"id": id, "tenant": call.caller.tenant, "rows_left": rows_left, "is_batch": False}
    return await call.session.report_run(run.model_copy(update=own))


async def runs(call: Call, /) -> list[RunProgress]:
    return await call.session.runs()


async def usage(call: Call, /, days: Annotated[int, Field(ge=1, le=366)]) -> list[TenantUsage]:
    return await call.store.usage(days)


async def unowned_queues(call: Call, /) -> list[UnownedQueue]:
    return await call.store.unowned_queues()


async def risks(call: Call, /) -> list[str]:
    return await call.session.warnings()


async def set_paused(call: Call, /, name: Name, paused: bool) -> bool:
    return await call.session.set_paused(name, paused)


async def remove(call: Call, /, model: Name) -> int:
    return await call.session.remove(model)
