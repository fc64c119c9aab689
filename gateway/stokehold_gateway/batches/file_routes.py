"""OpenAI's Files API, for the inputs and outputs of batches."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from stokehold_core.jobs.errors import InvalidRequest, Unavailable
from stokehold_core.jobs.validation import validated
from stokehold_gateway.batches.objects import DeletedFile, FileObject, NewFile, Page
from stokehold_gateway.batches.records import StoredFile, new_id
from stokehold_gateway.batches.service import BatchService
from stokehold_gateway.batches.storage import chunks
from stokehold_gateway.batches.upload import FORM_BYTES, OutOfRoom, Upload, boundary_of
from stokehold_gateway.context import ContextDep
from stokehold_gateway.http.body import body_chunks
from stokehold_gateway.http.errors import HttpError

logger = logging.getLogger(__name__)

router = APIRouter(prefix="/v1/files", tags=["Files and batches"])

_UPLOAD_SECONDS = 3600
_READ_AT_ONCE = 200  # records, between which the event loop serves others
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": ["batch"]},
        "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer", "minimum": 1},
    },
}
_UPLOAD = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}


class Download(StreamingResponse):
    media_type = "application/octet-stream"


@router.post("", openapi_extra=_UPLOAD)
async def create_file(context: ContextDep) -> FileObject:
    """Upload a batch's input: JSON Lines, one request on each."""
    request, service = context.request, context.batches
    await context.spend()
    boundary, largest = boundary_of(request.headers.get("content-type")), service.settings.max_file_bytes
    id, wanted = new_id("file-"), min(largest, int(request.headers.get("content-length", largest)))
    room = await service.records.reserve_upload(id, context.tenant, wanted)
    if isinstance(room, str):
        raise service.refusal(room)
    renewing = asyncio.create_task(_keep_reserved(service, id))
    try:
        file = _stored_file(await _receive(request, boundary, service, id, room), id, context.tenant, service)
        if not await service.records.publish(file):
            raise Unavailable("this upload's record in Redis lapsed or was lost: send it again")
    except Exception:
        with suppress(Unavailable):  # then its reservation lapses
            await service.delete(id)
        raise
    finally:
        renewing.cancel()
    return FileObject.of(file)


async def _keep_reserved(service: BatchService, id: str) -> None:
    """If this gateway is killed, the reservation lapses, and the tenant has its quota back."""
    while True:
        await asyncio.sleep(service.settings.lease_seconds / 5)
        with suppress(Unavailable):
            await service.records.renew_upload(id)


async def _receive(request: Request, boundary: bytes, service: BatchService, id: str, room: int) -> Upload:
    largest = service.settings.max_file_bytes
    with _storage_errors():
        sink = await asyncio.to_thread(service.storage.create, id)
        upload = Upload(sink, room)
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS) as limit:
                await upload.receive(body_chunks(request, largest + FORM_BYTES), boundary)
            await asyncio.to_thread(service.storage.finish, sink)
        except OutOfRoom:
            if room < largest:
                raise service.refusal("quota_bytes") from None
            raise HttpError(413, f"the file is over the limit of {largest} bytes", "body_too_large") from None
        except TimeoutError:
            if not limit.expired():
                raise
            raise InvalidRequest(f"the upload took over {_UPLOAD_SECONDS} seconds") from None
        finally:
            await asyncio.to_thread(sink.close)
    return upload


def _stored_file(upload: Upload, id: str, tenant: str, service: BatchService) -> StoredFile:
    if upload.filename is None:
        raise InvalidRequest("the form has no field named file")
    given: dict[str, Any] = upload.fields | {"filename": upload.filename}
    names = (name for name in ("anchor", "seconds") if f"expires_after[{name}]" in given)
    if expiry := {name: given.pop(f"expires_after[{name}]") for name in names}:
        given["expires_after"] = expiry
    form, now = validated(NewFile, given), int(time.time())
    return StoredFile(
        id=id,
        tenant=tenant,
        filename=form.filename,
        purpose=form.purpose,
        bytes=upload.size,
        created_at=now,
        expires_at=now + service.lifetime(form.expires_after),
    )


@router.get("")
async def list_files(
    context: ContextDep,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str = "",
) -> Page[FileObject]:
    files: list[FileObject] = []
    while len(files) <= limit:
        found = await context.batches.records.page(
            StoredFile, context.tenant, after, _READ_AT_ONCE, desc=order == "desc"
        )
        if not found:
            break
        files += [FileObject.of(file) for file in found if purpose in ("", file.purpose)]
        after = found[-1].id
    return Page[FileObject].of(files, limit)


@router.get("/{file_id}")
async def retrieve_file(file_id: str, context: ContextDep) -> FileObject:
    return FileObject.of(await context.batches.get(StoredFile, context.tenant, file_id))


@router.get("/{file_id}/content", response_class=Download)
async def file_content(file_id: str, context: ContextDep) -> Download:
    file = await context.batches.get(StoredFile, context.tenant, file_id)
    with _storage_errors():
        source = await asyncio.to_thread(context.batches.storage.place(file.id).open)
    headers = {
        "Content-Length": str(file.bytes),
        "Content-Disposition": f'attachment; filename="{file.id}.jsonl"',
        "X-Content-Type-Options": "nosniff",
    }
    return Download(chunks(source), headers=headers)


@router.delete("/{file_id}")
async def delete_file(file_id: str, context: ContextDep) -> DeletedFile:
    """A batch that has started on it goes on."""
    file = await context.batches.get(StoredFile, context.tenant, file_id)
    await context.batches.delete(file.id)
    return DeletedFile(id=file.id)


@contextmanager
def _storage_errors() -> Iterator[None]:
    """The cause names the operator's paths, so only the log gets it."""
    try:
        yield
    except OSError as error:
        logger.error("file storage failed: %s. All gateways must share it: see [files] url", error)
        raise Unavailable("file storage is unavailable or full; the gateway's log has the cause") from None
