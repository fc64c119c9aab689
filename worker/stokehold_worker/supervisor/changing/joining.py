"""How a supervisor with no fleet file gets its models from one that has the file.

Whoever submits jobs may hold the Redis URL. So the models pass through Redis sealed, with a key that only
supervisors have and that never goes there: others can neither read them nor choose what is loaded.
"""

import asyncio
import base64
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from stokehold_core.jobs.errors import InvalidRequest, StoreError, Unavailable
from stokehold_core.services.reloading import Reloadable, Reloader, proves
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import KEY_VARIABLE, FleetFile
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes, ProcessStatus, ReloadRequest

logger = logging.getLogger(__name__)

_MIN_KEY_LENGTH = 32
_LOOK_SECONDS = 1
_QUIET_LOOKS = 3  # with no change under way anywhere, which shows that no `apply` is about to ask


class Offer(FleetFile, frozen=True):
    """A fleet file with its models alone."""

    sealed_at: float
    is_applied: bool  # or else `apply` has only proposed it


class FleetKey:
    def __init__(self) -> None:
        if len(secret := os.environ.get(KEY_VARIABLE, "")) < _MIN_KEY_LENGTH:
            raise InvalidRequest(
                f"{KEY_VARIABLE} must have at least {_MIN_KEY_LENGTH} characters: try `openssl rand -hex 32`"
            )
        self._cipher = Fernet(base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(secret)).digest()))

    def seal(self, file: FleetFile, *, is_applied: bool) -> str:
        parts = dict(file) | {"fleet": Fleet(models=file.fleet.models)}
        offer = Offer(**parts, sealed_at=time.time(), is_applied=is_applied)
        return self._cipher.encrypt(offer.model_dump_json().encode()).decode()

    def offers(self, running: Iterable[ProcessStatus]) -> list[Offer]:
        """Those that this key opens, newest first."""
        offers = []
        for sealed in (sealed for status in running for sealed in status.offers):
            with suppress(InvalidToken, ValueError):
                offers.append(Offer.model_validate_json(self._cipher.decrypt(sealed)))
        return sorted(offers, key=lambda offer: -offer.sealed_at)

    def applied(self, running: Iterable[ProcessStatus]) -> Offer | None:
        return next((offer for offer in self.offers(running) if offer.is_applied), None)


async def wait_for_offer(store: Store) -> Offer:
    key, told = FleetKey(), ""
    while True:
        try:
            running = (await Processes(store).running()).values()
            if offer := key.applied(running):
                return offer
            if any(status.offers for status in running):
                raise InvalidRequest(f"{KEY_VARIABLE} is not the key of the fleet on this Redis")
            reason = f"no supervisor with a fleet file and {KEY_VARIABLE} is running"
        except Unavailable as error:
            reason = str(error)
        if reason != told:
            logger.warning("%s; waiting to join", told := reason)
        await asyncio.sleep(_LOOK_SECONDS)


class Offerer(Reloader):
    """Offers the fleet that it runs, and the one that it was last asked to plan."""

    def __init__(self, target: Reloadable, file: FleetFile, store: Store, data_dir: Path) -> None:
        super().__init__(target, file, store, data_dir)
        self._key = FleetKey()
        self._sealed: dict[bool, tuple[FleetFile, str]] = {}

    def _status(self) -> ProcessStatus:
        for is_applied, file in ((True, self._file), (False, self._last_planned)):
            if file and (is_applied not in self._sealed or self._sealed[is_applied][0] is not file):
                self._sealed[is_applied] = file, self._key.seal(file, is_applied=is_applied)
        offers = [sealed for _, sealed in self._sealed.values()]
        return super()._status().model_copy(update={"offers": offers})


class Joiner(Reloader):
    """Changes when `apply` asks, or by itself if it has missed a change."""

    def __init__(self, target: Reloadable, offer: Offer, store: Store, data_dir: Path) -> None:
        super().__init__(target, offer, store, data_dir)
        self._key = FleetKey()
        self._seen_until = offer.sealed_at  # so that nobody can bring an old fleet back by repeating it

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._catch_up())
            await super().run()

    def _status(self) -> ProcessStatus:
        return super()._status().model_copy(update={"has_joined": True})

    async def _on_sighup(self) -> None:
        logger.warning("SIGHUP changes nothing, since this supervisor follows the one that has the file")

    async def _proven(self, request: ReloadRequest) -> Callable[[], FleetFile] | None:
        with suppress(Unavailable, StoreError):
            offers = self._key.offers((await self._processes.running()).values())
            if proven := [offer for offer in offers if proves(request, bytes.fromhex(offer.digest))]:
                if request.action == "apply":
                    self._seen_until = max(self._seen_until, offers[0].sealed_at)
                return lambda: proven[0]
        return None

    async def _catch_up(self) -> None:
        """As after a cut of the network, or a restart of the other supervisor on a new file."""
        quiet_looks = 0
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            with suppress(Unavailable, StoreError):
                quiet_looks = await self._look(quiet_looks)

    async def _look(self, quiet_looks: int) -> int:
        running = (await self._processes.running()).values()
        offer = self._key.applied(running)
        if not offer or offer.sealed_at <= self._seen_until or any(one.is_changing for one in running):
            return 0
        behind = [one.name for one in running if one.has_joined and one.version != offer.version]
        if self.name not in behind:
            return 0
        if quiet_looks < _QUIET_LOOKS + behind.index(self.name):  # so that machines roll one at a time
            return quiet_looks + 1
        self._seen_until = offer.sealed_at
        await self._reload("catching up", lambda: offer, "apply")
        return 0


def reloader_for(target: Reloadable, file: FleetFile, store: Store, data_dir: Path) -> Reloader:
    if isinstance(file, Offer):
        return Joiner(target, file, store, data_dir)
    return (Offerer if os.environ.get(KEY_VARIABLE) else Reloader)(target, file, store, data_dir)
