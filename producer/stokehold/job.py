"""Handles on a submitted job."""

from collections.abc import AsyncIterator, Iterator
from typing import Generic, TypeVar, cast

from stokehold.background import blocking
from stokehold.link import Link
from stokehold.listener import Mailbox
from stokehold_core.jobs.results import Result, StreamEvent, parse_result
from stokehold_core.jobs.status import JobStatus

R = TypeVar("R", bound=Result)


class AsyncJob(Generic[R]):
    """A job, as `AsyncClient` returns it. Dropping the handle does not affect the job."""

    def __init__(self, link: Link, job_id: str, mailbox: Mailbox | None = None) -> None:
        self.id = job_id
        self._link = link
        self._mailbox = mailbox  # held so that the job's notifications are kept

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    async def status(self) -> JobStatus:
        """Where the job stands and, if it is queued, why."""
        return await self._link.session().status(self.id)

    async def result(self, timeout: float | None = None) -> R:
        """Wait for the result, or raise the job's error. A timeout does not cancel the job."""
        return cast("R", parse_result(await self._link.session().result(self.id, timeout)))

    async def cancel(self) -> bool:
        """True if this ended the job, False if it had ended already."""
        return await self._link.session().cancel(self.id)

    async def stream(
        self, after: str | None = None, timeout: float | None = None
    ) -> AsyncIterator[StreamEvent]:
        """A generate job's events, from the start or after the event with the id given.

        The iteration ends with the job, and raises the job's error. `timeout` bounds each silence.
        """
        async for events in self._link.session().stream(self.id, after, timeout):
            for event in events:
                yield StreamEvent.model_validate(event)


class Job(Generic[R]):
    """A job, as `Client` returns it: `AsyncJob` with methods that block."""

    def __init__(self, job: AsyncJob[R]) -> None:
        self.id = job.id
        self._job = job

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> JobStatus:
        return blocking(self._job.status)

    def result(self, timeout: float | None = None) -> R:
        return blocking(self._job.result, timeout)

    def cancel(self) -> bool:
        return blocking(self._job.cancel)

    def stream(self, after: str | None = None, timeout: float | None = None) -> Iterator[StreamEvent]:
        events = self._job.stream(after, timeout)

        async def step() -> StreamEvent | None:
            return await anext(events, None)

        while event := blocking(step):
            yield event
