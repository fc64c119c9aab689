"""OpenAI's Batch API. A route only changes the record; some gateway's runner does the work."""

import time
from typing import Annotated

from fastapi import APIRouter, Query

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import validated
from stokehold_gateway.batches.objects import BatchObject, NewBatch, Page, seconds_in
from stokehold_gateway.batches.records import StoredBatch, StoredFile, new_id
from stokehold_gateway.batches.service import not_found
from stokehold_gateway.context import ContextDep
from stokehold_gateway.http.body import read_json
from stokehold_gateway.http.openapi import documented

router = APIRouter(prefix="/v1/batches", tags=["Files and batches"])


@router.post("", openapi_extra=documented(body=NewBatch))
async def create_batch(context: ContextDep) -> BatchObject:
    """Run every line of an uploaded file, at the lowest priority."""
    request, service = context.request, context.batches
    await context.spend()
    asked = validated(NewBatch, await read_json(request))
    file = await service.get(StoredFile, context.tenant, asked.input_file_id)
    if file.purpose != "batch":
        raise InvalidRequest(f"input_file_id: {file.id} is a batch's output, not an input")
    now = int(time.time())
    batch = StoredBatch(
        id=new_id("batch_"),
        tenant=context.tenant,
        endpoint=asked.endpoint,
        input_file_id=file.id,
        completion_window=asked.completion_window,
        metadata=asked.metadata,
        output_seconds=service.lifetime(asked.output_expires_after),
        created_at=now,
        expires_at=now + seconds_in(asked.completion_window),
    )
    if refusal := await service.records.open(batch):
        raise not_found(StoredFile, file.id) if refusal == "file" else service.refusal(refusal)
    service.wake_runner.set()
    return BatchObject.of(batch)


@router.get("")
async def list_batches(
    context: ContextDep, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Page[BatchObject]:
    """Newest first."""
    batches = await context.batches.records.page(StoredBatch, context.tenant, after, limit + 1, desc=True)
    return Page[BatchObject].of([BatchObject.of(batch) for batch in batches], limit)


@router.get("/{batch_id}")
async def retrieve_batch(batch_id: str, context: ContextDep) -> BatchObject:
    return BatchObject.of(await context.batches.get(StoredBatch, context.tenant, batch_id))


@router.post("/{batch_id}/cancel")
async def cancel_batch(batch_id: str, context: ContextDep) -> BatchObject:
    """Finished requests are kept. It is safe to repeat."""
    await context.batches.get(StoredBatch, context.tenant, batch_id)
    return BatchObject.of(await context.batches.cancel(batch_id))
