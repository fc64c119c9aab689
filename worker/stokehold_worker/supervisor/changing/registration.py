"""Which models take jobs while a supervisor's fleet changes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from stokehold_core.jobs.errors import StokeholdError, StoreError, Unavailable
from stokehold_core.services.reloading import Change, Reloader
from stokehold_core.services.upkeep import register
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes
from stokehold_worker.supervisor.changing.joining import Joiner
from stokehold_worker.supervisor.changing.plan import Layout
from stokehold_worker.supervisor.replica import Replica

_POLL_SECONDS = 0.2
_CLIENT_CACHE_SECONDS = 5.5  # a client may go on sending to a name's old owner for nearly this long


def _owners(fleet: Fleet) -> dict[str, str]:
    return {name: model.name for model in fleet.models.values() for name in (model.name, *model.aliases)}


class Registrar:
    def __init__(
        self,
        layout: Layout,
        store: Store,
        replicas: list[Replica],
        reloader: Reloader,
        report: Callable[[], Awaitable[None]],
    ) -> None:
        self._fleet = layout.fleet
        self.layout = layout  # where the supervisor is, or is heading
        self._store, self._replicas, self._reloader, self._report = store, replicas, reloader, report
        self._removed: set[str] = set()

    @property
    def registered(self) -> Fleet:
        """What upkeep keeps registered. A supervisor that joins leaves that to the one with the file."""
        return Fleet() if isinstance(self._reloader, Joiner) else self._fleet

    async def prepare(self, layout: Layout) -> None:
        """New models take jobs at once. Their aliases follow on `commit`, when they have loaded."""
        self._removed = (self._removed | set(self.layout.names)) - set(layout.names)
        self.layout = layout
        added = {
            name: model.model_copy(update={"aliases": []}) for name, model in layout.fleet.models.items()
        }
        self._fleet = self._fleet.model_copy(update={"models": added | self._fleet.models})
        await self._register()

    async def commit(self) -> None:
        was, now = _owners(self._fleet), _owners(self.layout.fleet)
        self._fleet = self.layout.fleet
        await self._register()
        if any(was.get(name) in self._removed for name in now):
            await asyncio.sleep(_CLIENT_CACHE_SECONDS)  # or a job sent by that name would be refused

    async def wait_for_last_jobs(self, name: str, change: Change, gives_up: Callable[[], bool]) -> None:
        """The last supervisor of a removed model refuses its new jobs, and answers those that it has."""
        await self.commit()
        told: str | None = None
        while not gives_up() and any(r.model.name == name and not r.failed for r in self._replicas):
            with suppress(Unavailable):
                if await self._is_served_elsewhere(name):
                    return
                left, _ = await Processes(self._store).close_model(name)
                if not left:
                    return
                if (hold := await self._hold_on(name)) != told:
                    change.note(f"{name} takes no new jobs, and has {left} to answer before it stops{hold}")
                    told = hold
            await asyncio.sleep(_POLL_SECONDS)

    async def _hold_on(self, name: str) -> str:
        """The end of a sentence, if something keeps a model's jobs from running."""
        for model in await self._store.survey(name):
            if model.paused:
                return f", but it is paused: `stokehold resume {name}`, or cancel them"
            if model.workers and all(worker.state == "paused" for worker in model.workers):
                return ", but all its workers are drained or paused: resume one, or cancel them"
        return ""

    async def is_drained(self, replica: Replica) -> bool:
        with suppress(Unavailable):
            return await Processes(self._store).is_drained(replica.model.name, replica.name)
        return False

    async def set_drained(self, replica: Replica, drained: bool) -> None:
        """Before its first start. Its name may have just been a drained worker's."""
        await self._report()
        with suppress(StokeholdError):  # `status` then shows that it is ready
            await self._store.set_paused(replica.name, drained)

    async def forget_removed(self, change: Change) -> None:
        """Once their workers are gone. A job that is left is never cancelled here."""
        removed, self._removed = self._removed, set()
        for name in sorted(removed):
            try:
                await self._forget(name, change)
            except StokeholdError as error:
                change.note(f"{name} is still listed ({error}); `stokehold remove {name}` ends that")

    async def _forget(self, name: str, change: Change) -> None:
        if await self._is_served_elsewhere(name):
            change.note(f"{name} is left to other supervisors")
        elif left := sum(await Processes(self._store).close_model(name)):
            change.note(
                f"{name} takes no new jobs, and {left} still wait: they run if it is added again, "
                f"and `stokehold remove {name}` cancels them"
            )
        else:
            await self._store.remove(name)
            change.note(f"{name} is removed")

    async def _is_served_elsewhere(self, name: str) -> bool:
        await self._report()  # so that workers which have just stopped are not counted
        return any(name in other.serves for other in await self._reloader.others())

    async def _register(self) -> None:
        with suppress(Unavailable, StoreError):  # upkeep repeats it
            await register(self._store, self.registered)
