"""What the fleet page's buttons do. They need an operator's key, and a request from the page itself."""

from fastapi import APIRouter, Depends, Request

from stokehold.waiting import why_held
from stokehold_core.jobs.listing import Cancellation
from stokehold_core.jobs.validation import Strict, validated
from stokehold_gateway.auth import page_operator_of
from stokehold_gateway.batches.service import service_of
from stokehold_gateway.http.body import read_json
from stokehold_gateway.http.sites import refuse_other_sites
from stokehold_gateway.routes.listing import CancelRequest, filter_of
from stokehold_gateway.state import GatewayDep

router = APIRouter(dependencies=[Depends(refuse_other_sites), Depends(page_operator_of)])


class _Named(Strict):
    id: str


class _Pause(Strict):
    name: str  # of a model or a worker
    paused: bool


@router.post("/pause")
async def pause(request: Request, gateway: GatewayDep) -> dict[str, bool | str | None]:
    body = validated(_Pause, await read_json(request))
    changed = await gateway.session.set_paused(body.name, body.paused)
    return {"changed": changed, "held": await why_held(gateway.store, body.name)}


@router.post("/replay")
async def replay(request: Request, gateway: GatewayDep) -> dict[str, str]:
    return {"id": await gateway.session.replay(validated(_Named, await read_json(request)).id)}


@router.post("/cancel")
async def cancel(request: Request, gateway: GatewayDep) -> Cancellation:
    body = validated(CancelRequest, await read_json(request))
    return await gateway.session.cancel_jobs(filter_of(body), body.dry_run)


@router.post("/cancel-batch")
async def cancel_batch(request: Request, gateway: GatewayDep) -> dict[str, str]:
    """Any tenant's, which /v1/batches does not allow."""
    batch = await service_of(gateway).cancel(validated(_Named, await read_json(request)).id)
    return {"status": batch.status}
