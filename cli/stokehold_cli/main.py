"""The `stokehold` command. Each command imports what it needs when it runs, so that all start quickly."""

import atexit
import gc
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from stokehold_cli.commands import apply, jobs, queue, run, serving, setup, status
from stokehold_cli.options import flattened
from stokehold_core.extras import hint_for
from stokehold_core.jobs.errors import (
    AccessDenied,
    InvalidRequest,
    QueueFull,
    ResultTimeout,
    StokeholdError,
    Unavailable,
    UnknownJob,
    UnknownModel,
)
from stokehold_core.logs import note

# Any other error gives 1, and `run` gives 3 when some of its rows failed.
_EXIT_CODES = {
    (InvalidRequest, AccessDenied, UnknownModel, UnknownJob): 2,
    (Unavailable, QueueFull): 4,
    (ResultTimeout,): 5,
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Serve": [serving.up, apply.apply, serving.worker, serving.gateway, serving.flower, setup.doctor],
    "Submit": [jobs.generate, jobs.embed, jobs.pool, run.run],
    "Status": [status.status, queue.jobs, status.job, status.failed],
    "Control": [queue.cancel, queue.pause, queue.resume, queue.drain, status.remove, setup.webhook_secret],
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(flattened(_command))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"stokehold {version('stokehold')}")
        raise typer.Exit


@app.callback()
def stokehold(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A durable queue that keeps vLLM engines full."""


def main() -> None:
    atexit.register(gc.freeze)  # or Python walks every object at exit, only to free what the exit frees
    try:
        app(prog_name="stokehold")
    except StokeholdError as error:
        _fail(str(error), next((code for kinds, code in _EXIT_CODES.items() if isinstance(error, kinds)), 1))
    except ModuleNotFoundError as error:
        if not (hint := hint_for(error.name or "")):
            raise
        _fail(hint, 1)
    except OSError as error:
        _fail(str(error), 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    note(f"stokehold: {message}")
    sys.exit(exit_code)
