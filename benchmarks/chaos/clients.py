"""An app that uses Stokehold's client, and writes down all that it sees."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from benchmarks.chaos.checker import Event, Job, Outcome
from benchmarks.chaos.fleet import KILLER_PHRASE
from benchmarks.chaos.workload import Order, repeated
from stokehold import (
    AsyncClient,
    AsyncJob,
    EmbedResult,
    JobCancelled,
    JobExpired,
    JobFailed,
    QueueFull,
    ResultDropped,
    ResultTimeout,
    Unavailable,
    UnknownJob,
)
from stokehold_core.jobs.requests import EmbedRequest
from stokehold_worker.engine.fake import FakeEngine, FakeOptions
from stokehold_worker.engine.interface import Context

T = TypeVar("T")

_ENDINGS = {JobCancelled: "cancelled", JobExpired: "expired", UnknownJob: "unknown", ResultDropped: "dropped"}
_REREAD_AT_ONCE = 1000
_FULL_SECONDS = 1


class App:
    def __init__(self, redis_url: str, gateway_url: str | None = None, api_key: str | None = None) -> None:
        self.jobs: list[Job] = []
        self.refusals = self.refusals_as_full = 0
        self._url = redis_url
        self._client = AsyncClient(gateway_url or redis_url, api_key=api_key)
        self._open: dict[str, Job] = {}
        self._reference = FakeEngine(FakeOptions())

    async def place(self, order: Order, on_accepted: Callable[[], object] = bool) -> None:
        """Submit a job, and wait for its end."""
        handle = await self._until_answered(lambda: self._submit(order))
        job = Job(handle.id, "", time.time(), has_deadline=bool(order.deadline))
        job.expected, job.is_killer = await self._expected(order), KILLER_PHRASE in order.prompt
        self.jobs.append(job)
        self._open[job.id] = job
        on_accepted()
        if order.shape == "stream":
            job.streams.append(await _events(handle, None))
        job.outcomes.append(await _outcome(handle, None))
        job.ended_at = time.time()
        del self._open[job.id]

    async def cancel_newest(self, count: int) -> None:
        jobs = [job for job in self._open.values() if job.cancel is None and not job.is_killer]
        await asyncio.gather(*map(self._cancel, jobs[-count:]))

    async def read_again(self) -> None:
        """As another process would, long after."""
        await self._client.close()
        await self._reread([job for job in self.jobs if job.outcomes], _read_again)

    async def read_the_latest_again(self) -> None:
        await self._reread([job for job in self.jobs if len(job.outcomes) == 1], _read_outcome)

    async def _reread(self, ended: list[Job], read: Callable[[AsyncJob[Any], Job], Awaitable[None]]) -> None:
        async with AsyncClient(self._url) as client:
            for start in range(0, len(ended), _REREAD_AT_ONCE):
                jobs = ended[start : start + _REREAD_AT_ONCE]
                await asyncio.gather(*(read(client.job(job.id), job) for job in jobs))

    def _submit(self, order: Order) -> Awaitable[AsyncJob[Any]]:
        options = {
            name: getattr(order, name) for name in ("tenant", "priority", "deadline", "idempotency_key")
        }
        if order.shape == "embed":
            return self._client.embed(order.model, order.prompt, **options)
        streamed = order.shape == "stream"
        return self._client.generate(
            order.model, order.prompt, max_tokens=order.tokens, stream=streamed, **options
        )

    async def _expected(self, order: Order) -> str:
        if order.shape != "embed":
            return repeated(order.prompt, order.tokens)
        embeddings = await self._reference.embed(EmbedRequest.parse(order.prompt), Context(""))
        return embeddings.vectors.tobytes().hex()

    async def _cancel(self, job: Job) -> None:
        job.cancel = "unanswered"
        cancel = self._client.job(job.id).cancel
        try:
            job.cancel = "won" if await cancel() else "lost"
        except Unavailable:  # it may have won all the same
            if await self._until_answered(cancel):
                job.cancel = "won"

    async def _until_answered(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except Unavailable:
                self.refusals += 1
            except QueueFull:
                self.refusals_as_full += 1
                await asyncio.sleep(_FULL_SECONDS)


async def _read_outcome(handle: AsyncJob[Any], job: Job) -> None:
    job.outcomes.append(await _outcome(handle, 0))


async def _read_again(handle: AsyncJob[Any], job: Job) -> None:
    await _read_outcome(handle, job)
    with suppress(UnknownJob, ResultTimeout):
        job.attempts = (await handle.status()).attempts
        if job.streams and job.outcomes[-1].state != "dropped":
            job.streams.append(await _events(handle, 60))


async def _events(handle: AsyncJob[Any], timeout: float | None) -> list[Event]:
    events: list[Event] = []
    with suppress(JobFailed, *_ENDINGS):
        async for event in handle.stream(timeout=timeout):
            events.append(None if event.type == "reset" else event.text)
    return events


async def _outcome(handle: AsyncJob[Any], timeout: float | None) -> Outcome:
    try:
        result = await handle.result(timeout)
    except JobFailed as error:
        return Outcome(error.code, stamp=str(error))
    except ResultTimeout:
        return Outcome("not ended")
    except tuple(_ENDINGS) as error:
        return Outcome(_ENDINGS[type(error)])
    answer = result.vectors.tobytes().hex() if isinstance(result, EmbedResult) else result.text
    return Outcome("succeeded", answer, (result.model, result.queue_seconds, result.engine_seconds))
