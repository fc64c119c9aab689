"""What the fleet serves, and how it is doing."""

from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response

from stokehold_core.jobs.errors import UnknownModel
from stokehold_core.jobs.results import Record
from stokehold_core.jobs.status import TenantUsage
from stokehold_core.jobs.validation import unknown
from stokehold_core.services.metrics import CONTENT_TYPE, fleet_metrics
from stokehold_core.store.reports import USAGE_DAYS, last_days
from stokehold_gateway.auth import operator_of
from stokehold_gateway.context import ContextDep
from stokehold_gateway.state import GatewayDep

router = APIRouter(tags=["Fleet"])


class Health(Record):
    status: Literal["ok"] = "ok"


class ModelCard(Record):
    """A model, an alias or a LoRA adapter. `root` is the model that serves it."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "stokehold"
    root: str
    max_model_len: int | None


class ModelList(Record):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class DailyUsage(TenantUsage):
    day: date


class UsageList(Record):
    object: Literal["list"] = "list"
    data: list[DailyUsage]


@router.get("/health")
async def health(gateway: GatewayDep) -> Health:
    """200 while jobs can be accepted, which needs a Redis with room for them, but no worker."""
    await gateway.store.check_ready()
    return Health()


@router.get("/v1/models")
async def list_models(context: ContextDep) -> ModelList:
    gateway = context.gateway
    models = {model.name: model for model in await gateway.store.survey()}
    names = {name: name for name in models}
    names |= {alias: model.name for model in models.values() for alias in model.aliases}
    names |= {adapter: root for adapter, root in gateway.adapters.items() if root in models}
    limits = {name: model.engine.max_model_len for name, model in models.items() if model.engine}
    cards = [
        ModelCard(id=name, created=gateway.started_at, root=root, max_model_len=limits.get(root))
        for name, root in names.items()
    ]
    return ModelList(data=cards)


@router.get("/v1/models/{model:path}")
async def get_model(model: str, context: ContextDep) -> ModelCard:
    cards = {card.id: card for card in (await list_models(context)).data}
    if model not in cards:
        raise UnknownModel(unknown("model", model, cards))
    return cards[model]


@router.get("/v1/usage")
async def usage(context: ContextDep, days: Annotated[int, Query(ge=1, le=USAGE_DAYS)] = 30) -> UsageList:
    """The tokens of the key's own tenant, by day (UTC) and model, oldest first."""
    await context.spend()
    rows = [
        DailyUsage(day=day, **used.model_dump())
        for day in last_days(days)
        for used in await context.store.usage_on(day, tenant=context.tenant)
    ]
    return UsageList(data=rows)


@router.get(
    "/metrics",
    dependencies=[Depends(operator_of)],
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def metrics(gateway: GatewayDep) -> Response:
    """The fleet's metrics, for Prometheus. It needs an operator's key."""
    return Response(await fleet_metrics(gateway.store), media_type=CONTENT_TYPE)
