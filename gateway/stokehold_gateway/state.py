"""What one gateway process holds. `GatewayDep` hands it to a route."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request

from stokehold.coalescer import Coalescer
from stokehold.direct import RedisSession
from stokehold_core.celery.messages import JobOptions
from stokehold_core.connection import translating
from stokehold_core.jobs.status import PRIORITY_STEPS, Priority
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store.scripts import Scripts
from stokehold_gateway.relay import Relay
from stokehold_gateway.sweeper import Sweeper


class Gateway:
    def __init__(self, fleet: Fleet, redis_url: str, data_dir: Path) -> None:
        self.data_dir = data_dir
        self.session = RedisSession(redis_url, self.job_options)
        self.store = self.session.store
        self.sweeper = Sweeper(self.store)
        self.relay = Relay(redis_url)
        self.started_at = int(time.time())
        self._scripts = Scripts(self.store.redis, "stokehold_gateway")
        self.spend = Coalescer(self._spend)
        self.use(fleet)

    def use(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.only_model = next(iter(fleet.models)) if len(fleet.models) == 1 else None
        self.adapters = _adapters(fleet)

    def job_options(self, tenant: str, priority: Priority = "normal", **given: Any) -> JobOptions:
        """The options of every job that a caller submits or replays, within its tenant's limits."""
        if limits := self.fleet.gateway.tenants.get(tenant):
            priority = max(priority, limits.max_priority, key=PRIORITY_STEPS.__getitem__)
            given["max_tenant_backlog"] = limits.max_backlog
        return JobOptions(tenant=tenant, priority=priority, **given)

    @translating
    async def _spend(self, requests: Sequence[tuple[str, int]]) -> list[float]:
        """For each (tenant, its limit a minute): 0 if it may pass, or the seconds until it could."""
        waits = await self._scripts("rate", *chain.from_iterable(requests))
        return [milliseconds / 1000 for milliseconds in waits]

    async def close(self) -> None:
        await self.relay.close()
        await self.sweeper.close()
        await self.session.close()


def _adapters(fleet: Fleet) -> dict[str, str]:
    """Each LoRA adapter's model. vLLM's clients name an adapter as if it were a model."""
    models = fleet.models.values()
    uses = Counter(name for model in models for name in (model.name, *model.aliases, *model.loras))
    return {adapter: model.name for model in models for adapter in model.loras if uses[adapter] == 1}


async def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


GatewayDep = Annotated[Gateway, Depends(gateway_of)]
