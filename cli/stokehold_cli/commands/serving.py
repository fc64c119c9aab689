"""The commands that keep running: up, worker, gateway and flower."""

import os
import time
from typing import Annotated
from urllib.parse import urlsplit

import typer

from stokehold_cli.options import DataDir, RedisUrl
from stokehold_core import extras
from stokehold_core.jobs.errors import InvalidRequest

FleetSource = Annotated[
    str, typer.Argument(metavar="FLEET", help="A fleet file, a Triton model.json, or a model id or folder.")
]
Port = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="The gateway's port. By default the fleet file's, or 8000."),
]
Host = Annotated[str | None, typer.Option(help="The gateway's address. Beyond loopback it needs API keys.")]
Probes = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Serve /started, /ready, /alive and /metrics here."),
]


def up(
    fleet: FleetSource,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Let other machines join, at this HOST or HOST:PORT of this one."
        ),
    ] = None,
    port: Port = None,
    host: Host = None,
    flower_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default 5555, or a free port if that is taken.")
    ] = None,
    probes: Probes = None,
    gateway: Annotated[bool, typer.Option(help="Run the HTTP gateway.")] = True,
    flower: Annotated[bool, typer.Option(help="Run Flower, on loopback.")] = True,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Send logs to the terminal.")] = False,
    redis_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Use this Redis, or STOKEHOLD_REDIS_URL, and start none."),
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Run the whole stack on this machine: Redis, workers, the gateway and Flower."""
    extras.require("worker")
    from stokehold_cli.stack import Stack
    from stokehold_core import connection

    with Stack(fleet, data_dir or connection.data_dir(), verbose=verbose) as stack:
        stack.use_redis(redis_url or os.environ.get("STOKEHOLD_REDIS_URL"), listen)
        if gateway:
            stack.add_gateway(host, port)
        if flower:
            stack.add_flower(flower_port)
        stack.run(probes)


def worker(
    fleet: Annotated[
        str | None,
        typer.Argument(metavar="[FLEET]", help="As for `up`. Left out, it joins the fleet of `up --listen`."),
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help="Run only this model of the fleet.")] = None,
    roll: Annotated[
        bool, typer.Option("--roll", help="Start even if other supervisors give a name to another model.")
    ] = False,
    wait_for_file: Annotated[bool, typer.Option("--wait-for-file", hidden=True)] = False,
    probes: Probes = None,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Run a fleet's workers on this machine, and restart those that fail."""
    extras.require("worker")
    from stokehold_core.connection import find_redis_url
    from stokehold_core.settings.fleet_file import KEY_VARIABLE, FleetFile
    from stokehold_worker.supervisor.supervisor import supervise

    if fleet is None and not os.environ.get(KEY_VARIABLE):
        raise InvalidRequest(
            "name a fleet file or a model, or join with the command that `up --listen` prints"
        )
    while wait_for_file and fleet and not os.path.exists(fleet):  # a run writes it once its input is checked
        time.sleep(0.01)
    url, address = find_redis_url(redis_url, data_dir), _address(probes) if probes else None
    file = None if fleet is None else FleetFile.at_start(fleet)
    code = supervise(file, url, only=model or (), is_roll=roll, probe_address=address, data_dir=data_dir)
    raise typer.Exit(code)


def gateway(
    fleet: Annotated[
        str | None,
        typer.Argument(metavar="[FLEET]", help="Left out, it serves what workers have registered."),
    ] = None,
    port: Port = None,
    host: Host = None,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Serve the HTTP APIs."""
    extras.require("gateway")
    from stokehold_core.connection import find_redis_url
    from stokehold_core.logs import configure_logging
    from stokehold_core.settings.fleet_file import FleetFile
    from stokehold_gateway import serve

    configure_logging(part="gateway")
    url = find_redis_url(redis_url, data_dir)
    serve(FleetFile.at_start(fleet) if fleet else None, url, host=host, port=port, data_dir=data_dir)


def flower(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Where Flower listens.")] = 5555,
    host: Annotated[str, typer.Option(help="Beyond loopback it needs FLOWER_BASIC_AUTH.")] = "127.0.0.1",
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Serve Flower: workers, queues and tasks, with no prompts or answers."""
    extras.require("flower")
    from stokehold_cli.flower.server import serve
    from stokehold_core.connection import find_redis_url
    from stokehold_core.logs import configure_logging

    configure_logging(part="flower")
    serve(find_redis_url(redis_url, data_dir), host, port)


def _address(given: str) -> tuple[str, int]:
    try:
        address = urlsplit(f"//{given}" if ":" in given else f"//:{given}")
        if address.port is not None:
            return address.hostname or "127.0.0.1", address.port
    except ValueError:
        pass
    raise InvalidRequest(f"--probes takes HOST:PORT or PORT, not {given!r}")
