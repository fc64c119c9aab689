"""Runs the app under uvicorn, in one process or several."""

import ipaddress
import logging
import multiprocessing
import os
import resource
import signal
import socket
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from stokehold_core import connection
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.logs import configure_logging
from stokehold_core.processes.launcher import ProcessGroup
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import APPLIED_VARIABLE, FleetFile
from stokehold_core.store.server import check_supported
from stokehold_gateway.app import create_app
from stokehold_gateway.auth import KEY_VARIABLE, Connection
from stokehold_gateway.reloading import LiveSettings

logger = logging.getLogger(__name__)

_BACKLOG = 8192  # connections not yet accepted
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so they close it


def serve(
    file: FleetFile | None,
    redis_url: str,
    *,
    host: str | None = None,
    port: int | None = None,
    data_dir: Path | None = None,
) -> None:
    """Serve until SIGINT or SIGTERM. With no file, it serves the models that workers register.

    Raises InvalidRequest if it cannot start as it is set up.
    """
    fleet = file.fleet if file else Fleet()
    settings = fleet.gateway
    host, port = host or settings.host, settings.port if port is None else port
    data_dir = data_dir or connection.data_dir()
    # Even if only children serve, so that a bad setting is reported once, here.
    app = create_app(fleet, redis_url, data_dir)
    check_supported(redis_url)
    _raise_open_file_limit()
    with (
        _bind(host, port, has_keys=bool(app.state.keys)) as listener,
        closing(ProcessGroup(signal.SIGTERM)) as children,  # an orphan would keep the port
        TemporaryDirectory(prefix="stokehold-gateway-")
        if settings.processes > 1
        else nullcontext() as folder,
    ):
        host, port = listener.getsockname()[:2]
        is_public = not ipaddress.ip_address(host).is_loopback
        if file and folder:  # uvicorn restarts a child that dies
            os.environ.setdefault(APPLIED_VARIABLE, os.path.join(folder, "applied.json"))
            file.keep_for_restart()
        app.state.live = file and LiveSettings(app.state, file, needs_keys=is_public)
        source = file.source if file else None
        app_of_child = partial(_app_of_child, children.id, source, redis_url, data_dir, is_public)
        config = uvicorn.Config(
            app_of_child if settings.processes > 1 else app,
            factory=settings.processes > 1,
            workers=settings.processes,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
            timeout_worker_healthcheck=60,  # a new process needs a while to import, on a busy machine
            lifespan="on",
            http=Connection,
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        logger.info("the gateway listens on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        with suppress(KeyboardInterrupt):
            if settings.processes > 1:
                _Processes(config, sockets=[listener]).run()
            else:
                uvicorn.Server(config).run([listener])


class _Processes(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        """uvicorn keeps the child's end of the pipe open, so a check waits a minute for one that dies."""
        for process in self.processes:
            process.child_conn.close()
        super().keep_subprocess_alive()

    def handle_hup(self) -> None:
        """uvicorn would restart them, which ends their open calls."""
        for process in self.processes:
            if process.pid:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGHUP)


def _app_of_child(
    process_group: int, source: str | None, redis_url: str, data_dir: Path, is_public: bool
) -> FastAPI:
    os.setpgid(0, process_group)
    parent = multiprocessing.parent_process()
    if parent and not parent.is_alive():  # it died before this process joined, so no signal will come
        raise SystemExit
    configure_logging()
    if source is None:
        return create_app(Fleet(), redis_url, data_dir)
    file = FleetFile.at_start(source)
    app = create_app(file.fleet, redis_url, data_dir)
    app.state.live = LiveSettings(app.state, file, needs_keys=is_public)
    return app


def _bind(host: str, port: int, *, has_keys: bool) -> socket.socket:
    try:
        # IPv4 first, as for a name such as localhost that has both.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not (has_keys or ipaddress.ip_address(address[0]).is_loopback):
            raise InvalidRequest(
                f"a gateway on {host} can be reached from other machines, so it needs API keys: "
                f"set {KEY_VARIABLE}, or list keys under [gateway.tenants.NAME]"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
        return listener
    except (OSError, OverflowError) as error:
        raise InvalidRequest(f"the gateway cannot listen on {host}:{port}: {error}") from None


def _raise_open_file_limit() -> None:
    """Every waiting client is an open file, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
