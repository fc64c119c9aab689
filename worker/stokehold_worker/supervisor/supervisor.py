"""Runs the replicas of a fleet until a signal, and tells Redis how they are."""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from stokehold_core import connection
from stokehold_core.coroutines import cancel
from stokehold_core.jobs.errors import StokeholdError, StoreError, Unavailable
from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.logs import configure_logging
from stokehold_core.services.reloading import Change
from stokehold_core.services.upkeep import keep_up, register
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import FleetFile
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store import Store
from stokehold_core.store.processes import Kind
from stokehold_core.store.server import check_supported
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.supervisor.changing.joining import Offerer, reloader_for, wait_for_offer
from stokehold_worker.supervisor.changing.names import identities, refuse_taken_names
from stokehold_worker.supervisor.changing.plan import Layout, lay_out, make_plan
from stokehold_worker.supervisor.changing.registration import Registrar
from stokehold_worker.supervisor.changing.rollout import Rollout
from stokehold_worker.supervisor.context import REDIS_PATIENCE_SECONDS, Context
from stokehold_worker.supervisor.layout.auto_replicas import PACKED
from stokehold_worker.supervisor.layout.gpus import installed_gpus, visible_gpus
from stokehold_worker.supervisor.replica_set import ReplicaSet

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1


def supervise(
    file: FleetFile | None,
    redis_url: str,
    *,
    only: Sequence[str] = (),
    is_roll: bool = False,
    probe_address: tuple[str, int] | None = None,
    data_dir: Path | None = None,
) -> int:
    """Run the fleet's workers, or those of the models in `only`.

    With no file, it joins the fleet that another offers. In a roll, it may give a name to another model.
    Returns 0 after a signal, and 1 when no worker can start. Raises InvalidRequest before any does.
    """
    configure_logging()

    async def run() -> int:
        async with AsyncExitStack() as resources:
            context = Context(await resources.enter_async_context(Store(redis_url)))
            check_supported(redis_url)
            given = file or await wait_for_offer(context.store)
            supervisor = Supervisor(given, only, context, data_dir or connection.data_dir())
            if probe_address:
                from stokehold_worker.supervisor.probes import Probes

                await resources.enter_async_context(Probes(supervisor.replicas, context).at(probe_address))
            return await supervisor.run(checks_names=bool(file) and not is_roll)

    try:
        return asyncio.run(run())
    except* StokeholdError as group:  # from a background task, such as webhooks with no secret
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


