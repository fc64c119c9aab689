"""A session whose jobs a gateway checks and stores. Waiting and streaming are the same as over Redis."""

import secrets
from typing import Any

import orjson

from stokehold.coalescer import Coalescer
from stokehold.listener import Mailbox
from stokehold.remote.connection import Connection, encode
from stokehold.remote.refusals import error_in
from stokehold.remote.store import GatewayStore
from stokehold.session import Session, checked_id
from stokehold_core.celery.messages import JobOptions, check_size, job_id_of
from stokehold_core.jobs.errors import AccessDenied, StoreError
from stokehold_core.jobs.listing import Cancellation, JobFilter, JobPage
from stokehold_core.jobs.requests import Request
from stokehold_core.jobs.status import JobStatus
from stokehold_core.store.runs import RunProgress

_RESTART_SECONDS = 15  # long enough for a gateway to start again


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
        job = encode(_as_json(model, request, options) | {"nonce": nonce})
        check_size(job)
        mailbox = self._listener.mailbox(job_id_of(self.store.tenant, nonce), is_new=True)
        reply = await self._send(orjson.Fragment(job), len(job))
        if "error" in reply:
            raise error_in(reply["error"]) or StoreError(reply["error"]["message"])
        return mailbox if reply["id"] == mailbox.job_id else self.mailbox(reply["id"])

    async def status(self, job_id: str) -> JobStatus:
        return JobStatus.model_validate(await self._call("status", id=checked_id(job_id)))

    async def replay(self, job_id: str, *, max_tenant_backlog: int | None = None) -> str:
        """The gateway knows the tenant's limit."""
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


def _as_json(model: str, request: Request, options: JobOptions) -> dict[str, Any]:
    job = {
        "model": model,
        "kind": request.kind,
        "arguments": request.arguments(),
        "priority": options.priority,
        "deadline": options.deadline and float(options.deadline),
        "idempotency_key": options.idempotency_key,
        "retry_failed": options.retry_failed or None,
        "webhook": options.webhook,
        "metadata": options.metadata,
        "result_seconds": options.result_seconds,
        "run": options.run,
        "trace": options.trace or None,
    }
    return {name: value for name, value in job.items() if value is not None}
