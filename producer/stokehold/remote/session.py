"""A session whose jobs a gateway checks and stores. Each call's other half is in the gateway's `calls`."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any

import orjson

from stokehold.coalescer import Coalescer
from stokehold.listener import Mailbox
from stokehold.receipts import MAX_IDS
from stokehold.remote.connection import SUBSCRIBED, Connection
from stokehold.remote.refusals import error_in
from stokehold.session import Session, checked_id
from stokehold_core.celery.messages import JobOptions, check_size, job_id_of
from stokehold_core.jobs.errors import AccessDenied, StoreError
from stokehold_core.jobs.listing import Cancellation, JobFilter, JobPage
from stokehold_core.jobs.requests import Request
from stokehold_core.jobs.status import FailedJob, JobStatus, ModelStatus, TenantUsage, UnownedQueue
from stokehold_core.json_codec import dump_given
from stokehold_core.store.records import Registration, Snapshot
from stokehold_core.store.runs import RunProgress

_RESTART_SECONDS = 15  # long enough for a gateway to start again
_DENIED_PAUSE_SECONDS = 5  # a refused key seldom becomes good, so do not ask often
_OPTIONS_SENT = (
    "priority", "idempotency_key", "retry_failed", "webhook", "metadata", "result_seconds", "run", "trace",
)  # fmt: skip


class GatewayStore:
    def __init__(self, gateway: Connection) -> None:
        self.tenant = ""  # the key's, once `models` has been called
        self._gateway, self._call = gateway, gateway.call

    async def close(self) -> None:
        await self._gateway.close()

    async def models(self) -> list[Registration]:
        reply = await self._call("models")
        self.tenant = reply["tenant"]
        return list(map(Registration.model_validate, reply["models"]))

    async def survey(self, *names: str) -> list[ModelStatus]:
        return list(map(ModelStatus.model_validate, await self._call("survey", names=names)))

    async def read(self, jobs: Sequence[tuple[str, bool]], watcher: str) -> list[Snapshot | None]:
        found: list[Snapshot | None] = []
        while len(found) < len(jobs):  # a reply ends early rather than grow too large
            reply = await self._call("read", jobs=jobs[len(found) :], watcher=watcher)
            found += [job and Snapshot(job["record"], job["outcome"], job["deltas"]) for job in reply]
        return found

    async def listen(
        self, watcher: str, on_subscribed: Callable[[], None], on_message: Callable[[bytes], None]
    ) -> None:
        try:
            async with aclosing(self._gateway.events("listen", watcher=watcher)) as messages:
                async for message in messages:
                    on_subscribed() if message == SUBSCRIBED else on_message(message)
        except AccessDenied:
            on_subscribed()  # so that those who wait read their jobs, and are refused too
            await asyncio.sleep(_DENIED_PAUSE_SECONDS)

    async def acknowledge(self, read: Sequence[str], awaited: Sequence[str]) -> bool:
        return bool(await self._call("acknowledge", read=read, awaited=awaited))

    async def cancel(self, job_id: str, call_name: str) -> bool:
        return bool(await self._call("cancel", id=job_id, call_name=call_name))

    async def forget(self, job_ids: Iterable[str]) -> None:
        ids = list(job_ids)
        for start in range(0, len(ids), MAX_IDS):
            await self._call("forget", ids=ids[start : start + MAX_IDS])

    async def failed(self, limit: int) -> list[FailedJob]:
        return list(map(FailedJob.model_validate, await self._call("failed", limit=limit)))

    async def usage(self, days: int) -> list[TenantUsage]:
        return list(map(TenantUsage.model_validate, await self._call("usage", days=days)))

    async def unowned_queues(self) -> list[UnownedQueue]:
        return list(map(UnownedQueue.model_validate, await self._call("unowned_queues")))


class GatewaySession(Session):
    store: GatewayStore

    def __init__(self, url: str, api_key: str | None) -> None:
        self._gateway = Connection(url, api_key)
        super().__init__(GatewayStore(self._gateway))
        self._send: Coalescer[orjson.Fragment, dict[str, Any]] = Coalescer(
            lambda jobs: self._call("submit", jobs=jobs, watcher=self._listener.name)
        )

    async def submit(self, model: str, request: Request, options: JobOptions) -> Mailbox:
        """The nonce decides the job's id, so a submit whose reply was lost can be sent again."""
        await self.model(model)
        if options.tenant not in (None, self.store.tenant):
            raise AccessDenied(
                f"through a gateway the tenant is the key's, which is {self.store.tenant}: leave tenant out"
            )
        nonce = options.nonce or secrets.token_hex(16)
        given = {name: getattr(options, name) for name in _OPTIONS_SENT}
        given |= {"nonce": nonce, "deadline": options.deadline and float(options.deadline)}
        job = dump_given({"model": model, "kind": request.kind, "arguments": request.arguments()} | given)
        check_size(job)
        mailbox = self._listener.mailbox(job_id_of(self.store.tenant, nonce), is_new=True)
        reply = await self._send(orjson.Fragment(job), len(job))
        if "error" in reply:
            raise error_in(reply["error"]) or StoreError(reply["error"]["message"])
        return mailbox if reply["id"] == mailbox.job_id else self.mailbox(reply["id"])

    async def status(self, job_id: str) -> JobStatus:
        return JobStatus.model_validate(await self._call("status", id=checked_id(job_id)))

    async def replay(self, job_id: str) -> str:
        return str(await self._call("replay", id=checked_id(job_id)))

    async def report_run(self, run: RunProgress) -> bool:
        progress = run.model_dump(exclude={"rows_left"})
        return bool(await self._gateway.call("report_run", run=progress, rows_left=run.rows_left))

    async def runs(self) -> list[RunProgress]:
        return list(map(RunProgress.model_validate, await self._gateway.call("runs")))

    async def warnings(self) -> list[str]:
        return list(await self._gateway.call("risks"))

    async def jobs(self, filter: JobFilter, limit: int, after: str | None) -> JobPage:
        page = await self._call("jobs", filter=filter.model_dump(exclude_none=True), limit=limit, after=after)
        return JobPage.model_validate(page)

    async def cancel_jobs(self, filter: JobFilter, dry_run: bool) -> Cancellation:
        """It is not repeated, since a second call would not count what the first one cancelled."""
        given = filter.model_dump(exclude_none=True)
        done = await self._gateway.call("cancel_jobs", filter=given, dry_run=dry_run, is_slow=True)
        return Cancellation.model_validate(done)

    async def set_paused(self, name: str, paused: bool) -> bool:
        return bool(await self._call("set_paused", name=name, paused=paused))

    async def remove(self, model: str) -> int:
        return int(await self._gateway.call("remove", model=model, is_slow=True))

    async def _call(self, name: str, /, **arguments: Any) -> Any:
        return await self._retrying(lambda: self._gateway.call(name, **arguments))

    def _patience(self) -> float:
        """A URL that has never answered is more likely wrong than restarting."""
        return _RESTART_SECONDS if self._gateway.has_answered else super()._patience()
