"""Has a supervisor or gateway read its fleet file again, on SIGHUP or when `stokehold apply` asks.

Redis never says what to load or which file to open. A request only proves that its sender has the same
file as the one that this process was given, or as the one that is proposed in its private data folder.
A supervisor that has joined another has no file: see `supervisor/changing/joining.py` in the worker.
"""

import asyncio
import hmac
import logging
import os
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from stokehold_core.jobs.errors import StokeholdError, StoreError, Unavailable
from stokehold_core.settings.differences import differences
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import PROPOSAL_FILE, FleetFile, file_digest, proof
from stokehold_core.store import Store
from stokehold_core.store.processes import Action, Answer, Kind, Processes, ProcessStatus, ReloadRequest

logger = logging.getLogger(__name__)

_CHECK_IN_SECONDS = 0.5
_LEAVE_SECONDS = 2
_ANSWERS_KEPT = 4


@dataclass(eq=False)
class Change:
    """One move to a new fleet."""

    fleet: Fleet
    steps: list[str] = field(default_factory=list)
    still_failing: list[str] = field(default_factory=list)  # such as models that had failed, and did so again
    superseded: bool = False  # a change to another fleet waits, so this one should give up

    def note(self, step: str) -> None:
        logger.info("%s", step)
        self.steps.append(step)


class Reloadable(Protocol):
    kind: Kind

    def serves(self) -> dict[str, list[str]]:
        """The names that it keeps workers for, and what identifies each one's model."""

    async def plan(self, fleet: Fleet) -> list[str]:
        """What `change` would do. Raises InvalidRequest for a fleet that it cannot take."""

    async def change(self, change: Change) -> None:
        """Raises a StokeholdError if it has kept its fleet, or gone back to it."""


def proves(request: ReloadRequest, digest: bytes | None) -> bool:
    if not digest:
        return False
    return hmac.compare_digest(
        proof(digest, request.action, request.challenge).encode(), request.proof.encode()
    )


class Reloader:
    def __init__(self, target: Reloadable, file: FleetFile, store: Store, data_dir: Path) -> None:
        self.name = f"{target.kind}.{os.getpid()}@{socket.gethostname()}"
        self._target, self._file, self._data_dir = target, file, data_dir
        self._processes = Processes(store)
        self._challenge = secrets.token_hex(16)
        self._answers: dict[str, Answer] = {}
        self._changes: dict[str, Change] = {}  # under way or waiting, by request
        self._one_at_a_time = asyncio.Lock()
        self._is_written_down = True
        self._last_planned: FleetFile | None = None
        self._check_ins = 0

    async def run(self) -> None:
        """Until cancelled, through any outage of Redis."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.TaskGroup() as self._tasks:
                loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.create_task(self._on_sighup()))
                while True:
                    with suppress(Unavailable, StoreError):  # upkeep reports these
                        request = await self._check_in()
                        if request and request.challenge == self._challenge:
                            self._challenge = secrets.token_hex(16)
                            self._answer(request.id, Answer(state="working"))
                            self._tasks.create_task(self._on_request(request))
                    await asyncio.sleep(_CHECK_IN_SECONDS / (10 if self._is_working() else 1))
        finally:
            loop.add_signal_handler(signal.SIGHUP, lambda: None)  # by default it would end a drain

    async def leave(self) -> None:
        with suppress(Unavailable, StoreError, TimeoutError):
            async with asyncio.timeout(_LEAVE_SECONDS):
                await self._processes.leave(self.name)

    async def others(self) -> list[ProcessStatus]:
        """This process reports first, so of two that ask at once, one sees the other's latest state."""
        await self._check_in()
        return [status for name, status in (await self._processes.running()).items() if name != self.name]

    def _is_working(self) -> bool:
        return any(answer.state == "working" for answer in self._answers.values())

    async def _check_in(self) -> ReloadRequest | None:
        self._check_ins += 1
        return await self._processes.check_in(self._status())

    def _status(self) -> ProcessStatus:
        progress = {id: Answer(state="working", steps=change.steps) for id, change in self._changes.items()}
        return ProcessStatus(
            name=self.name,
            kind=self._target.kind,
            source=self._file.source,
            version=self._file.version,
            serves=self._target.serves(),
            challenge=self._challenge,
            answers=self._answers | progress,
            check_ins=self._check_ins,
        )

    def _answer(self, id: str, answer: Answer) -> None:
        self._answers.pop(id, None)
        self._answers = dict([*self._answers.items(), (id, answer)][-_ANSWERS_KEPT:])

    async def _on_sighup(self) -> None:
        await self._reload(secrets.token_hex(4), partial(FleetFile.read, self._file.source), "apply")

    async def _on_request(self, request: ReloadRequest) -> None:
        if read := await self._proven(request):
            answer = await self._reload(request.id, read, request.action)
        else:
            answer = Answer(state="other file")
        self._answer(request.id, answer)

    async def _proven(self, request: ReloadRequest) -> Callable[[], FleetFile] | None:
        """How to read the file that the request's sender has, if this process has it too."""
        sources = [self._file.source]
        with suppress(OSError):
            sources.append((self._data_dir / PROPOSAL_FILE).read_text())
        for source in sources:
            if proves(request, await asyncio.to_thread(file_digest, source)):
                return partial(FleetFile.read, source)
        return None

    async def _reload(self, id: str, read: Callable[[], FleetFile], action: Action) -> Answer:
        try:
            file = await asyncio.to_thread(read)
            if action == "take keys":
                file = self._file.with_tenants(file.fleet.gateway.tenants)
            steps = await self._target.plan(file.fleet)
        except Exception as error:  # whatever a file holds, it must not end a running process
            logger.error(
                "the fleet is left as it is: %s", error, exc_info=not isinstance(error, StokeholdError)
            )
            return Answer(state="refused", cause=str(error))
        if any(earlier.fleet != file.fleet for earlier in self._changes.values()):
            steps = ["give up the change that is under way", *steps]
        if action == "plan":
            self._last_planned = file
            return self._planned(self._file.fleet, file.fleet, steps)
        for earlier in self._changes.values():
            earlier.superseded |= earlier.fleet != file.fleet
        self._changes[id] = change = Change(file.fleet)
        try:
            async with self._one_at_a_time:
                await self._apply(file, change)
        except (StokeholdError, OSError) as error:
            logger.error("%s was not applied: %s", file.source, error)
            return Answer(state="failed", steps=change.steps, cause=str(error))
        finally:
            del self._changes[id]
        return Answer(state="done", steps=change.steps, cause="\n".join(dict.fromkeys(change.still_failing)))

    def _planned(self, old: Fleet, new: Fleet, steps: list[str]) -> Answer:
        return Answer(
            state="planned",
            settings=differences(old, new),
            steps=steps if self._is_written_down else [*steps, "write down its fleet, for a restart"],
            has_new_keys=self._target.kind == "gateway" and old.gateway.tenants != new.gateway.tenants,
        )

    async def _apply(self, file: FleetFile, change: Change) -> None:
        for line in differences(self._file.fleet, file.fleet):
            logger.info("%s", line)
        await self._target.change(change)
        self._file, self._is_written_down = file, True
        try:
            file.keep_for_restart()
        except OSError as error:  # the other processes must still get the change
            self._is_written_down = False
            logger.error("a restart would undo the change: %s", error)
            change.still_failing.append(
                f"a restart would undo it ({error.strerror}): mend that, and apply it again"
            )
        logger.info("%s is applied", file.source)
