"""Probes."""

from fastapi import APIRouter

from stokehold.gateway.state import GatewayDep

router = APIRouter(tags=["Operations"])


@router.get("/health")
async def health(gateway: GatewayDep) -> dict[str, str]:
    """200 while jobs can be accepted, which needs Redis but no worker."""
    await gateway.store.models()
    return {"status": "ok"}
