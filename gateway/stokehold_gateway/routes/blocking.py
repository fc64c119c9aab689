"""A blocking call: its jobs live as long as the connection that asked for them."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from fastapi import Response

from stokehold.listener import Mailbox
from stokehold.openai_format.call import AnyRequest, Json
from stokehold.openai_format.events import Encoder
from stokehold_core.celery.messages import JobOptions
from stokehold_core.jobs.errors import Unavailable, UnknownJob
from stokehold_gateway.context import Context
from stokehold_gateway.http.replies import EventStream, Write, set_request_id, set_revisions, while_connected

_SUBMITS_AT_ONCE = 32  # of one call's prompts; other calls' jobs go in between
_RESTARTED = "the worker was lost in the middle of this answer, and a retry would write other text: ask again"


@dataclass(slots=True)
class BlockingCall:
    context: Context
    model: str
    requests: Sequence[AnyRequest]
    options: JobOptions

    async def results(self) -> tuple[str, list[Json]]:
        """The first job's id, and every job's result."""
        async with self._jobs() as ids:
            results = [await self.context.session.result(id) for id in ids]
            set_revisions(self.context.request.scope, results)
            return ids[0], results

    def stream(self, encoder: Encoder) -> Response:
        session = self.context.session

        async def produce(write: Write) -> bytes:
            async with self._jobs() as ids:
                streams = [session.stream(id) for id in ids]
                # Only a worker can refuse some input, so the status waits for each job's first events.
                firsts = [await anext(stream, []) for stream in streams]
                set_revisions(self.context.request.scope, (first[0] for first in firsts if first))
                unsent = encoder.begin(ids[0])
                for id, first, stream in zip(ids, firsts, streams, strict=True):
                    await write(unsent + encoder.deltas(first))
                    async for events in stream:
                        if events[0]["type"] == "reset":
                            raise Unavailable(_RESTARTED)
                        await write(encoder.deltas(events))
                    unsent = encoder.result(await session.result(id))
                return unsent

        return EventStream(produce, encoder.error)

    @asynccontextmanager
    async def _jobs(self) -> AsyncIterator[list[str]]:
        mailboxes: list[Mailbox] = []
        try:
            # Not interrupted by a hang-up, which could leave a job stored and its id unknown.
            await self._submit(mailboxes)
            set_request_id(self.context.request.scope, mailboxes[0].job_id)
            async with while_connected(self.context.request.receive):
                yield [mailbox.job_id for mailbox in mailboxes]
        except UnknownJob:
            raise Unavailable("Redis lost this call's job: ask again") from None
        finally:
            # A caller that sent an idempotency key may come back for the same job, so that job is kept.
            for mailbox in () if self.options.idempotency_key else mailboxes:
                self.context.gateway.sweeper.forget(mailbox.job_id)

    async def _submit(self, accepted: list[Mailbox]) -> None:
        submit = partial(self.context.session.submit, self.model)
        accepted.append(await submit(self.requests[0], self.options))
        for start in range(1, len(self.requests), _SUBMITS_AT_ONCE):
            group = enumerate(self.requests[start : start + _SUBMITS_AT_ONCE], start)
            submits = [submit(request, self._options_of(index)) for index, request in group]
            outcomes = await asyncio.gather(*submits, return_exceptions=True)
            accepted += [outcome for outcome in outcomes if isinstance(outcome, Mailbox)]
            for outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise outcome

    def _options_of(self, index: int) -> JobOptions:
        if not (key := self.options.idempotency_key):
            return self.options
        return replace(self.options, idempotency_key=f"{hashlib.sha256(key.encode()).hexdigest()} {index}")
