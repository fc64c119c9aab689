"""Where a client finds its fleet, and its session on each thread, loop or forked process that uses it."""

import asyncio
import os
import weakref
from contextlib import suppress
from pathlib import Path

from stokehold.direct import RedisSession
from stokehold.session import Session
from stokehold_core.connection import find_redis_url
from stokehold_core.jobs.errors import InvalidRequest, Unavailable


class Link:
    """The URL given, else STOKEHOLD_URL, else STOKEHOLD_REDIS_URL, else that of the stack which `up` runs."""

    def __init__(self, url: str | None, data_dir: Path | None = None, api_key: str | None = None) -> None:
        self._url = url or os.environ.get("STOKEHOLD_URL") or os.environ.get("STOKEHOLD_REDIS_URL")
        self._data_dir = data_dir
        self.is_named = bool(self._url)  # not just found in the data folder
        self._is_gateway = (self._url or "").lower().startswith(("http://", "https://"))
        if api_key and not self._is_gateway:
            raise InvalidRequest("api_key is for a gateway: give its https:// URL too, or set STOKEHOLD_URL")
        # A gateway on this machine reads the same variable, in which it may have several keys.
        self._api_key = api_key or os.environ.get("STOKEHOLD_API_KEY", "").partition(",")[0].strip()
        with suppress(Unavailable):  # a run may start its own stack, so only a job needs this one
            self._url = self.url
        # A parent's sessions stay here after a fork, so that they are never closed from the child.
        self._sessions: dict[tuple[int, asyncio.AbstractEventLoop], Session] = {}
        weakref.finalize(self, _close_abandoned, self._sessions).atexit = False

    @property
    def url(self) -> str:
        self._url = find_redis_url(self._url, self._data_dir)
        return self._url

    @property
    def has_url(self) -> bool:
        return bool(self._url)

    def open_session(self) -> Session:
        if not self._is_gateway:
            return RedisSession(self.url)
        from stokehold.remote.session import GatewaySession  # here, because importing aiohttp is slow

        return GatewaySession(self.url, self._api_key)

    def session(self) -> Session:
        place = (os.getpid(), asyncio.get_running_loop())
        if place not in self._sessions:
            for ended in [other for other in list(self._sessions) if other[1].is_closed()]:
                self._sessions.pop(ended, None)
            self._sessions[place] = self.open_session()
        return self._sessions[place]

    async def close(self) -> None:
        if session := self._sessions.pop((os.getpid(), asyncio.get_running_loop()), None):
            await session.close()


def _close_abandoned(sessions: dict[tuple[int, asyncio.AbstractEventLoop], Session]) -> None:
    for (pid, loop), session in sessions.items():
        if pid == os.getpid() and loop.is_running():
            asyncio.run_coroutine_threadsafe(session.close(), loop)
