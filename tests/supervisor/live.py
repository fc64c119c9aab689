"""Changing a running supervisor from outside."""

import os
import signal
from pathlib import Path

from stokehold.background import blocking
from stokehold.local import write_fleet
from stokehold_cli.applying import Applier
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes
from tests.support import eventually


def processes(redis_url):
    async def ask():
        async with Store(redis_url) as store:
            return await Processes(store).running()

    return blocking(ask)


def apply_file(redis_url, file):
    """Returns the lines of the plan, and those of the steps taken."""
    taken = []

    async def apply():
        async with Store(redis_url) as store:
            with Applier(store, file, Path(os.environ["STOKEHOLD_DATA_DIR"]), taken.append) as applier:
                plans = await applier.plan()
                await applier.apply(list(plans), taken.append)
        return [line for plan in plans.values() for line in (*plan.settings, *plan.steps)]

    eventually(lambda: processes(redis_url))
    return blocking(apply), taken


def apply(supervisor, **models):
    return apply_file(supervisor.redis_url, write_fleet({"models": models}, supervisor.fleet_file))


def hang_up(supervisor, **models):
    write_fleet({"models": models}, supervisor.fleet_file)
    supervisor.process.send_signal(signal.SIGHUP)
