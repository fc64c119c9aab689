"""/v1/jobs: work that outlives the connection which submitted it."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import ConfigDict, Field

from stokehold.listener import Mailbox
from stokehold.openai_format.events import event
from stokehold.session import Session
from stokehold.streams import Cursor
from stokehold_core.jobs.errors import JOB_ERRORS, InvalidRequest, ResultDropped, ResultTimeout
from stokehold_core.jobs.listing import DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE, Cancellation, JobFilter, JobPage
from stokehold_core.jobs.requests import Kind, PoolTask, parse_request
from stokehold_core.jobs.results import EmbedResult, GenerateResult, PoolResult, Record, RowsResult
from stokehold_core.jobs.status import FINAL_STATES, JobStatus
from stokehold_core.jobs.validation import validated
from stokehold_gateway.calls import jobs as calls
from stokehold_gateway.context import Context, ContextDep
from stokehold_gateway.http.body import read_json, work_on_body
from stokehold_gateway.http.openapi import EXAMPLE_MODELS, documented
from stokehold_gateway.http.replies import EventStream, JsonResponse, Write, while_connected

MAX_WAIT_SECONDS = 3600

_KEEP_ALIVE_SECONDS = 15  # proxies close a connection that is silent for a minute or so
_KEEP_ALIVE = b":\n\n"
_END = "end"  # the name and the id of a stream's last event
_EXAMPLE: dict[str, Any] = {"model": EXAMPLE_MODELS["generate"], "kind": "generate", "input": "Once upon"}

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])


class JobRequest(calls.NewJob):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    kind: Kind
    input: Any
    params: dict[str, Any] | str | None = Field(None, description="An object, or its JSON as a string.")
    task: PoolTask | None = Field(None, description="For the kind `pool`.")


class PageRequest(JobFilter):
    limit: int = Field(DEFAULT_PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)
    after: calls.PageCursor = None


class CancelRequest(JobFilter):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": "chat", "state": "queued", "dry_run": True}]}
    )

    dry_run: bool = Field(False, description="Only count the jobs.")


class AcceptedJob(Record):
    id: str


class Job(JobStatus):
    result: GenerateResult | EmbedResult | PoolResult | RowsResult | None


@router.post("", status_code=202, openapi_extra=documented(body=JobRequest, reply=AcceptedJob, status=202))
async def submit_job(request: Request, context: ContextDep) -> Response:
    """Answers as soon as the job is stored."""
    await context.spend()
    job = validated(JobRequest, await read_json(request))
    key = request.headers.get("idempotency-key", job.idempotency_key)
    if job.idempotency_key not in (None, key):
        raise InvalidRequest("idempotency_key and the Idempotency-Key header disagree")
    options = context.job_options(**job.options() | {"idempotency_key": key})
    work = await work_on_body(request, lambda: parse_request(job.kind, job.input, job.params, task=job.task))
    id = (await context.session.submit(job.model, work, options)).job_id
    return JsonResponse({"id": id}, 202, {"Location": f"{router.prefix}/{id}"})


@router.get("")
async def list_jobs(query: Annotated[PageRequest, Query()], context: ContextDep) -> JobPage:
    """Queued jobs in their queues' order, then running ones, then those that ended lately."""
    return await calls.jobs(context, _filter_in(query, context), query.limit, query.after)


@router.post("/cancel", openapi_extra=documented(body=CancelRequest))
async def cancel_jobs(context: ContextDep) -> Cancellation:
    """Cancels every queued and running job that meets the filter. It is safe to repeat."""
    body = validated(CancelRequest, await read_json(context.request))
    return await calls.cancel_jobs(context, _filter_in(body, context), body.dry_run)


@router.get("/{id}", openapi_extra=documented(reply=Job))
async def get_job(
    id: str,
    context: ContextDep,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for its end.")] = 0,
) -> Response:
    """Its status, and its result once it has succeeded. Hanging up does not cancel it."""
    session = context.session
    record, mailbox = await context.own_job(id), session.mailbox(id)
    if record["state"] not in FINAL_STATES:
        async with while_connected(context.request.receive):
            with suppress(ResultTimeout, *JOB_ERRORS):
                await session.result(id, wait)
    return JsonResponse(await _status_and_result(session, mailbox))


@router.post("/{id}/cancel", openapi_extra=documented(reply=Job))
async def cancel_job(id: str, context: ContextDep) -> Response:
    """A job that has ended keeps its outcome; `state` says which came first."""
    await context.own_job(id)
    await context.session.cancel(id)
    return JsonResponse(await _status_and_result(context.session, context.session.mailbox(id)))


@router.get(
    "/{id}/stream",
    response_class=Response,
    responses={204: {"description": "The caller has seen the `end` event."}},
    openapi_extra=documented(events=True),
)
async def stream_job(
    id: str,
    context: ContextDep,
    last_event_id: Annotated[str, Header(description="Resume after this event.")] = "",
) -> Response:
    """Events named `delta` and `reset` (drop all that came before), then `end`, which holds the job."""
    session = context.session
    generates = (await context.own_job(id))["task"] == "stokehold.generate"
    if last_event_id == _END:
        return Response(status_code=204)  # the one status at which an EventSource stops reconnecting
    after = last_event_id or None
    Cursor(after)  # refuses a bad id while a status can still say so

    async def follow(write: Write) -> None:
        nonlocal after
        if not generates:
            await session.result(id, _KEEP_ALIVE_SECONDS)
            return
        async for events in session.stream(id, after, _KEEP_ALIVE_SECONDS):
            await write(b"".join([event(item, item["type"], item["id"]) for item in events]))
            after = events[-1]["id"]

    async def produce(write: Write) -> bytes:
        mailbox = session.mailbox(id)
        async with while_connected(context.request.receive):
            while True:
                await write(_KEEP_ALIVE)
                with suppress(ResultTimeout):
                    with suppress(*JOB_ERRORS):
                        await follow(write)
                    return event(await _status_and_result(session, mailbox), _END, _END)

    return EventStream(produce, lambda _, error: event(error, "error"))


def _filter_in(request: JobFilter, context: Context) -> JobFilter:
    """With no keys all callers are operators, so a site that may submit would get at every job."""
    if not context.request.app.state.keys:
        context.refuse_other_sites()
    return JobFilter(**request.model_dump(include=set(JobFilter.model_fields)))


async def _status_and_result(session: Session, mailbox: Mailbox) -> dict[str, Any]:
    """A result that this request has waited for is in its mailbox, even if Redis has dropped it since."""
    status = await session.status(mailbox.job_id)
    if status.state == "succeeded":
        with suppress(ResultDropped):
            return status.model_dump() | {"error": None, "result": await session.result(status.id, 0)}
    return status.model_dump() | {"result": None}
