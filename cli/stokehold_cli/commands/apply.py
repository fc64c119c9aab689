"""The command apply."""

from pathlib import Path
from typing import Annotated

import typer

from stokehold_cli.options import DataDir, RedisUrl
from stokehold_cli.terminal import confirm, show
from stokehold_core.logs import note


def apply(
    fleet: Annotated[Path, typer.Argument(metavar="FLEET", help="The fleet file, as it should be now.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Show how a running fleet differs from its file, and change only that."""
    import asyncio

    from stokehold_cli.applying import Applier
    from stokehold_core import connection
    from stokehold_core.store import Store

    store = Store(connection.find_redis_url(redis_url, data_dir))
    with (
        asyncio.Runner() as runner,
        Applier(store, fleet, data_dir or connection.data_dir(), note) as applier,
    ):
        applier.callback(lambda: runner.run(store.close()))
        plans = runner.run(applier.plan())
        lines = list(dict.fromkeys(setting for plan in plans.values() for setting in plan.settings))
        for name, plan in plans.items():
            lines += [f"\n{name} will:", *(f"  {step}" for step in plan.steps)] if plan.steps else []
        if not lines:
            show("nothing to change")
            return
        show("\n".join(lines).strip() + "\n")
        if not yes:
            confirm("Make these changes?", otherwise="nothing was changed")
        try:
            runner.run(applier.apply(list(plans), show))
        except KeyboardInterrupt:
            note("the step under way goes on; apply a file again to finish the change, or to undo it")
            raise
        show(f"{fleet} is applied")
