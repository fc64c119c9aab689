"""One event loop's link to the fleet. The clients, the gateway and the bulk runner all work through it.

Waiting and streaming are here. The rest is in `direct` for Redis, and in `remote` for a gateway.
"""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol, Self, TypeVar

from redis.asyncio.retry import Retry
from redis.backoff import ExponentialBackoff

from stokehold.coalescer import Coalescer
from stokehold.listener import Listener, Mailbox
from stokehold.receipts import Receipts
from stokehold.streams import Cursor
from stokehold_core.celery.messages import JobOptions
from stokehold_core.celery.outcomes import result_in
from stokehold_core.jobs.errors import InvalidRequest, ResultTimeout, Unavailable, UnknownModel
from stokehold_core.jobs.listing import Cancellation, JobFilter, JobPage
from stokehold_core.jobs.requests import Request
from stokehold_core.jobs.status import FailedJob, JobStatus, ModelStatus, TenantUsage, UnownedQueue
from stokehold_core.jobs.validation import unknown
from stokehold_core.store.records import Registration, Snapshot
from stokehold_core.store.registry import by_name
from stokehold_core.store.runs import RunProgress
from stokehold_core.store.store import unknown_job

T = TypeVar("T")

_MODELS_FRESH_SECONDS = 5
_RETRY_SECONDS = 3  # long enough for Redis to restart, short enough for a web request
_RETRY = Retry(ExponentialBackoff(cap=0.25, base=0.01), retries=-1, supported_errors=(Unavailable,))


class JobStore(Protocol):
    """The part of `Store` that a gateway offers too."""

    async def models(self) -> list[Registration]: ...
    async def survey(self, *names: str) -> list[ModelStatus]: ...
    async def read(self, jobs: Sequence[tuple[str, bool]], watcher: str) -> list[Snapshot | None]: ...
    async def listen(
        self, watcher: str, on_subscribed: Callable[[], None], on_message: Callable[[bytes], None]
    ) -> None: ...
    async def acknowledge(self, read: Sequence[str], awaited: Sequence[str]) -> bool: ...
    async def cancel(self, job_id: str, call_name: str) -> bool: ...
    async def forget(self, job_ids: Iterable[str]) -> None: ...
    async def failed(self, limit: int) -> list[FailedJob]: ...
    async def usage(self, days: int) -> list[TenantUsage]: ...
    async def unowned_queues(self) -> list[UnownedQueue]: ...
    async def close(self) -> None: ...


