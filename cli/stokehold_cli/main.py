"""The `stokehold` command. Each command imports what it needs when it runs, so that all start quickly."""

import sys

import typer

from stokehold_core.errors import StokeholdError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def stokehold() -> None:
    """A durable queue that keeps vLLM engines full."""


def main() -> None:
    try:
        app(prog_name="stokehold")
    except StokeholdError as error:
        print(f"stokehold: {error}", file=sys.stderr)
        sys.exit(1)
