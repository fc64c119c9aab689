"""Gives a client the right session, on whichever thread, loop or forked process it is used."""

import asyncio
import os
import weakref
from pathlib import Path

from stokehold.address import Address
from stokehold.session import Session


class Link:
    def __init__(self, url: str | None, data_dir: Path | None = None, api_key: str | None = None) -> None:
        self._address = Address(url, data_dir, api_key)
        self.is_named = self._address.is_named
        # A parent's sessions stay here after a fork, so that they are never closed from the child.
        self._sessions: dict[tuple[int, asyncio.AbstractEventLoop], Session] = {}
        weakref.finalize(self, _close_abandoned, self._sessions).atexit = False

    @property
    def url(self) -> str:
        return self._address.url

    def session(self) -> Session:
        place = (os.getpid(), asyncio.get_running_loop())
        if place not in self._sessions:
            for ended in [other for other in list(self._sessions) if other[1].is_closed()]:
                self._sessions.pop(ended, None)
            self._sessions[place] = self._address.open_session()
        return self._sessions[place]

    async def close(self) -> None:
        if session := self._sessions.pop((os.getpid(), asyncio.get_running_loop()), None):
            await session.close()


def _close_abandoned(sessions: dict[tuple[int, asyncio.AbstractEventLoop], Session]) -> None:
    for (pid, loop), session in sessions.items():
        if pid == os.getpid() and loop.is_running():
            asyncio.run_coroutine_threadsafe(session.close(), loop)
