"""Hearing the notifications that scripts publish for watchers."""

import asyncio
from collections.abc import Callable
from typing import Any

from redis.asyncio import Redis

from stokehold_core.connection import cancellable, text, translating
from stokehold_core.coroutines import first_to_end
from stokehold_core.store.keys import key

OnHeard = Callable[[str, bytes | None], None]  # a watcher, and its message; None once it is subscribed

_PING_SECONDS = 5


class Subscriptions:
    """Any number of watchers, who come and go, on one connection. It lasts until that breaks."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._commands: asyncio.Queue[tuple[str, str]] = asyncio.Queue()

    def add(self, watcher: str) -> None:
        self._commands.put_nowait(("SUBSCRIBE", key("client", watcher)))

    def remove(self, watcher: str) -> None:
        self._commands.put_nowait(("UNSUBSCRIBE", key("client", watcher)))

    @translating
    async def listen(self, on_heard: OnHeard) -> None:
        connection: Any = await self._redis.connection_pool.get_connection()
        try:
            await first_to_end(_hear(connection, on_heard), self._send(connection))
        finally:
            await connection.disconnect(nowait=True)
            await self._redis.connection_pool.release(connection)

    async def _send(self, connection: Any) -> None:
        # A command on a broken connection would open a new one, without the earlier subscriptions.
        while (command := await self._commands.get()) and connection.is_connected:
            with cancellable():
                await connection.send_command(*command, check_health=False)


async def _hear(connection: Any, on_heard: OnHeard) -> None:
    """Until the connection breaks."""
    pinged, task, prefix = False, asyncio.current_task(), key("client", "")
    while task and not task.cancelling():  # see `cancellable`
        frame = await connection.read_response(timeout=_PING_SECONDS, disconnect_on_error=False)
        if frame is None and pinged:
            raise TimeoutError("it stopped answering")
        pinged = frame is None
        if pinged:
            await connection.send_command("PING", check_health=False)
        elif frame[0] in (b"message", b"subscribe"):
            on_heard(text(frame[1]).removeprefix(prefix), frame[2] if frame[0] == b"message" else None)
