"""Who is calling. The functions at the end are the dependencies that guard routes."""

import asyncio
import hashlib
import hmac
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pybase64
from fastapi import Request
from fastapi.security.utils import get_authorization_scheme_param
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.status import DEFAULT_TENANT
from stokehold_core.local_access import is_own_connection, refusal
from stokehold_core.settings.gateway import GatewaySettings, TenantSettings
from stokehold_gateway.http.errors import HttpError

KEY_VARIABLE = "STOKEHOLD_API_KEY"  # operators' keys, of the default tenant


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    operator: bool
    limits: TenantSettings

    def may_see(self, tenant: str) -> bool:
        return self.operator or tenant == self.tenant


class Keys:
    """True if any key is set. With none, only the gateway's own user may call, as an operator."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._origins = settings.allow_origins
        self._anyone = Caller(DEFAULT_TENANT, True, settings.tenants.get(DEFAULT_TENANT, TenantSettings()))
        self._callers = dict.fromkeys(_digests_in(KEY_VARIABLE), self._anyone)
        for name, tenant in settings.tenants.items():
            for key in tenant.keys:
                form, _, value = key.partition(":")
                digests = _digests_in(value) if form == "env" else [bytes.fromhex(value)]
                if not digests:
                    raise InvalidRequest(f"tenant {name} has its key in {value}, which is not set")
                for digest in digests:
                    owner = self._callers.setdefault(digest, Caller(name, tenant.operator, tenant))
                    if owner.tenant != name:
                        raise InvalidRequest(f"tenants {owner.tenant} and {name} have the same key")

    def __bool__(self) -> bool:
        return bool(self._callers)

    def identify(self, request: Request, *, allow_basic: bool = False, challenge: str = "Bearer") -> Caller:
        if not self._callers:
            self._refuse_strangers(request)
            return self._anyone
        scheme, credentials = get_authorization_scheme_param(request.headers.get("authorization"))
        # Anthropic's clients have a header of their own.
        given = credentials if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
        key = given.strip().encode("latin-1")
        if allow_basic and scheme.lower() == "basic":
            with suppress(ValueError):  # FastAPI's HTTPBasic would refuse a key that is not ASCII
                key = pybase64.b64decode(credentials).partition(b":")[2]
        digest = hashlib.sha256(key).digest()
        found = [caller for known, caller in self._callers.items() if hmac.compare_digest(known, digest)]
        if key and found:
            return found[0]
        message = "this API key is not valid" if key else "send an API key, as `Authorization: Bearer KEY`"
        raise HttpError(401, message, "invalid_api_key", {"WWW-Authenticate": challenge})

    def operator(self, request: Request, challenge: str) -> Caller:
        # A browser repeats Basic credentials unasked, for any site, so they open only what changes nothing.
        caller = self.identify(request, allow_basic=request.method == "GET", challenge=challenge)
        if not caller.operator:
            raise HttpError(403, "this needs an operator's key, and that is a tenant's", "operator_only")
        return caller

    def _refuse_strangers(self, request: Request) -> None:
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        if refused := refusal(request.state.is_own_connection(), host, origin, self._origins):
            raise HttpError(403, *refused)


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Lets its requests ask whose it is. The system is asked once."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        ends = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        self.app_state: dict[str, Any] = self.app_state | {
            "is_own_connection": cache(partial(is_own_connection, *ends))
        }
        super().connection_made(transport)


def _digests_in(variable: str) -> list[bytes]:
    """A variable may hold several keys with commas between them, as it does while one replaces another."""
    keys = (key.strip() for key in os.environ.get(variable, "").split(","))
    return [hashlib.sha256(os.fsencode(key)).digest() for key in keys if key]


async def operator_of(request: Request) -> Caller:
    keys: Keys = request.app.state.keys
    return keys.operator(request, 'Basic realm="Stokehold", charset="UTF-8"')


async def page_operator_of(request: Request) -> Caller:
    """For the fleet page, where a Basic challenge would put the browser's dialog over the sign-in form."""
    keys: Keys = request.app.state.keys
    return keys.operator(request, "Bearer")
