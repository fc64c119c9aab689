"""The calls that make jobs. Each job is checked and counted as one sent to /v1/jobs is."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from stokehold.coalescer import MAX_ITEMS
from stokehold_core.celery.messages import JobOptions, job_id_of
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError, Unavailable
from stokehold_core.jobs.limits import MAX_INPUTS
from stokehold_core.jobs.requests import Kind, Request, RowsRequest, parse_task
from stokehold_core.jobs.status import Priority
from stokehold_core.jobs.validation import Strict, describe, unknown, validated
from stokehold_gateway.client_routes.call import Call, Name
from stokehold_gateway.http.body import work_on_body
from stokehold_gateway.http.errors import HttpError, status_and_body
from stokehold_gateway.routes.calls import job_options

_ROWS = TypeAdapter(RowsRequest)


class _Job(Strict):
    nonce: Annotated[Name, Field(min_length=1)]
    model: Name
    kind: Kind | Literal["rows"]
    arguments: dict[str, Any]
    priority: Priority = "normal"
    deadline: float | None = None
    idempotency_key: str | None = None
    retry_failed: bool = False
    webhook: str | None = None
    metadata: dict[str, Any] | None = None
    result_seconds: PositiveInt | None = None
    run: Name | None = None
    trace: dict[str, str] = Field(default_factory=dict)


async def submit(
    call: Call, /, jobs: Annotated[list[Any], Field(max_length=MAX_ITEMS)], watcher: Name
) -> list[dict[str, Any]]:
    """For each job, its id or its own error."""
    own_watcher = call.own_name(watcher)
    replies = await asyncio.gather(*(_submit(call, job, own_watcher) for job in jobs), return_exceptions=True)
    return [_refusal(reply) if isinstance(reply, BaseException) else {"id": reply} for reply in replies]


async def replay(call: Call, /, id: Name) -> str:
    await call.check_may_see(id)
    await call.gateway.spend(call.caller)
    return await call.session.replay(id)


async def _submit(call: Call, given: Any, watcher: str) -> str:
    job = validated(_Job, given)
    try:
        await call.gateway.spend(call.caller)
    except HttpError:
        if await call.store.record(id := job_id_of(call.caller.tenant, job.nonce)):
            return id  # it was accepted before, and that reply was lost
        raise
    request = await work_on_body(call.request, _parse, job)
    options = await _options(call, job, watcher)
    return (await call.session.submit(job.model, request, options)).job_id


async def _options(call: Call, job: _Job, watcher: str) -> JobOptions:
    own = {name: getattr(job, name) for name in _Job.model_fields.keys() - {"model", "kind", "arguments"}}
    own["run"] = job.run and call.own_name(job.run)
    options = job_options(call.request, call.caller, **own, watcher=watcher)
    if job.result_seconds and job.result_seconds > (await call.session.model(job.model)).result_seconds:
        return replace(options, result_seconds=None)  # the operator's setting is the most
    return options


def _parse(job: _Job) -> Request:
    if job.kind != "rows":
        return parse_task(job.kind, [], job.arguments)
    if job.priority != "bulk":
        raise InvalidRequest("a task of rows must have the priority bulk")
    for name in job.arguments.keys() - RowsRequest.__slots__:
        raise InvalidRequest(unknown("argument", name, RowsRequest.__slots__))
    try:
        _ROWS.validate_python(job.arguments)
    except ValidationError as error:
        raise InvalidRequest(describe(error)) from None
    rows = RowsRequest(**job.arguments)  # the worker checks each row, so that a bad one fails alone
    if not 0 < len(rows.input) <= MAX_INPUTS:
        raise InvalidRequest(f"a task must have 1 to {MAX_INPUTS} rows, not {len(rows.input)}")
    if rows.row_params and len(rows.row_params) != len(rows.input):
        raise InvalidRequest("row_params must have one item for each row")
    return rows


def _refusal(error: BaseException) -> dict[str, Any]:
    if isinstance(error, Unavailable) or not isinstance(error, StokeholdError | HttpError):
        raise error  # the client sends them all again
    body = status_and_body(error)[1]
    if isinstance(error, HttpError) and error.headers:
        body["error"]["retry_after"] = int(error.headers["Retry-After"])
    return body
