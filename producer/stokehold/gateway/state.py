"""What one gateway process holds. `GatewayDep` hands it to a route."""

import math
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from stokehold.coalescer import Coalescer
from stokehold.gateway.access import Caller
from stokehold.gateway.errors import HttpError
from stokehold.session import Session
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store.rates import Rates, Spending


class Gateway:
    def __init__(self, fleet: Fleet, redis_url: str, data_dir: Path) -> None:
        self.fleet, self.redis_url, self.data_dir = fleet, redis_url, data_dir
        self.session = Session(redis_url)
        self.store = self.session.store
        self._spend: Coalescer[Spending, float] = Coalescer(Rates(self.store).spend)

    async def spend(self, caller: Caller, requests: int = 1) -> None:
        """Count a request that submits work against its tenant's rate, or refuse it."""
        limit = caller.limits.requests_per_minute
        if limit and (wait := await self._spend(Spending(caller.tenant, limit, requests))):
            message = f"this tenant has reached its limit of {limit} requests a minute"
            raise HttpError(429, message, "rate_limit_exceeded", {"Retry-After": str(math.ceil(wait))})


async def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


GatewayDep = Annotated[Gateway, Depends(gateway_of)]
