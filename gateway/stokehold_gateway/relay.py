"""Passes notifications on to the clients that listen over HTTP, from one connection to Redis for them all."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stokehold.remote.connection import SUBSCRIBED
from stokehold_core.connection import connect_async
from stokehold_core.coroutines import cancel, wait_at_most
from stokehold_core.jobs.errors import StokeholdError, Unavailable
from stokehold_core.store.subscriptions import Subscriptions

_INBOX_BYTES = 2**24  # a client that falls further behind is dropped, and then reads what it missed


class Inbox:
    """The notifications that one client has yet to be sent."""

    def __init__(self) -> None:
        self.is_open = True
        self._messages: list[bytes] = []
        self._size = 0
        self._changed = asyncio.Event()

    def put(self, message: bytes) -> None:
        self._size += len(message)
        if self._size > _INBOX_BYTES:
            self.close()
        if self.is_open:
            self._messages.append(message)
            self._changed.set()

    def close(self) -> None:
        self.is_open = False
        self._changed.set()

    async def take(self, timeout: float) -> list[bytes]:
        await wait_at_most(timeout, self._changed)
        self._changed.clear()
        messages, self._messages, self._size = self._messages, [], 0
        return messages


class Relay:
    def __init__(self, redis_url: str) -> None:
        self._redis = connect_async(redis_url)  # its own, since a subscription keeps a connection
        self._inboxes: dict[str, Inbox] = {}  # by watcher
        self._task: asyncio.Task[None] | None = None
        self._is_stopping = False

    @contextmanager
    def inbox(self, watcher: str) -> Iterator[Inbox]:
        """Its first message says that nothing is missed from then on. It closes if Redis goes away."""
        if self._is_stopping:
            raise Unavailable("the gateway is stopping")
        if self._task is None:
            self._subscriptions = Subscriptions(self._redis)
            self._task = asyncio.create_task(self._relay(self._subscriptions))
        if earlier := self._inboxes.get(watcher):  # its client has given that connection up
            earlier.close()
        inbox = self._inboxes[watcher] = Inbox()
        self._subscriptions.add(watcher)
        try:
            yield inbox
        finally:
            if self._inboxes.get(watcher) is inbox:
                del self._inboxes[watcher]
                self._subscriptions.remove(watcher)

    def stop(self) -> None:
        """Send the clients elsewhere. Their streams never end by themselves, and would hold up a stop."""
        self._is_stopping = True
        self._close_inboxes()

    async def close(self) -> None:
        await cancel(self._task)

    async def _relay(self, subscriptions: Subscriptions) -> None:
        try:
            with suppress(StokeholdError):
                await subscriptions.listen(self._deliver)
        finally:
            self._task = None
            self._close_inboxes()

    def _deliver(self, watcher: str, message: bytes | None) -> None:
        if inbox := self._inboxes.get(watcher):
            inbox.put(message or SUBSCRIBED)

    def _close_inboxes(self) -> None:
        while self._inboxes:
            self._inboxes.popitem()[1].close()