class Session(ABC):
    def __init__(self, store: JobStore) -> None:
        self.store = store
        self._listener = Listener(store.listen)
        self._receipts = Receipts(store.acknowledge)
        self._read: Coalescer[tuple[str, bool], Snapshot | None] = Coalescer(
            lambda jobs: self._retrying(lambda: self.store.read(jobs, self._listener.name))
        )
        self._load_models: Coalescer[None, None] = Coalescer(self._reload_models)
        self._models: dict[str, Registration] = {}
        self._models_loaded = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._receipts.close()
        await self._listener.close()
        await self.store.close()

    async def model(self, name: str) -> Registration:
        """The model with this name or alias."""
        if not isinstance(name, str):
            raise InvalidRequest(f"model must be a name, not {type(name).__name__}")
        if name not in self._models or time.monotonic() > self._models_loaded + _MODELS_FRESH_SECONDS:
            await self._load_models(None)
        if name not in self._models:
            names = ", ".join(sorted({model.name for model in self._models.values()}))
            listing = (
                f"models: {names}" if names else "no worker or gateway has registered a model in this Redis"
            )
            raise UnknownModel(f"{unknown('model', name, self._models)} ({listing})")
        return self._models[name]

    async def _reload_models(self, callers: list[None]) -> list[None]:
        models = await self._retrying(self.store.models)
        if models:  # just after Redis is wiped, the old list is the better guess
            self._models = by_name(models)
        self._models_loaded = time.monotonic()
        return callers

    def mailbox(self, job_id: str) -> Mailbox:
        return self._listener.mailbox(job_id)

    async def result(self, job_id: str, timeout: float | None = None) -> dict[str, Any]:
        """The result's JSON, or the job's error. It waits through an outage of Redis."""
        mailbox = self.mailbox(job_id)
        if mailbox.outcome is None and timeout is not None and timeout <= 0:
            mailbox.update(await self.snapshot(job_id), with_deltas=False)
        try:
            async with asyncio.timeout(timeout):
                while mailbox.outcome is None:
                    self._receipts.on_waiting(job_id)
                    await mailbox.next_change(self.snapshot, with_deltas=False)
        except TimeoutError:
            raise ResultTimeout(f"job {job_id} did not end within {timeout} s; it goes on") from None
        self._receipts.on_read(job_id)
        return result_in(mailbox.outcome)

    async def stream(
        self, job_id: str, after: str | None = None, timeout: float | None = None
    ) -> AsyncIterator[list[dict[str, Any]]]:
        """The JSON of the events after the one named, in the groups that they arrive in.

        It ends with the job, raising the job's error if it has one. `timeout` bounds each silence.
        """
        mailbox, cursor = self.mailbox(job_id), Cursor(after)

        def is_ready() -> bool:
            has_more = mailbox.outcome is not None or cursor.is_behind(mailbox.attempt, mailbox.deltas)
            return has_more and mailbox.has_all_deltas

        while True:
            try:
                async with nullcontext() if timeout is None else asyncio.timeout(timeout):
                    while not is_ready():
                        self._receipts.on_waiting(job_id)
                        await mailbox.next_change(self.snapshot, with_deltas=True)
            except TimeoutError:
                raise ResultTimeout(f"job {job_id} sent nothing for {timeout} s; it goes on") from None
            if cursor.is_behind(mailbox.attempt, mailbox.deltas):
                yield cursor.advance(mailbox.attempt, mailbox.deltas)
            elif mailbox.outcome:
                if events := cursor.finish(mailbox.deltas, result_in(mailbox.outcome)):
                    yield events
                self._receipts.on_read(job_id)
                return

    async def snapshot(self, job_id: str, *, with_deltas: bool = False) -> Snapshot:
        snapshot = await self._read((checked_id(job_id), with_deltas))
        if snapshot is None:
            raise unknown_job(job_id)
        return snapshot

    async def cancel(self, job_id: str) -> bool:
        call_name = secrets.token_hex(4)
        return await self._retrying(lambda: self.store.cancel(checked_id(job_id), call_name))

    @abstractmethod
    async def submit(self, model: str, request: Request, options: JobOptions) -> Mailbox:
        """Returns once the job is stored. While its mailbox is held, its notifications are kept."""

    @abstractmethod
    async def replay(self, job_id: str) -> str:
        """Submit a failed job again, and return the new job's id. The old one keeps its outcome."""

    @abstractmethod
    async def status(self, job_id: str) -> JobStatus: ...

    @abstractmethod
    async def jobs(self, filter: JobFilter, limit: int, after: str | None) -> JobPage: ...

    @abstractmethod
    async def cancel_jobs(self, filter: JobFilter, dry_run: bool) -> Cancellation: ...

    @abstractmethod
    async def set_paused(self, name: str, paused: bool) -> bool: ...

    @abstractmethod
    async def remove(self, model: str) -> int:
        """End a model, and tell the canvases of its tasks. Returns how many jobs that cancelled."""

    @abstractmethod
    async def report_run(self, run: RunProgress) -> bool:
        """Tell the fleet page and the autoscaler. Returns whether the run is asked to stop."""

    @abstractmethod
    async def runs(self) -> list[RunProgress]: ...

    @abstractmethod
    async def warnings(self) -> list[str]:
        """What an operator should know of Redis."""

    async def _retrying(self, call: Callable[[], Awaitable[T]]) -> T:
        give_up = time.monotonic() + self._patience()

        async def stop_if_late(error: Exception) -> None:
            if time.monotonic() > give_up:
                raise error

        return await _RETRY.call_with_retry(call, stop_if_late)

    def _patience(self) -> float:
        """For how many seconds a call is tried again."""
        return _RETRY_SECONDS


def checked_id(job_id: str) -> str:
    if not isinstance(job_id, str) or not job_id.isprintable() or not 0 < len(job_id) <= 256:
        raise unknown_job(job_id)
    return job_id
