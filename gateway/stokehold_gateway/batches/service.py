"""Files and batches as one gateway sees them: their records in Redis, and their bytes in storage."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from redis.asyncio import Redis

from stokehold_core.jobs.errors import InvalidRequest, Unavailable
from stokehold_core.settings.files import FileSettings
from stokehold_gateway.batches.objects import ExpiresAfter
from stokehold_gateway.batches.records import BatchRecords, Limit, Owned, StoredBatch, StoredFile
from stokehold_gateway.batches.storage import Storage
from stokehold_gateway.http.errors import HttpError

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Owned)

_SWEEP_SECONDS = 1
_ORPHAN_SWEEP_SECONDS = 3600


class BatchService:
    def __init__(self, redis: Redis, settings: FileSettings, data_dir: Path) -> None:
        self.settings, self.records = settings, BatchRecords(redis, settings)
        self.storage = Storage(settings.url or str(data_dir / "files"))
        self.wake_runner = asyncio.Event()  # wakes this gateway's runner; the others look every second

    async def get(self, kind: type[R], tenant: str, id: str) -> R:
        """Another tenant's is reported exactly as one that does not exist."""
        found = await self.records.find(kind, tenant, id)
        if found is None:
            raise not_found(kind, id)
        return found

    async def cancel(self, batch_id: str) -> StoredBatch:
        batch = await self.records.cancel(batch_id)
        if batch is None:
            raise not_found(StoredBatch, batch_id)
        if batch.status not in ("cancelling", "cancelled"):
            raise InvalidRequest(f"the batch is already {batch.status}, so it cannot be cancelled")
        self.wake_runner.set()
        return batch

    async def delete(self, id: str) -> None:
        if await self.records.withdraw(id):
            await self._purge(id)

    async def _purge(self, id: str) -> None:
        try:
            await asyncio.to_thread(self.storage.remove, id)
        except OSError as error:
            logger.warning("%s could not be removed from storage, and will be tried again: %s", id, error)
        else:
            await self.records.drop(id)

    async def sweep(self) -> None:
        """Remove what has expired, and what killed gateways left half written."""
        while True:
            with suppress(Unavailable):
                for id in await self.records.withdraw_expired():
                    await self._purge(id)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def sweep_orphans(self) -> None:
        """Remove old files whose records are gone, as they are once Redis has been wiped."""
        while True:
            try:
                too_old = time.time() - self.settings.retention_seconds
                for id in await asyncio.to_thread(self.storage.made_before, too_old):
                    if not await self.records.knows(id):
                        await self._purge(id)
            except (OSError, Unavailable) as error:
                logger.warning("file storage could not be swept: %s", error)
            await asyncio.sleep(_ORPHAN_SWEEP_SECONDS)

    def lifetime(self, asked: ExpiresAfter | None) -> int:
        longest = self.settings.retention_seconds
        return min(asked.seconds, longest) if asked else longest

    def refusal(self, limit: Limit) -> HttpError:
        figure = getattr(self.settings, limit)
        if limit == "max_open_batches":
            message = f"this tenant has reached its limit of {figure} unfinished batches"
            return HttpError(429, message, "too_many_batches", {"Retry-After": "10"})
        # Not 429, or the SDK would upload it again to no purpose.
        unit = "files" if limit == "max_files" else "bytes"
        message = f"this tenant's files would pass its quota of {figure} {unit}: delete some"
        return HttpError(400, message, "storage_quota_exceeded")


def not_found(kind: type[Owned], id: str) -> HttpError:
    noun = "file" if kind is StoredFile else "batch"
    return HttpError(404, f"no {noun} {id!r:.100}: it never existed, or is gone", f"{noun}_not_found")
