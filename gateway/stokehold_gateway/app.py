"""Puts the gateway together."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from stokehold_core.jobs.errors import Unavailable
from stokehold_core.services import upkeep
from stokehold_core.settings.fleet import Fleet
from stokehold_gateway import pages
from stokehold_gateway.apis import audio, triton
from stokehold_gateway.auth import Keys
from stokehold_gateway.batches import batch_routes, file_routes
from stokehold_gateway.batches.processor import run_batches
from stokehold_gateway.batches.service import BatchService
from stokehold_gateway.http.errors import EXPECTED_ERRORS
from stokehold_gateway.http.replies import Endpoint, JsonResponse, error_response
from stokehold_gateway.routes import client, inference, jobs, overview
from stokehold_gateway.routes.docs import add_docs
from stokehold_gateway.state import Gateway

logger = logging.getLogger(__name__)

_ROUTES = (inference, audio, jobs, client, triton, overview, file_routes, batch_routes, pages)


def create_app(fleet: Fleet, redis_url: str, data_dir: Path) -> FastAPI:
    app = FastAPI(
        title="Stokehold",
        version="1",
        lifespan=_lifespan,
        default_response_class=JsonResponse,
        redirect_slashes=False,
        openapi_url=None,  # `add_docs` serves it
    )
    app.state.keys = Keys(fleet.gateway)
    app.state.live = None  # the server sets it for a fleet that has a file
    app.state.gateway = gateway = Gateway(fleet, redis_url, data_dir)
    app.state.batches = BatchService(gateway.store.redis, fleet.files, data_dir)
    for kind in (*EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, error_response)
    for routes in _ROUTES:
        app.include_router(routes.router)
    add_docs(app)
    app.add_middleware(_FastPath, posts=inference.ENDPOINTS | client.ENDPOINTS)
    if origins := fleet.gateway.allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


class _FastPath:
    """Takes the busiest routes past FastAPI's routing and wrappers, which are a large part of a short call.

    The routes stay in the app too, which documents them and answers their other HTTP methods.
    """

    def __init__(self, app: ASGIApp, posts: Mapping[str, Endpoint]) -> None:
        self._app, self._posts = app, posts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not (endpoint := self._posts.get(scope["path"])):
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            await (await endpoint(request))(scope, receive, send)
        except EXPECTED_ERRORS as error:  # a stream raises only before it has sent anything
            await (await error_response(request, error))(scope, receive, send)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    gateway: Gateway = app.state.gateway
    with suppress(Unavailable):  # so that the first request finds the models; upkeep reports an outage
        await upkeep.register(gateway.store, gateway.fleet)
    batches: BatchService = app.state.batches
    loops: list[Callable[[], Awaitable[None]]] = [
        lambda: upkeep.keep_up(gateway.store, lambda: gateway.fleet),
        lambda: run_batches(gateway.session, batches),
        batches.sweep,
        batches.sweep_orphans,
    ]
    if app.state.live:
        loops.append(app.state.live.follow_file)
    tasks = [asyncio.create_task(_restart_on_error(loop)) for loop in loops]
    _on_stop_signal(gateway.relay.stop)
    # Every stream pauses while the garbage collector runs, so it runs seldom and skips what is loaded by now.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await gateway.close()


def _on_stop_signal(callback: Callable[[], None]) -> None:
    """uvicorn tells an app of a stop only after its open calls have ended, so this joins its handlers."""
    loop = asyncio.get_running_loop()
    uvicorns: dict[int, Any] = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)
    }

    def handle(number: int, frame: object) -> None:
        loop.call_soon_threadsafe(callback)
        uvicorns[number](number, frame)

    for number in uvicorns:
        signal.signal(number, handle)


async def _restart_on_error(loop: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await loop()
        except Exception:
            logger.exception("a background task failed, and starts again")
            await asyncio.sleep(1)
