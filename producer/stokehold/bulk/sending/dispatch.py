"""Sends a task and gets its result, however often the fleet is away or full, or Redis is wiped."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace

from stokehold.bulk.interrupts import shield
from stokehold.listener import Mailbox
from stokehold.session import Session
from stokehold_core.celery.messages import JobOptions
from stokehold_core.jobs.errors import QueueFull, StokeholdError, Unavailable, UnknownJob, UnknownModel
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import RowsResult

_RESULT_SECONDS = 600  # how long the results of a killed runner stay in Redis
_PAUSE_SECONDS = 0.25
_CLOSE_SECONDS = 5  # the most that a stopping run waits for Redis


class Dispatcher:
    def __init__(self, session: Session, tenant: str | None, run: str | None = None) -> None:
        """`run` marks its tasks, so that `stokehold jobs` and `cancel` can tell them from other runs'."""
        self.obstacle: str | None = None  # why the latest submit did not go through
        self._session = session
        self._options = JobOptions(priority="bulk", tenant=tenant, run=run, result_seconds=_RESULT_SECONDS)
        self._submitting: set[asyncio.Task[Mailbox]] = set()
        self._out: dict[str, Mailbox] = {}  # every job that Redis may hold for us
        self._read: list[str] = []

    async def answer(self, model: str, request: RowsRequest) -> RowsResult:
        """Raises the task's own error, or InvalidRequest if it is too large to send."""
        nonce, is_repeat = secrets.token_hex(16), False  # a submit that seemed to fail may have been stored
        while True:
            submit = asyncio.create_task(self._submit(model, request, nonce))
            self._submitting.add(submit)
            submit.add_done_callback(self._submitting.discard)
            try:
                # Shielded, so that `close` learns the id of a job that is on its way.
                job_id = (await shield(submit)).job_id
            except (QueueFull, Unavailable, UnknownModel) as error:
                self.obstacle = str(error)
                is_repeat = is_repeat or isinstance(error, Unavailable)
                await asyncio.sleep(max(_PAUSE_SECONDS, getattr(error, "retry_after", 0)))
                continue
            if is_repeat:  # it may have ended while nobody listened for it
                self._out[job_id].doubt()
            self.obstacle = None
            try:
                return RowsResult.model_validate(await self._session.result(job_id))
            except UnknownJob:  # Redis was wiped
                del self._out[job_id]
                nonce = secrets.token_hex(16)
            finally:
                if job_id in self._out and self._out[job_id].outcome:
                    self._out[job_id].outcome = None
                    self._read.append(job_id)

    async def _submit(self, model: str, request: RowsRequest, nonce: str) -> Mailbox:
        mailbox = await self._session.submit(model, request, replace(self._options, nonce=nonce))
        self._out[mailbox.job_id] = mailbox
        return mailbox

    async def free_read(self) -> None:
        """Remove the results that we have read from Redis. If that fails, they expire there."""
        job_ids, self._read = self._read, []
        if job_ids:
            with suppress(StokeholdError):
                await self._session.store.forget(job_ids)
            for job_id in job_ids:
                del self._out[job_id]

    def recheck(self) -> None:
        """Look our jobs up again. A job that was lost in a wipe of Redis sends no notification."""
        for mailbox in self._out.values():
            mailbox.doubt()

    async def close(self) -> None:
        with suppress(StokeholdError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await asyncio.gather(*self._submitting, return_exceptions=True)
                if self._out:
                    await self._session.store.forget(list(self._out))
