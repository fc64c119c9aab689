"""The operators' page. Its script draws what `overview` gathers, and its buttons call /v1/client."""

from importlib.resources import files
from typing import Annotated

import orjson
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import RedirectResponse

from stokehold_core.jobs.listing import MAX_ENDED_LISTED
from stokehold_gateway.auth import page_operator_of
from stokehold_gateway.http.errors import HttpError
from stokehold_gateway.pages.overview import overview
from stokehold_gateway.state import GatewayDep

router = APIRouter(include_in_schema=False)

_ASSETS = {
    "page.js": "text/javascript",
    "actions.js": "text/javascript",
    "gateway.js": "text/javascript",
    "sections.js": "text/javascript",
    "page.css": "text/css",
    "icon.svg": "image/svg+xml",
}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


@router.get("/")
@router.get("/fleet/")
async def to_the_page(request: Request) -> Response:
    """By a relative address, which also holds behind a proxy that adds a prefix."""
    return RedirectResponse("../fleet" if request.url.path.endswith("/fleet/") else "fleet")


@router.get("/fleet")
async def page(request: Request) -> Response:
    """The same for everyone, since it holds no data. Its script shows the sign-in form when one is needed."""
    reply = _static("index.html", "text/html")
    try:
        await page_operator_of(request)
    except HttpError as refusal:
        reply.status_code = refusal.status_code
        reply.headers.update(refusal.headers or {})
    return reply


@router.get("/fleet/overview", dependencies=[Depends(page_operator_of)])
async def data(gateway: GatewayDep, rows: Annotated[int, Query(ge=1, le=MAX_ENDED_LISTED)] = 50) -> Response:
    shown = await overview(gateway, rows)
    return Response(orjson.dumps(shown), headers=_HEADERS, media_type="application/json")


@router.get("/fleet/{name}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HttpError(404, "the fleet page is at /fleet")
    return _static(name, _ASSETS[name])


def _static(name: str, media_type: str) -> Response:
    return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=media_type)