class Supervisor:
    kind: Kind = "supervisor"

    def __init__(self, file: FleetFile, only: Sequence[str], context: Context, data_dir: Path) -> None:
        file.fleet.chosen(only)  # to refuse a wrong name; only here, since a later file may drop the model
        self._only, self._context = only, context
        self._gpus = visible_gpus(installed_gpus(), os.environ)
        layout = lay_out(file.fleet, only, self._gpus)
        context.commits.held = layout.commits
        self._set = ReplicaSet(layout.placements, context)
        self.replicas = self._set.replicas  # a list that changes in place
        self._reloader = reloader_for(self, file, context.store, data_dir)
        self._registrar = Registrar(
            layout, context.store, self.replicas, self._reloader, lambda: self._send(self._statuses())
        )
        self._changing = asyncio.Lock()
        self._unpacked: set[str] = set()  # models that turned out not to take the packed path
        self._reported: set[str] = set()

    async def run(self, *, checks_names: bool) -> int:
        context = self._context
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, context.changes.notify)
        async with asyncio.TaskGroup() as tasks:
            outage = await self._check_names() if checks_names else None
            self._set.start(tasks)  # engines load even while Redis is away
            if outage:
                logger.warning("%s; waiting for it", outage)
            while outage and not self._is_over():
                await context.changes.until(self._is_over, _REPORT_SECONDS)
                outage = await self._check_names()
            background = [tasks.create_task(keep_up(context.store, lambda: self._registrar.registered))]
            background.append(tasks.create_task(self._report()))
            changing = [tasks.create_task(self._reloader.run()), tasks.create_task(self._correct_guesses())]
            await context.changes.until(self._is_over)
            await cancel(*changing)
            await self._set.cancel()
            await asyncio.gather(self._reloader.leave(), *(one.wait_until_down() for one in self.replicas))
            await cancel(*background)
        # Failed workers stay in the status for a while, so that their cause can be seen.
        await self._send(self._statuses(), gone=[r.name for r in self.replicas if not r.failed])
        return 0 if context.stopping else 1

    async def _check_names(self) -> str | None:
        """Returns why Redis cannot tell, if it cannot."""
        try:
            await self._refuse_taken(self.serves())
        except (Unavailable, StoreError) as error:
            return str(error)
        return None

    async def _refuse_taken(self, names: dict[str, list[str]]) -> None:
        await refuse_taken_names(self._context.store, names, leads=isinstance(self._reloader, Offerer))

    def serves(self) -> dict[str, list[str]]:
        return _identities(self._registrar.layout)

    async def plan(self, fleet: Fleet) -> list[str]:
        layout = await self._lay_out(fleet)
        names = await asyncio.to_thread(_identities, layout)
        await self._refuse_taken({name: names[name] for name in names.keys() - self.serves().keys()})
        moves = [
            f"move {branch} from commit {was[:12]} to {layout.commits[branch][:12]}"
            for branch, was in self._context.commits.held.items()
            if was != layout.commits.get(branch, was)
        ]
        return moves + make_plan(self.replicas, layout).steps()

    async def change(self, change: Change) -> None:
        async with self._changing:
            await self._roll(await self._lay_out(change.fleet), change)

    async def _roll(self, layout: Layout, change: Change) -> None:
        parts, earlier = (self._set, self._registrar, self._context), self._registrar.layout
        try:
            await Rollout(*parts, layout, change).run()
            await self._context.commits.publish(replacing=True)
        except StokeholdError as error:
            change.note(f"{error}; going back")
            await Rollout(*parts, earlier, change, going_back=True).run()
            raise StokeholdError(f"{error}\nit has gone back to the fleet that it had") from None
        finally:
            self._set.drained_gone.clear()
            self._context.changes.notify()

    async def _correct_guesses(self) -> None:
        """A model that got one replica for the packed path, and cannot take that path, may need more."""

        def misjudged() -> set[str]:
            guessed = [r for r in self.replicas if PACKED in (r.placement.choice or "")]
            names = {r.model.name for r in guessed if r.engine and not r.engine.packed}
            models = self._registrar.layout.fleet.models
            return {_engine_key(models[name]) for name in names & models.keys()} - self._unpacked

        while True:
            await self._context.changes.until(misjudged)
            async with self._changing:
                self._unpacked |= misjudged()
                earlier = self._registrar.layout
                with suppress(StokeholdError, OSError):  # the roll has logged why, and has gone back
                    layout = replace(await self._lay_out(earlier.fleet), commits=earlier.commits)
                    await self._roll(layout, Change(layout.fleet))

    async def _lay_out(self, fleet: Fleet) -> Layout:
        for placement in self._registrar.layout.placements:  # one that loads on demand may have none yet
            with suppress(StartFailure, Unavailable):
                await self._context.commits.of(placement.model)
        unpacked = {name for name, model in fleet.models.items() if _engine_key(model) in self._unpacked}
        return await asyncio.to_thread(
            lay_out, fleet, self._only, self._gpus, self._registrar.layout, unpacked
        )

    def _is_over(self) -> bool:
        all_have_failed = bool(self.replicas) and all(replica.failed for replica in self.replicas)
        return self._context.stopping or (all_have_failed and not self._changing.locked())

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
                    await register(context.store, self._registrar.registered)
                    await context.commits.publish(replacing=False)  # Redis may have been wiped
                await context.store.report(workers=statuses, gone=[*gone, *replaced])
            self._reported -= replaced - {replica.name for replica in self.replicas}
            context.redis_answers = True
        except (Unavailable, TimeoutError):
            context.redis_answers = False
        except StoreError as error:
            context.redis_answers = False
            logger.error("the workers' states were not stored: %s", error)


def _identities(layout: Layout) -> dict[str, list[str]]:
    return {name: identities(layout.fleet.models[name]) for name in layout.names}


def _engine_key(model: ModelSettings) -> str:
    return model.model_dump_json(include={"name", "model", "engine", "loras"})
