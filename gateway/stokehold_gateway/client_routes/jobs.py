"""The calls about jobs that exist. Another tenant's job looks like no job."""

from typing import Annotated

from fastapi import Response
from pydantic import Field

from stokehold.coalescer import MAX_ITEMS
from stokehold.remote.connection import KEEP_ALIVE_SECONDS, MAX_IDS
from stokehold_core.jobs.listing import Cancellation, JobFilter, JobPage
from stokehold_core.jobs.status import FailedJob, JobStatus
from stokehold_core.jobs.validation import validated
from stokehold_core.store.records import StoredJob
from stokehold_core.store.selection import check_not_empty
from stokehold_gateway.client_routes.call import Call, Name
from stokehold_gateway.http.replies import EventStream, Write, while_connected
from stokehold_gateway.routes.listing import PageRequest, within

_REPLY_BYTES = 2**24  # of outcomes in one reply, past its first
_ALL_FAILED = 10_000  # as many as the store lists


async def read(
    call: Call, /, jobs: Annotated[list[tuple[Name, bool]], Field(max_length=MAX_ITEMS)], watcher: Name
) -> Response:
    """As Store.read, for as many of the jobs as fit in one reply. Outcomes pass through unparsed."""
    visible: list[bool] = []
    size = 0
    for found in await call.store.tenants_and_sizes([id for id, _ in jobs]):
        visible.append(found is not None and call.caller.may_see(found[0]))
        size += found[1] if found and visible[-1] else 0
        if size > _REPLY_BYTES:
            break
    wanted = [job for job, is_visible in zip(jobs, visible, strict=False) if is_visible]
    stored = iter(await call.store.read_stored(wanted, call.own_name(watcher)))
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


async def listen(call: Call, /, watcher: Name) -> Response:
    """The watcher's notifications, as events. If they end, the client returns and reads what it missed."""

    state = call.request.app.state
    keys = state.keys

    async def produce(write: Write) -> bytes:
        async with while_connected(call.request.receive):
            with call.gateway.relay.inbox(call.own_name(watcher)) as inbox:
                while inbox.is_open:
                    messages = await inbox.take(KEEP_ALIVE_SECONDS)
                    if state.keys is not keys:  # the caller's key may have been revoked
                        break
                    await write(b"".join([b"data: %b\n\n" % message for message in messages]) or b":\n\n")
        return b""

    return EventStream(produce, lambda _: b"")


async def status(call: Call, /, id: Name) -> JobStatus:
    await call.check_may_see(id)
    return await call.session.status(id)


async def cancel(call: Call, /, id: Name, call_name: Name) -> bool:
    await call.check_may_see(id)
    return await call.store.cancel(id, call_name)


async def forget(
    call: Call, /, ids: Annotated[list[Name], Field(max_length=MAX_IDS)], keep_failed: bool = False
) -> None:
    owners = zip(ids, await call.store.tenants_and_sizes(ids), strict=True)
    own = [id for id, found in owners if found and found[0] == call.caller.tenant]
    await call.store.forget(own, keep_failed=keep_failed)


async def jobs(call: Call, /, filter: JobFilter, limit: int, after: str | None) -> JobPage:
    page = validated(PageRequest, {"limit": limit, "after": after})
    await call.gateway.spend(call.caller)
    return await call.session.jobs(within(call.caller, filter), page.limit, page.after)


async def cancel_jobs(call: Call, /, filter: JobFilter, dry_run: bool) -> Cancellation:
    await call.gateway.spend(call.caller)
    check_not_empty(filter)  # before the caller's tenant fills it
    return await call.session.cancel_jobs(within(call.caller, filter), dry_run)


async def failed(call: Call, /, limit: Annotated[int, Field(ge=1, le=_ALL_FAILED)]) -> list[FailedJob]:
    return [job for job in await call.store.failed(_ALL_FAILED) if call.caller.may_see(job.tenant)][:limit]
