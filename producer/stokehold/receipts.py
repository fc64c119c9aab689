"""Tells the fleet which results this process has read, and which it waits for.

A Redis that is short of memory drops the former, and lets the latter pass the jobs that it holds back.
"""

import asyncio
import atexit
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import islice
from weakref import WeakSet

from stokehold_core.jobs.errors import StokeholdError, Unavailable

MAX_IDS = 1000  # in one list of a call

_GATHER_SECONDS = 0.1
_ASK_SECONDS = 2  # between calls that only name awaited jobs, while none is held back
_AWAITED_SECONDS = 16  # a caller that goes on waiting says so again, each time that it polls
_CLOSE_SECONDS = 1


class Receipts:
    """One that is lost does no harm: its result stays until it expires."""

    def __init__(self, send: Callable[[Sequence[str], Sequence[str]], Awaitable[bool]]) -> None:
        self._send = send
        self._read: list[str] = []
        self._awaited: dict[str, float] = {}  # until when
        self._task: asyncio.Task[None] | None = None
        self._pid = os.getpid()

    def on_waiting(self, job_id: str) -> None:
        self._awaited[job_id] = time.monotonic() + _AWAITED_SECONDS
        self._start()

    def on_read(self, job_id: str) -> None:
        self._awaited.pop(job_id, None)
        self._read.append(job_id)
        self._start()

    async def close(self) -> None:
        if self._task:
            await asyncio.sleep(0)  # a task that has not begun would skip its last call
            self._task.cancel()
            await asyncio.wait([self._task])

    def close_from_another_thread(self) -> None:
        if self._read and self._task and self._pid == os.getpid() and self._task.get_loop().is_running():
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self.close(), self._task.get_loop()).result(_CLOSE_SECONDS)

    def _start(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_sending())
            _sending.add(self)

    async def _keep_sending(self) -> None:
        ask_at = time.monotonic() + _ASK_SECONDS
        try:
            while self._read or self._awaited:
                # Those read during the pause go next time. By then a job that is forgotten at once has gone.
                due = len(self._read)
                await asyncio.sleep(_GATHER_SECONDS)
                if due or time.monotonic() >= ask_at:
                    ask_at = time.monotonic() + (0 if await self._flush(due) else _ASK_SECONDS)
        except asyncio.CancelledError:  # by `close`, or because the loop ends
            if self._read:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._flush(len(self._read)), _CLOSE_SECONDS)
            raise

    async def _flush(self, count: int) -> bool:
        """Send the first `count` of those read. Returns whether the fleet holds any jobs back."""
        now, holds_back = time.monotonic(), False
        self._awaited = {id: until for id, until in self._awaited.items() if until > now}
        for start in range(0, max(1, count), MAX_IDS):
            read = self._read[: min(MAX_IDS, count - start)]
            try:
                holds_back = await self._send(read, list(islice(self._awaited, MAX_IDS)))
            except Unavailable:
                break
            except StokeholdError:  # such as a revoked key; trying again would not help
                pass
            del self._read[: len(read)]
        return holds_back


_sending: WeakSet[Receipts] = WeakSet()


@atexit.register
def _close_all() -> None:
    """For a script that never closes its blocking client."""
    for receipts in list(_sending):
        receipts.close_from_another_thread()
