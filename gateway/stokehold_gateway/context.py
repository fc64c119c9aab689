"""One HTTP call, with whose it is and what that key may reach."""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import orjson
from fastapi import Depends, Request

from stokehold.direct import RedisSession
from stokehold_core.celery.messages import JobOptions
from stokehold_core.jobs.listing import JobFilter
from stokehold_core.store.records import JobRecord
from stokehold_core.store.store import Store, unknown_job
from stokehold_gateway.auth import Caller
from stokehold_gateway.batches.service import BatchService
from stokehold_gateway.http.errors import HttpError
from stokehold_gateway.state import Gateway

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_TRACESTATE = 512


class Context:
    def __init__(self, request: Request) -> None:
        self.request, state = request, request.app.state
        self.gateway: Gateway = state.gateway
        self.batches: BatchService = state.batches
        self.caller: Caller = state.keys.identify(request)
        self.tenant = self.caller.tenant
        self.session: RedisSession = self.gateway.session
        self.store: Store = self.session.store

    async def spend(self) -> None:
        """Count a request that submits work against its tenant's rate, or refuse it."""
        limit = self.caller.limits.requests_per_minute
        if limit and (wait := await self.gateway.spend((self.tenant, limit))):
            message = f"this tenant has reached its limit of {limit} requests a minute"
            raise HttpError(429, message, "rate_limit_exceeded", {"Retry-After": str(math.ceil(wait))})

    def job_options(self, **given: Any) -> JobOptions:
        """Those given, and those that the key and the headers decide."""
        given.setdefault("idempotency_key", self.request.headers.get("idempotency-key"))
        trace = _trace_in(given.pop("trace", self.request.headers))
        return self.gateway.job_options(self.tenant, trace=trace, **given)

    async def own_job(self, job_id: str) -> JobRecord:
        """Another tenant's job looks like no job."""
        record = await self.session.record(job_id)
        if not (record and self.caller.may_see(record["tenant"])):
            raise unknown_job(job_id)
        return record

    def own_jobs(self, filter: JobFilter) -> JobFilter:
        if self.caller.operator:
            return filter
        if filter.tenant not in (None, self.tenant):
            raise HttpError(403, "another tenant's jobs need an operator's key", "operator_only")
        return filter.model_copy(update={"tenant": self.tenant})

    def own_name(self, given: str) -> str:
        """What Redis knows the caller's watcher or run as. No other tenant's name comes to the same."""
        named = orjson.dumps([self.tenant, self.caller.operator, given])
        return hashlib.blake2b(named, digest_size=12).hexdigest()

    def refuse_other_sites(self) -> None:
        """Even those under `allow_origins`. No script can set this header, and a program sends none."""
        if self.request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            raise HttpError(403, "another site's page may not do this", "origin_not_allowed")


def _trace_in(headers: Mapping[str, str]) -> dict[str, str]:
    trace = {}
    if _TRACEPARENT.fullmatch(parent := headers.get("traceparent", "")):  # a bad one is to be ignored
        trace["traceparent"] = parent
        if 0 < len(state := headers.get("tracestate", "")) <= _MAX_TRACESTATE:
            trace["tracestate"] = state
    return trace


async def _context_of(request: Request) -> Context:
    return Context(request)


ContextDep = Annotated[Context, Depends(_context_of)]  # a route that takes one needs a key
