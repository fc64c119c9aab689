"""Notifications about jobs, on one connection however many callers wait."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import orjson

from stokehold_core.coroutines import cancel
from stokehold_core.jobs.errors import StokeholdError, Unavailable
from stokehold_core.store.records import Snapshot

_RECONNECT_SECONDS = 0.25
_POLL_SECONDS = 15  # in case a notification was missed; a broken connection is noticed without it


class Mailbox:
    """What this process knows of one job. Where it may have missed a notification, it reads the store."""

    def __init__(self, job_id: str, *, is_new: bool) -> None:
        self.job_id = job_id
        self.outcome: dict[str, Any] | None = None
        self.attempt = ""
        self.deltas: list[dict[str, Any]] = []  # of that attempt, from its first
        self._outcome_stale = self._deltas_stale = not is_new  # the store may know more
        self._reads_under_way = 0
        self._changed = asyncio.Event()

    @property
    def has_all_deltas(self) -> bool:
        return not (self._deltas_stale or self._reads_under_way)

    async def next_change(self, read: Callable[..., Awaitable[Snapshot]], *, with_deltas: bool) -> None:
        """Read the store if it may know more, and else wait for a notification."""
        if not (self._outcome_stale or (with_deltas and self._deltas_stale)):
            poll = asyncio.get_running_loop().call_later(_POLL_SECONDS * random.uniform(0.5, 1), self.doubt)
            try:
                await self._changed.wait()
            finally:
                poll.cancel()
            return
        # Cleared before the read, so that a doubt that comes during it is kept.
        self._outcome_stale = False
        if with_deltas:
            self._deltas_stale = False
        self._reads_under_way += 1
        try:
            self.update(await read(self.job_id, with_deltas=with_deltas), with_deltas=with_deltas)
        except BaseException as error:
            self.doubt()
            if not isinstance(error, Unavailable):
                raise
        finally:
            self._reads_under_way -= 1

    def doubt(self) -> None:
        """A notification may have been missed."""
        self._outcome_stale = self._deltas_stale = True
        self._wake()

    def add_deltas(self, attempt: str, start: int, deltas: list[dict[str, Any]]) -> None:
        if attempt > self.attempt and not self.outcome:  # names of attempts sort by time
            self.attempt, self.deltas = attempt, []
        if attempt == self.attempt:
            if start > len(self.deltas):
                self._deltas_stale = True
            else:
                self.deltas += deltas[len(self.deltas) - start :]
        self._wake()

    def end(self, attempt: str, outcome: dict[str, Any] | None) -> None:
        if attempt != self.attempt:
            self.attempt, self.deltas = attempt, []
        self.outcome = self.outcome or outcome
        self._outcome_stale = self.outcome is None
        self._wake()

    def update(self, snapshot: Snapshot, *, with_deltas: bool) -> None:
        attempt = snapshot.record.get("attempt", "")
        if snapshot.outcome:
            # Its last deltas may not have been heard of, so only the store's are known to be complete.
            self.end(attempt, snapshot.outcome)
            self.deltas, self._deltas_stale = snapshot.deltas, not with_deltas
        else:
            self.add_deltas(attempt, 0, snapshot.deltas)

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


class Listener:
    """Fills the mailboxes that someone still holds. Notifications for the others are dropped."""

    def __init__(self, listen: Callable[..., Awaitable[None]]) -> None:
        self.name = secrets.token_hex(8)
        self._listen_to_store = listen
        self._mailboxes: WeakValueDictionary[str, Mailbox] = WeakValueDictionary()
        self._task: asyncio.Task[None] | None = None

    def mailbox(self, job_id: str, *, is_new: bool = False) -> Mailbox:
        if self._task is None:
            self._task = asyncio.create_task(self._listen())
        mailbox = self._mailboxes.get(job_id)
        if mailbox is None:
            mailbox = self._mailboxes[job_id] = Mailbox(job_id, is_new=is_new)
        return mailbox

    async def close(self) -> None:
        await cancel(self._task)

    async def _listen(self) -> None:
        while True:
            with suppress(StokeholdError):
                await self._listen_to_store(self.name, self._doubt_all, self._on_message)
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _doubt_all(self) -> None:
        for mailbox in list(self._mailboxes.values()):
            mailbox.doubt()

    def _on_message(self, message: bytes) -> None:
        try:
            notifications = orjson.loads(message)
        except orjson.JSONDecodeError:  # one job's text is not valid, and the others must still be heard of
            self._doubt_all()
            return
        for kind, job_id, *details in notifications:
            if mailbox := self._mailboxes.get(job_id):
                if kind == "deltas":
                    mailbox.add_deltas(*details)
                elif kind == "end":
                    mailbox.end(*details)
