"""Frees the jobs of calls that are over, so that a day of replies does not sit in Redis."""

import asyncio
from contextlib import suppress

from stokehold_core.coroutines import cancel
from stokehold_core.jobs.errors import Unavailable
from stokehold_core.store import Store

_GATHER_SECONDS = 0.02  # longer saves round trips; shorter stops an abandoned job sooner
_RETRY_SECONDS = 0.5
_MAX_JOBS = 500  # in one script, so that Redis answers others in between


class Sweeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._job_ids: list[str] = []
        self._task: asyncio.Task[None] | None = None

    def forget(self, job_id: str) -> None:
        """Drop the job soon, cancelling it if it has not ended. One that failed stays, for operators."""
        self._job_ids.append(job_id)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._sweep_soon())

    async def close(self) -> None:
        await cancel(self._task)
        with suppress(Unavailable):
            while self._job_ids:
                await self._sweep()

    async def _sweep_soon(self) -> None:
        while self._job_ids:
            if len(self._job_ids) < _MAX_JOBS:
                await asyncio.sleep(_GATHER_SECONDS)
            try:
                await self._sweep()
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _sweep(self) -> None:
        job_ids = self._job_ids[:_MAX_JOBS]
        await self._store.forget(job_ids, keep_failed=True)
        del self._job_ids[: len(job_ids)]
