"""Claims batches that no gateway is running, and runs each to its end."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from typing import Literal, NoReturn

from stokehold.bulk.batch_api import LineError, check_batch, run_batch
from stokehold.bulk.options import RunOptions
from stokehold.bulk.sinks.checkpoint import OtherRevision
from stokehold.bulk.summary import RunSummary
from stokehold.session import Session
from stokehold_core.coroutines import first_to_end, wait_at_most
from stokehold_core.jobs.errors import Unavailable, UnknownModel
from stokehold_core.store.registry import by_name
from stokehold_gateway.batches.records import BatchLease, BatchLost, Ending, StoredFile, new_id
from stokehold_gateway.batches.results import Cause, Results, Written
from stokehold_gateway.batches.service import BatchService

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_RENEW_SECONDS = 0.3  # also how soon a cancel or progress is seen; well under the shortest lease
_WRITE_SECONDS = 86_400  # a killed runner's half-written files are removed after this long
# Limits for one gateway process. Each running batch holds a window of rows in memory.
_MAX_RUNNING = 32
_MAX_PER_TENANT = 8
_MAX_STOPPING = 8  # further batches, claimed only to end them because they are cancelled or expired
_MAX_SETBACKS = 10  # failed attempts with no progress between them
_ANSWERING = ("ready", "asleep", "draining")  # the states of workers whose answers may still come
_PASSED_ON = "%s has passed to another gateway"


async def run_batches(session: Session, service: BatchService) -> None:
    """Run until cancelled, through any outage of Redis."""
    tenants: dict[str, str] = {}  # by the id of each batch that runs here

    async def run_one(lease: BatchLease) -> None:
        await BatchRun(session, service, lease).run()
        del tenants[lease.batch.id]
        service.wake_runner.set()

    async with asyncio.TaskGroup() as runs:
        while True:
            service.wake_runner.clear()
            with suppress(Unavailable):
                while lease := await service.records.claim(
                    own=tenants,
                    full=[name for name, n in Counter(tenants.values()).items() if n >= _MAX_PER_TENANT],
                    room=len(tenants) < _MAX_RUNNING,
                    room_to_stop=len(tenants) < _MAX_RUNNING + _MAX_STOPPING,
                ):
                    tenants[lease.batch.id] = lease.batch.tenant
                    runs.create_task(run_one(lease))
            await wait_at_most(_POLL_SECONDS, service.wake_runner)


class BatchRun:
    """One attempt at a batch. Finished rows are in storage, so the next attempt resumes from them."""

    def __init__(self, session: Session, service: BatchService, lease: BatchLease) -> None:
        self._session, self._service, self._storage = session, service, service.storage
        self._lease, self._batch = lease, lease.batch
        self._stop = asyncio.Event()
        self._cause: Cause | None = None  # of the stop
        self._fields: dict[str, object] = {}  # of the batch's record, sent with each renewal
        self._owners: dict[str, str] = {}  # as in its record, once this attempt runs its lines
        self._files: dict[str, StoredFile] = {}  # by the field that will name each

    async def run(self) -> None:
        try:
            ending = await first_to_end(self._work(), self._keep_lease())
            retention = self._service.settings.retention_seconds
            await self._lease.close(ending, self._fields, self._files, retention)
            with suppress(OSError):  # else its rows go when its record does
                await asyncio.to_thread(self._storage.remove, self._batch.id)
        except BatchLost:
            logger.warning(_PASSED_ON, self._batch.id)
        except asyncio.CancelledError:
            await self._lease.release()
            raise
        except Unavailable as error:
            logger.warning("%s is postponed: %s", self._batch.id, error)
            await self._lease.release(_POLL_SECONDS)
        except Exception:
            pause = self._service.settings.lease_seconds * (self._batch.setbacks + 1)
            if await self._lease.release(pause, setback=True):
                logger.exception("%s met an error, and will be tried again", self._batch.id)
            else:  # which may have ended it, and removed the folder that this one writes to
                logger.warning(_PASSED_ON, self._batch.id)

    async def _keep_lease(self) -> NoReturn:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(Unavailable):
                await self._renew()
            if await self._an_alias_has_moved():
                raise Unavailable("one of its models has been replaced")

    async def _an_alias_has_moved(self) -> bool:
        for name, owner in self._owners.items():
            with suppress(Unavailable, UnknownModel):
                if (await self._session.model(name)).name != owner:
                    return True
        return False

    async def _renew(self, status: Literal["in_progress", "finalizing"] | None = None) -> None:
        if cause := await self._lease.renew(self._fields, status):
            self._halt(cause)

    def _halt(self, cause: Cause) -> None:
        self._cause = self._cause or cause
        self._stop.set()

    async def _work(self) -> Ending:
        """Returns how the batch ended. If it was cancelled meanwhile, the store records that instead."""
        await self._renew()
        if self._batch.setbacks >= _MAX_SETBACKS:
            return await self._give_up()
        if not self._batch.in_progress_at:
            if not self._cause and (errors := await self._validate()):
                return self._failed(errors)
            if self._cause:
                return "expired"
            await self._renew("in_progress")
        return "completed" if await self._run_rows() else "expired"

    async def _validate(self) -> list[LineError]:
        source, most = self._storage.url(self._batch.input_file_id), self._service.settings.max_lines
        check = await check_batch(self._session, source, endpoint=self._batch.endpoint)
        if check.problems:
            return check.problems
        if check.lines > most:
            message = f"the file has {check.lines} requests, over the limit of {most}"
            return [LineError(code="too_many_requests", message=message)]
        if not check.lines:
            return [LineError(code="empty_file", message="the file has no requests")]
        self._fields |= {"total": check.lines, "model": ", ".join(sorted(check.models))}
        return []

    async def _give_up(self) -> Ending:
        self._halt("failed")
        if self._batch.in_progress_at:
            try:
                await self._run_rows()
            except (BatchLost, Unavailable):
                raise
            except Exception:
                logger.exception("the finished requests of %s could not be kept", self._batch.id)
        message = f"the batch could not be run in {_MAX_SETBACKS} tries; the gateways' logs have the cause"
        return self._failed([LineError(code="server_error", message=message)])

    def _failed(self, errors: list[LineError]) -> Ending:
        self._fields["errors"] = [error.model_dump() for error in errors]
        return "failed"

    async def _run_rows(self) -> bool:
        """Run until done or stopped, and write the batch's files. True if every request has ended."""
        summary = await self._run_on_one_revision()
        self._note_counts(summary)
        await self._renew("finalizing" if summary.complete else None)
        results = await self._write_files(None if summary.complete else self._cause)
        return not results.never_ended

    async def _run_on_one_revision(self) -> RunSummary:
        """Two revisions' answers cannot be compared, so a batch whose model is replaced starts again."""
        names = str(self._fields.get("model", self._batch.model)).split(", ")
        models = by_name(await self._session.store.models())
        owners = self._batch.owners | {name: models[name].name for name in names if name in models}
        has_moved = any(owners[name] != owner for name, owner in self._batch.owners.items())
        if self._batch.is_outdated or (has_moved and not self._cause):
            await self._drop_answers()
        self._owners = self._fields["owners"] = owners
        await self._renew()
        source = self._storage.url(self._batch.input_file_id)
        results = self._storage.results_url(self._batch.id)
        options = RunOptions(format="jsonl", tenant=self._batch.tenant, stop_after_failures=0)
        while True:
            try:
                return await run_batch(
                    self._session, source, results, options, self._note_progress, self._stop
                )
            except OtherRevision as change:
                logger.warning(
                    "%s waits for the workers of %s to have one revision", self._batch.id, change.model
                )
                if await self._revision_after_roll(change.model) not in (None, change.known):
                    await self._drop_answers()

    async def _revision_after_roll(self, model: str) -> str | None:
        """None if the batch stops first, or if no worker has loaded the model."""
        while not self._stop.is_set():
            statuses = await self._session.store.survey(model)
            workers = [worker for status in statuses for worker in status.workers]
            revisions = {w.engine.revision for w in workers if w.engine and w.state in _ANSWERING}
            if len(revisions) <= 1:
                return next(iter(revisions), None)
            await asyncio.sleep(_POLL_SECONDS)
        return None

    async def _drop_answers(self) -> None:
        logger.warning("%s starts again, since its model has been replaced", self._batch.id)
        nothing = dict.fromkeys(("completed", "failed", "resumed", "input_tokens", "output_tokens"), 0)
        self._batch = self._batch.model_copy(update=nothing)
        self._fields |= nothing | {"is_outdated": True, "first_error": None}
        await self._renew()  # so that the next attempt finishes this, if the gateway dies now
        await asyncio.to_thread(self._storage.remove, self._batch.id)
        self._fields["is_outdated"] = False

    def _note_counts(self, summary: RunSummary) -> None:
        self._fields |= {"completed": summary.ok, "failed": summary.failed}
        if summary.first_error:
            self._fields["first_error"] = summary.first_error[:500]

    def _note_progress(self, summary: RunSummary) -> None:
        self._note_counts(summary)
        self._fields |= {
            "input_tokens": self._batch.input_tokens + summary.prompt_tokens,
            "output_tokens": self._batch.output_tokens + summary.completion_tokens,
        }
        if summary.resumed > self._batch.resumed:  # the previous attempt made progress
            self._fields |= {"resumed": summary.resumed, "setbacks": 0}

    async def _write_files(self, cause: Cause | None) -> Results:
        # Each attempt has new ids, so a runner that has lost its lease writes only files that nobody sees.
        results = Results(self._storage, self._batch, new_id("file-"), new_id("file-"))
        files = {"output": results.output}
        if cause or self._fields["failed"]:  # an unused file would cost three writes to Redis's disk
            files["error"] = results.errors
        try:
            for written in files.values():
                await self._service.records.reserve_output(written.id, self._batch.tenant, _WRITE_SECONDS)
            await asyncio.to_thread(results.write, cause)
        except Exception:
            for written in files.values():  # at once, since a full disk is the likely cause
                await self._service.delete(written.id)
            raise
        for kind, written in files.items():
            if written.lines:
                self._files[f"{kind}_file_id"] = self._stored_file(written, kind)
            else:
                await self._service.delete(written.id)
        self._fields |= {"completed": results.output.lines, "failed": results.errors.lines}
        self._fields |= {"input_tokens": results.input_tokens, "output_tokens": results.output_tokens}
        self._fields |= {"cached_tokens": results.cached_tokens, "never_ended": results.never_ended}
        return results

    def _stored_file(self, written: Written, kind: str) -> StoredFile:
        now = int(time.time())
        return StoredFile(
            id=written.id,
            tenant=self._batch.tenant,
            filename=f"{self._batch.id}_{kind}.jsonl",
            purpose="batch_output",
            bytes=written.bytes,
            created_at=now,
            expires_at=now + self._batch.output_seconds,
        )
