"""A session at Redis itself."""

import asyncio
from collections.abc import Callable

import orjson
import pybase64

from stokehold.coalescer import Coalescer
from stokehold.listener import Mailbox
from stokehold.session import Session
from stokehold.waiting import explain_wait
from stokehold_core.celery.messages import JobOptions, make_order
from stokehold_core.celery.outcomes import failure_in
from stokehold_core.connection import translating
from stokehold_core.jobs.errors import InvalidRequest, QueueFull
from stokehold_core.jobs.listing import Cancellation, JobFilter, JobPage
from stokehold_core.jobs.requests import Request, parse_task
from stokehold_core.jobs.status import PRIORITY_STEPS, JobStatus
from stokehold_core.store.records import JobRecord, Order, shown_fields
from stokehold_core.store.runs import RunProgress, recent_runs, report_run
from stokehold_core.store.selection import Selection, check_not_empty
from stokehold_core.store.store import Store, Verdict


class RedisSession(Session):
    store: Store

    def __init__(self, url: str, options_for: Callable[..., JobOptions] = JobOptions) -> None:
        """`options_for` makes a replayed job's options. A gateway's holds them to the tenant's limits."""
        super().__init__(Store(url))
        self._options_for = options_for
        self._submit: Coalescer[Order, tuple[Verdict, str]] = Coalescer(
            lambda orders: self._retrying(lambda: self.store.submit(orders, self._listener.name))
        )

    async def submit(self, model: str, request: Request, options: JobOptions) -> Mailbox:
        order = make_order(await self.model(model), request, options)
        mailbox = self._listener.mailbox(order.id, is_new=True)
        verdict, detail = await self._submit(order, len(order.message) + len(order.body))
        if verdict == "removed":  # the name is now unknown, or another model's alias
            self._models = {name: known for name, known in self._models.items() if known.name != detail}
            return await self.submit(model, request, options)
        if verdict == "full":
            raise QueueFull(detail)
        if verdict == "conflict":
            raise InvalidRequest(f"this idempotency_key belongs to job {detail}, which has another body")
        return mailbox if verdict == "accepted" else self.mailbox(detail)

    async def replay(self, job_id: str) -> str:
        record = (await self.snapshot(job_id)).record
        stored, body = await self.store.kept_for_replay(job_id)
        if stored is None:
            raise InvalidRequest(f"job {job_id} cannot be replayed: only a failure of the engine can")
        message = orjson.loads(stored)
        encoded = message["properties"].get("body_encoding") == "base64"
        args, kwargs, _ = orjson.loads(
            body or (pybase64.b64decode(message["body"]) if encoded else message["body"])
        )
        options = self._options_for(
            priority=next(name for name, step in PRIORITY_STEPS.items() if step == record["step"]),
            tenant=record["tenant"],
            webhook=record.get("webhook"),
            metadata=orjson.loads(record.get("metadata", "null")),
            idempotency_key=f"replay of {job_id}"[:256],  # so that a second replay gives the same job
        )
        mailbox = await self.submit(record["model"], parse_task(record["task"], args, kwargs), options)
        await self.store.mark_replayed(job_id)
        return mailbox.job_id

    async def record(self, job_id: str) -> JobRecord | None:
        """Unlike `snapshot`, it leaves no trace on the job."""
        return await self._retrying(lambda: self.store.record(job_id))

    async def status(self, job_id: str) -> JobStatus:
        snapshot = await self.snapshot(job_id)
        record = snapshot.record
        wait = await explain_wait(self.store, job_id, record) if record["state"] == "queued" else {}
        return JobStatus(
            id=job_id,
            **shown_fields(record),
            error=failure_in(snapshot.outcome) if snapshot.outcome else None,
            metadata=orjson.loads(record.get("metadata", "null")),
            **wait,
        )

    async def jobs(self, filter: JobFilter, limit: int, after: str | None) -> JobPage:
        return await (await Selection.of(self.store, filter)).page(limit, after)

    async def cancel_jobs(self, filter: JobFilter, dry_run: bool) -> Cancellation:
        check_not_empty(filter)
        return await (await Selection.of(self.store, filter)).cancel(dry_run=dry_run)

    async def set_paused(self, name: str, paused: bool) -> bool:
        return await self.store.set_paused(name, paused)

    @translating
    async def remove(self, model: str) -> int:
        from stokehold_core.celery.canvas import end_removed_canvases  # importing Celery is slow

        try:
            return await self.store.remove(model)
        finally:  # even if the model is gone, since an earlier call may have been interrupted
            await asyncio.to_thread(end_removed_canvases, self.store.url)

    async def report_run(self, run: RunProgress) -> bool:
        return await report_run(self.store, run)

    async def runs(self) -> list[RunProgress]:
        return await recent_runs(self.store)

    async def warnings(self) -> list[str]:
        full = await self.store.why_full()
        return ([full] if full else []) + await self.store.risks()
