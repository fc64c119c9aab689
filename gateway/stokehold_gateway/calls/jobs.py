"""The calls about jobs."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from stokehold.coalescer import MAX_ITEMS
from stokehold.receipts import MAX_IDS
from stokehold.remote.connection import KEEP_ALIVE_SECONDS
from stokehold_core.celery.messages import JobOptions, job_id_of
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError, Unavailable
from stokehold_core.jobs.limits import MAX_INPUTS
from stokehold_core.jobs.listing import MAX_ENDED_LISTED, Cancellation, JobFilter, JobPage, Name
from stokehold_core.jobs.requests import Kind, Request, RowsRequest, parse_task
from stokehold_core.jobs.status import FailedJob, JobStatus, Priority
from stokehold_core.jobs.validation import Strict, describe, unknown, validated
from stokehold_core.store.records import StoredJob
from stokehold_core.store.selection import check_not_empty
from stokehold_gateway.context import Context
from stokehold_gateway.http.body import work_on_body
from stokehold_gateway.http.errors import HttpError, status_and_body
from stokehold_gateway.http.replies import EventStream, Write, while_connected

PageCursor = Annotated[str | None, Field(max_length=4096, description="The `next` of the page before.")]
_Ids = Annotated[list[Name], Field(max_length=MAX_IDS)]

_REPLY_BYTES = 2**24  # of outcomes in one reply, past its first
_ROWS = TypeAdapter(RowsRequest)


class NewJob(Strict):
    model: str
    priority: Priority = "normal"
    deadline: float | None = Field(None, gt=0, description="Seconds from now to finish by.")
    idempotency_key: str | None = Field(None, description="Or the `Idempotency-Key` header.")
    retry_failed: bool = Field(False, description="Start a new job if the key's job did not succeed.")
    webhook: str | None = None
    metadata: dict[str, Any] | None = Field(None, description="Comes back in the status and the webhook.")

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in JobOptions.__slots__}


class _ClientJob(NewJob):
    nonce: Name
    kind: Kind | Literal["rows"]
    arguments: dict[str, Any]
    result_seconds: PositiveInt | None = None
    run: Name | None = None
    trace: dict[str, str] = Field(default_factory=dict)


async def submit(
    context: Context, /, jobs: Annotated[list[Any], Field(max_length=MAX_ITEMS)], watcher: Name
) -> list[dict[str, Any]]:
    """For each job, its id or its own error."""
    watcher = context.own_name(watcher)
    replies = await asyncio.gather(*(_submit(context, job, watcher) for job in jobs), return_exceptions=True)
    return [_refusal(reply) if isinstance(reply, BaseException) else {"id": reply} for reply in replies]


async def replay(context: Context, /, id: Name) -> str:
    await context.own_job(id)
    await context.spend()
    return await context.session.replay(id)


async def _submit(context: Context, given: Any, watcher: str) -> str:
    job = validated(_ClientJob, given)
    try:
        await context.spend()
    except HttpError:
        if await context.store.record(id := job_id_of(context.tenant, job.nonce)):
            return id  # it was accepted before, and that reply was lost
        raise
    request = await work_on_body(context.request, _parse, job)
    own = job.options() | {"run": job.run and context.own_name(job.run), "watcher": watcher}
    if job.result_seconds:
        longest = (await context.session.model(job.model)).result_seconds  # as the operator set it
        own["result_seconds"] = min(job.result_seconds, longest)
    return (await context.session.submit(job.model, request, context.job_options(**own))).job_id


def _parse(job: _ClientJob) -> Request:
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


async def read(
    context: Context, /, jobs: Annotated[list[tuple[Name, bool]], Field(max_length=MAX_ITEMS)], watcher: Name
) -> Response:
    """As Store.read, for as many of the jobs as fit in one reply. Outcomes pass through unparsed."""
    visible: list[bool] = []
    size = 0
    for found in await context.store.tenants_and_sizes([id for id, _ in jobs]):
        visible.append(found is not None and context.caller.may_see(found[0]))
        size += found[1] if found and visible[-1] else 0
        if size > _REPLY_BYTES:
            break
    wanted = [job for job, is_visible in zip(jobs, visible, strict=False) if is_visible]
    stored = iter(await context.store.read_stored(wanted, context.own_name(watcher)))
    replies = [_snapshot_json(next(stored) if is_visible else None) for is_visible in visible]
    return Response(b"[%b]" % b",".join(replies), media_type="application/json")


def _snapshot_json(job: StoredJob | None) -> bytes:
    if job is None:
        return b"null"
    attempt = job.record.get("attempt", "").encode()  # all that a waiting client needs of the record
    return b'{"record":{"attempt":"%b"},"outcome":%b,"deltas":%b}' % (
        attempt,
        job.outcome or b"null",
        job.deltas,
    )


async def listen(context: Context, /, watcher: Name) -> Response:
    """The watcher's notifications, as events. If they end, the client returns and reads what it missed."""
    state = context.request.app.state
    keys = state.keys

    async def produce(write: Write) -> bytes:
        async with while_connected(context.request.receive):
            with context.gateway.relay.inbox(context.own_name(watcher)) as inbox:
                while inbox.is_open:
                    messages = await inbox.take(KEEP_ALIVE_SECONDS)
                    if state.keys is not keys:  # the caller's key may have been revoked
                        break
                    await write(b"".join([b"data: %b\n\n" % message for message in messages]) or b":\n\n")
        return b""

    return EventStream(produce, lambda *_: b"")


async def acknowledge(context: Context, /, read: _Ids, awaited: _Ids) -> bool:
    return await context.store.acknowledge(read, awaited, context.tenant)


async def status(context: Context, /, id: Name) -> JobStatus:
    await context.own_job(id)
    return await context.session.status(id)


async def cancel(context: Context, /, id: Name, call_name: Name) -> bool:
    await context.own_job(id)
    return await context.store.cancel(id, call_name)


async def forget(context: Context, /, ids: _Ids) -> None:
    owners = zip(ids, await context.store.tenants_and_sizes(ids), strict=True)
    own = [id for id, found in owners if found and found[0] == context.tenant]
    await context.store.forget(own)


async def jobs(context: Context, /, filter: JobFilter, limit: int, after: PageCursor) -> JobPage:
    await context.spend()
    return await context.session.jobs(context.own_jobs(filter), limit, after)


async def cancel_jobs(context: Context, /, filter: JobFilter, dry_run: bool) -> Cancellation:
    await context.spend()
    check_not_empty(filter)  # before the caller's tenant fills it
    return await context.session.cancel_jobs(context.own_jobs(filter), dry_run)


async def failed(context: Context, /, limit: PositiveInt) -> list[FailedJob]:
    everyones = await context.store.failed(MAX_ENDED_LISTED)
    return [job for job in everyones if context.caller.may_see(job.tenant)][:limit]
