"""Runs the replicas of a fleet until a signal, and tells Redis how they are."""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from stokehold_core import connection
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError, StoreError, Unavailable
from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.jobs.validation import unknown
from stokehold_core.logs import configure_logging
from stokehold_core.services.reloading import Change, Reloader
from stokehold_core.services.upkeep import keep_up, register
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import FleetFile
from stokehold_core.store import Store
from stokehold_core.store.processes import Kind
from stokehold_core.store.server import check_supported
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.supervisor.context import REDIS_PATIENCE_SECONDS, Context
from stokehold_worker.supervisor.gpus import installed_gpus, visible_gpus
from stokehold_worker.supervisor.plan import Layout, lay_out, make_plan
from stokehold_worker.supervisor.registration import Registrar
from stokehold_worker.supervisor.replica_set import ReplicaSet, cancel
from stokehold_worker.supervisor.rollout import Rollout

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1


def supervise(
    fleet: Fleet | FleetFile,
    redis_url: str,
    *,
    only: Sequence[str] = (),
    probe_address: tuple[str, int] | None = None,
    data_dir: Path | None = None,
) -> int:
    """Run the fleet's workers, or those of the models in `only`. A fleet with a file can change meanwhile.

    Returns 0 after a signal, and 1 when no worker can start. Raises InvalidRequest before any does.
    """
    configure_logging()

    async def run() -> int:
        async with AsyncExitStack() as resources:
            context = Context(redis_url, await resources.enter_async_context(Store(redis_url)))
            supervisor = Supervisor(fleet, only, context, data_dir or connection.data_dir())
            check_supported(redis_url)
            if probe_address:
                from stokehold_worker.supervisor.probes import Probes, serving

                resources.enter_context(serving(Probes(supervisor.replicas, context), probe_address))
            return await supervisor.run()

    try:
        return asyncio.run(run())
    except* StokeholdError as group:  # from a background task, such as webhooks with no secret
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


class Supervisor:
    kind: Kind = "supervisor"

    def __init__(
        self, given: Fleet | FleetFile, only: Sequence[str], context: Context, data_dir: Path
    ) -> None:
        fleet, file = (given.fleet, given) if isinstance(given, FleetFile) else (given, None)
        for name in only:
            if name not in fleet.models:
                known = ", ".join(fleet.models)
                raise InvalidRequest(f"{unknown('model', name, fleet.models)} (there are: {known})")
        self._only, self._context = only, context
        self._gpus = visible_gpus(installed_gpus(), os.environ)
        layout = lay_out(fleet, only, self._gpus)
        context.commits.held = layout.commits
        self._set = ReplicaSet(layout.placements, context)
        self.replicas = self._set.replicas  # a list that changes in place
        self._reloader = Reloader(self, file, context.store, data_dir)
        self._registrar = Registrar(
            layout, context.store, self.replicas, self._reloader, lambda: self._send(self._statuses())
        )
        self._is_changing = False
        self._reported: set[str] = set()

    async def run(self) -> int:
        context = self._context
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, context.changes.notify)
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(keep_up(context.store, lambda: self._registrar.fleet))]
            background.append(tasks.create_task(self._report()))
            self._set.start(tasks)
            reloading = tasks.create_task(self._reloader.run())
            await context.changes.until(lambda: context.stopping or self._all_have_failed())
            await cancel([reloading])
            await self._set.cancel()
            await asyncio.gather(self._reloader.leave(), *(one.wait_until_down() for one in self.replicas))
            await cancel(background)
        # Failed workers stay in the status for a while, so that their cause can be seen.
        await self._send(self._statuses(), gone=[r.name for r in self.replicas if not r.failed])
        return 0 if context.stopping else 1

    def serves(self) -> list[str]:
        return self._registrar.layout.names

    async def plan(self, fleet: Fleet) -> list[str]:
        layout = await self._lay_out(fleet)
        moves = [
            f"move {branch} from commit {was[:12]} to {layout.commits[branch][:12]}"
            for branch, was in self._context.commits.held.items()
            if was != layout.commits.get(branch, was)
        ]
        return moves + make_plan(self.replicas, layout).steps()

    async def change(self, change: Change) -> None:
        earlier, layout = self._registrar.layout, await self._lay_out(change.fleet)
        parts = (self._set, self._registrar, self._context)
        self._is_changing = True
        try:
            await Rollout(*parts, layout, change).run()
            await self._context.commits.publish(replacing=True)
        except StokeholdError as error:
            change.note(f"{error}; going back")
            await Rollout(*parts, earlier, change, going_back=True).run()
            raise StokeholdError(f"{error}\nit has gone back to the fleet that it had") from None
        finally:
            self._is_changing = False
            self._set.drained_gone.clear()
            self._context.changes.notify()

    async def _lay_out(self, fleet: Fleet) -> Layout:
        for placement in self._registrar.layout.placements:  # one that loads on demand may have none yet
            with suppress(StartFailure, Unavailable):
                await self._context.commits.of(placement.model)
        return await asyncio.to_thread(lay_out, fleet, self._only, self._gpus, self._registrar.layout)

    def _all_have_failed(self) -> bool:
        return bool(self.replicas) and not self._is_changing and all(r.failed for r in self.replicas)

    def _stop(self) -> None:
        hurry, self._context.stopping = self._context.stopping, True
        logger.info("stopping now" if hurry else "draining; a second signal hands running jobs back at once")
        for replica in self.replicas:
            replica.stop(hurry=hurry)
        self._context.changes.notify()

    def _statuses(self) -> list[WorkerStatus]:
        return [replica.status() for replica in self.replicas]

    async def _report(self) -> None:
        sent: list[WorkerStatus] = []

        def outdated() -> bool:
            return self._statuses() != sent

        while True:
            sent = self._statuses()
            await self._send(sent)
            await self._context.changes.until(outdated, _REPORT_SECONDS)

    async def _send(self, statuses: list[WorkerStatus], gone: Sequence[str] = ()) -> None:
        context, names = self._context, {status.name for status in statuses}
        replaced = self._reported - names
        self._reported |= names
        try:
            async with asyncio.timeout(REDIS_PATIENCE_SECONDS):
                if not context.redis_answers:  # so that a worker is never seen before its model
                    await register(context.store, self._registrar.fleet)
                    await context.commits.publish(replacing=False)  # Redis may have been wiped
                await context.store.report(workers=statuses, gone=[*gone, *replaced])
            self._reported -= replaced - {replica.name for replica in self.replicas}
            context.redis_answers = True
        except (Unavailable, TimeoutError):
            context.redis_answers = False
        except StoreError as error:
            context.redis_answers = False
            logger.error("the workers' states were not stored: %s", error)
