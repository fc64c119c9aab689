"""Runs the replicas of a fleet, and tells Redis how they are."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

from stokehold_core.errors import Unavailable
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.model import ModelSettings
from stokehold_core.status import WorkerStatus
from stokehold_core.store import Store
from stokehold_core.upkeep import keep_up
from stokehold_worker.supervisor.process import ChildProcess
from stokehold_worker.supervisor.protocol import Assignment

logger = logging.getLogger(__name__)


def supervise(
    fleet: Fleet, redis_url: str, *, only: Sequence[str] = (), probe_address: tuple[str, int] | None = None
) -> int:
    """Run the fleet's workers, or those of the models in `only`, until a signal. Returns an exit code."""
    return asyncio.run(_supervise(fleet, redis_url, only))


async def _supervise(fleet: Fleet, redis_url: str, only: Sequence[str]) -> int:
    statuses: dict[str, WorkerStatus] = {}
    children: dict[str, ChildProcess] = {}
    changed, stopping = asyncio.Event(), asyncio.Event()

    def stop() -> None:
        stopping.set()
        for child in children.values():
            child.terminate()

    async def keep(model: ModelSettings, name: str) -> None:
        status = WorkerStatus(name=name, model=model.name, state="starting")

        def update(**changes: object) -> None:
            new = statuses.get(name, status).model_copy(update=changes)
            if new != statuses.get(name):
                statuses[name] = new
                changed.set()

        def on_report() -> None:
            if children[name].report.connected:
                update(state="ready", engine=children[name].report.engine)

        while not stopping.is_set():
            update(state="starting")
            task = Assignment(name=name, redis_url=redis_url, model=model, paused=False)
            child = children[name] = await ChildProcess.start(task, os.environ | model.env, on_report)
            if stopping.is_set():
                child.kill()
            code = await child.ended()
            del children[name]
            if child.report.failure:
                logger.error("%s: %s", name, child.report.failure)
            if not child.report.engine:
                update(start_failure=child.report.failure)
            if child.report.fatal:
                return update(state="failed")
            update(state="backoff", restarts=statuses[name].restarts + 1)
            while True:
                with suppress(Unavailable):
                    await store.release_worker(model.name, name, "worker" if code else None)
                    break
                if stopping.is_set():
                    break
                await asyncio.sleep(0.5)

    async def report() -> None:
        while True:
            changed.clear()
            with suppress(Unavailable):
                await store.report(workers=list(statuses.values()))
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), 1)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    async with Store(redis_url) as store:
        chores = [asyncio.create_task(keep_up(store, fleet)), asyncio.create_task(report())]
        await asyncio.gather(
            *(
                keep(model, f"{model.name}.{replica}.{os.getpid()}@{socket.gethostname()}")
                for model in fleet.models.values()
                for replica in range(model.replicas)
                if not only or model.name in only
            )
        )
        for chore in chores:
            chore.cancel()
        with suppress(Unavailable):
            await store.report(workers=list(statuses.values()), gone=statuses if stopping.is_set() else ())
    return 0 if stopping.is_set() else 1
