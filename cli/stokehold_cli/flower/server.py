"""Starts Flower on a Celery app that reaches Redis as the fleet does. Its FLOWER_ variables still apply."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from contextlib import suppress
from typing import Any, NoReturn

from flower import command
from flower.app import Flower
from flower.urls import settings
from tornado.ioloop import IOLoop
from tornado.options import options
from tornado.web import RequestHandler

from stokehold_cli.flower.pages import Templates, routes
from stokehold_cli.flower.state import FleetEvents, FleetInspector
from stokehold_cli.terminal import without_login
from stokehold_core.celery.app import make_app
from stokehold_core.jobs.errors import InvalidRequest, Unavailable
from stokehold_core.local_access import is_own_connection, refusal
from stokehold_core.store import Store

logger = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 3
_MAX_TASKS = 20_000  # each event costs Flower time in proportion to this
_FORGET_WORKER_SECONDS = 600  # each start of a supervisor brings new names


class _GuardedFlower(Flower):  # type: ignore[misc]
    """With no login, it has the keyless gateway's guard."""

    def find_handler(self, request: Any, **arguments: Any) -> Any:
        if not _has_login():
            client = request.connection.stream.socket
            # Flower would let every user open its Unix socket, whose folder must therefore keep them out.
            is_own = bool(options.unix_socket) or is_own_connection(
                client.getpeername(), client.getsockname()
            )
            if refused := refusal(is_own, request.host, request.headers.get("Origin")):
                return self.get_handler_delegate(request, _Forbidden, {"message": refused.message})
        return super().find_handler(request, **arguments)


class _Forbidden(RequestHandler):
    def initialize(self, message: str) -> None:
        self._message = message

    def prepare(self) -> None:
        self.set_status(403)
        self.finish(self._message)


def _has_login() -> bool:
    return bool(options.auth or any(options.basic_auth or ()))


def serve(redis_url: str, host: str, port: int) -> NoReturn:
    """Until SIGTERM or Ctrl-C, which end the process."""
    options.max_tasks, options.purge_offline_workers = _MAX_TASKS, _FORGET_WORKER_SECONDS
    command.apply_env_options()
    options.address, options.port = host, port
    if not (_has_login() or _is_loopback(host)):
        raise InvalidRequest(f"on {host}, Flower needs a login: set FLOWER_BASIC_AUTH=USER:PASSWORD")
    command.extract_settings()
    logging.getLogger("tornado.access").setLevel(logging.ERROR)
    asyncio.new_event_loop().run_until_complete(_serve(redis_url))
    # Flower has nothing to save, and Python would wait for threads that kombu keeps retrying a lost Redis.
    os._exit(0)


async def _serve(redis_url: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Store(redis_url) as store:
        flower = _flower(redis_url, store)
        logger.info("Flower listens on %s, port %s", options.address, flower.start_http_server())
        flower.events.start()
        while not stop.is_set():
            with suppress(Unavailable):
                await flower.events.state.catch_up(store)
            if any(worker.hostname not in flower.workers for worker in flower.events.state.alive_workers()):
                flower.update_workers()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _CATCH_UP_SECONDS)


def _flower(redis_url: str, store: Store) -> Any:
    app, loop = make_app(redis_url), IOLoop.current()
    app.conf.broker_connection_max_retries = 0  # Flower tries again by itself
    events = FleetEvents(
        app, loop, max_tasks_in_memory=options.max_tasks, max_workers_in_memory=options.max_workers
    )
    templates = Templates(settings["template_path"])
    flower = _GuardedFlower(options, app, events, loop, template_loader=templates, **settings)
    flower.inspector = FleetInspector(loop, app, options.inspect_timeout / 1000)
    flower.store, flower.broker_uri = store, without_login(redis_url)
    prefix = f"/{options.url_prefix.strip('/')}" if options.url_prefix else ""
    flower.add_handlers(".*", [(prefix + path, handler) for path, handler in routes()])
    return flower


def _is_loopback(host: str) -> bool:
    addresses = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)
