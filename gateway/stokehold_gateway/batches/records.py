"""The records of OpenAI's files and batches. Their bytes are in shared storage, not in Redis."""

import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

import orjson
from pydantic import ConfigDict, Field
from redis.asyncio import Redis

from stokehold.bulk.batch_api import LineError
from stokehold_core.connection import text, translating
from stokehold_core.jobs.errors import Unavailable
from stokehold_core.jobs.results import FORMAT_VERSION, Record
from stokehold_core.settings.files import FileSettings
from stokehold_core.store.keys import key
from stokehold_core.store.scripts import Scripts

Ending = Literal["completed", "failed", "expired"]  # or "cancelled", which the store decides
BatchStatus = Literal["validating", "in_progress", "finalizing", "cancelling", "cancelled", Ending]
Limit = Literal["quota_bytes", "max_files", "max_open_batches"]


class Owned(Record):
    version: int = FORMAT_VERSION
    id: str
    tenant: str
    created_at: int
    expires_at: int


class StoredFile(Owned):
    filename: str
    purpose: Literal["batch", "batch_output"]
    bytes: int


class BatchFields(Record):
    """What is stored just as OpenAI's batch object has it."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    status: BatchStatus = "validating"
    model: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None


class StoredBatch(Owned, BatchFields):
    output_seconds: int  # how long its files are kept
    setbacks: int = 0  # runners that have died or failed on it since it last made progress
    resumed: int = 0  # requests that its latest runner found stored
    owners: dict[str, str] = Field(default_factory=dict)  # the model behind each name that its lines use
    is_outdated: bool = False  # its stored answers are of a model that has been replaced
    errors: list[LineError] = Field(default_factory=list)

    total: int = 0
    completed: int = 0
    failed: int = 0
    never_ended: int = 0  # those of `failed` that a cancel or the window's end came before
    first_error: str | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


R = TypeVar("R", bound=Owned)

_KEYS: dict[type[Owned], tuple[str, str]] = {StoredFile: ("file", "files"), StoredBatch: ("batch", "batches")}


def new_id(prefix: Literal["file-", "batch_"]) -> str:
    """Ids sort by age, so a page can start after an id that has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"


class BatchRecords:
    def __init__(self, redis: Redis, settings: FileSettings) -> None:
        self._redis = redis
        self._run = Scripts(redis, "stokehold_gateway")
        self._settings = settings

    @translating
    async def _run_verb(self, verb: str, **arguments: object) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        return await self._run("batches", verb, orjson.dumps(given))

    async def find(self, kind: type[R], tenant: str, id: str) -> R | None:
        return next((found for found in await self._read(kind, [id]) if found.tenant == tenant), None)

    @translating
    async def page(self, kind: type[R], tenant: str, after: str, count: int, *, desc: bool) -> list[R]:
        """`count` of a tenant's, or fewer only if there are no more."""
        first, last = ("+", "-") if desc else ("-", "+")
        listing: Any = self._redis.zrevrangebylex if desc else self._redis.zrangebylex
        found: list[R] = []
        while len(found) < count:  # again, if some were deleted between the two reads
            start = f"({after}" if after else first
            ids = [text(id) for id in await listing(key(_KEYS[kind][1], tenant), start, last, 0, count)]
            found += await self._read(kind, ids)
            if len(ids) < count:
                break
            after = ids[-1]
        return found[:count]

    @translating
    async def recent_batches(self, count: int) -> list[StoredBatch]:
        """Over all tenants: up to `count` open batches, running ones first, and the last few that ended."""
        open_ids: Any = await self._redis.zrange(key("open-batches"), 0, count - 1, desc=True)
        ended_ids = await self._redis.lrange(key("ended-batches"), 0, -1)
        return await self._read(StoredBatch, sorted(set(map(text, open_ids + ended_ids)), reverse=True))

    @translating
    async def knows(self, id: str) -> bool:
        return bool(await self._redis.exists(key("file", id), key("batch", id)))

    @translating
    async def _read(self, kind: type[R], ids: Iterable[str]) -> list[R]:
        async with self._redis.pipeline(transaction=False) as reads:
            for id in ids:
                reads.hgetall(key(_KEYS[kind][0], id))
            stored = await reads.execute()
        published = (fields for fields in stored if b"id" in fields and b"withdrawn" not in fields)
        return [_record(kind, fields.items()) for fields in published]

    async def reserve_upload(self, id: str, tenant: str, size: int) -> int | Limit:
        """As many of these bytes as the tenant's quota has room for, held for one lease."""
        seconds = self._settings.lease_seconds
        limits = {"quota": self._settings.quota_bytes, "max_files": self._settings.max_files}
        granted = await self._run_verb("reserve", id=id, tenant=tenant, bytes=size, seconds=seconds, **limits)
        return granted if isinstance(granted, int) else granted.decode()

    async def renew_upload(self, id: str) -> None:
        await self._run_verb("extend", id=id, seconds=self._settings.lease_seconds)

    async def reserve_output(self, id: str, tenant: str, seconds: float) -> None:
        """Never refused, since the work is done already."""
        await self._run_verb("reserve", id=id, tenant=tenant, bytes=0, seconds=seconds)

    async def publish(self, file: StoredFile) -> bool:
        """False if its reservation has lapsed."""
        return bool(await self._run_verb("publish", **_id_and_fields(file)))

    async def withdraw(self, id: str) -> bool:
        """Hide it. True if its bytes can be removed now; if not, `withdraw_expired` returns it later."""
        return bool(await self._run_verb("withdraw", id=id))

    async def withdraw_expired(self) -> list[str]:
        return [text(id) for id in await self._run_verb("withdraw_expired")]

    async def drop(self, id: str) -> None:
        """Forget a file or batch whose bytes are gone."""
        await self._run_verb("drop", id=id)

    async def open(self, batch: StoredBatch) -> Limit | Literal["file"] | None:
        """Store a new batch. Returns the limit that refuses it, or "file" if its input is gone."""
        limits = {"quota": self._settings.quota_bytes, "max_open": self._settings.max_open_batches}
        refusal = await self._run_verb(
            "open", tenant=batch.tenant, file=batch.input_file_id, **_id_and_fields(batch), **limits
        )
        return refusal.decode() if refusal else None

    async def cancel(self, id: str) -> StoredBatch | None:
        return _batch(await self._run_verb("cancel", id=id))

    async def claim(
        self, *, own: Iterable[str], full: Iterable[str], room: bool, room_to_stop: bool
    ) -> "BatchLease | None":
        """`own` are the batches that the caller runs already, and `full` the tenants it has no room for."""
        terms = {"lease": secrets.token_hex(8), "seconds": self._settings.lease_seconds}
        sets = {"own": dict.fromkeys(own, True), "full": dict.fromkeys(full, True)}
        rooms = {"room": room, "room_to_stop": room_to_stop}
        batch = _batch(await self._run_verb("claim", version=FORMAT_VERSION, **terms, **sets, **rooms))
        return BatchLease(self, batch, terms) if batch else None


class BatchLost(Exception):
    """Another runner has the batch now."""


class BatchLease:
    """Once another runner has claimed the batch, no write under this lease is accepted."""

    def __init__(self, records: BatchRecords, batch: StoredBatch, terms: Mapping[str, object]) -> None:
        self.batch = batch  # as it was when it was claimed
        self._records = records
        self._terms = {"id": batch.id, **terms}

    async def _run_verb(self, verb: str, **arguments: object) -> Any:
        return await self._records._run_verb(verb, **self._terms | arguments)

    async def renew(
        self, fields: Mapping[str, object], status: Literal["in_progress", "finalizing"] | None = None
    ) -> Literal["cancelled", "expired"] | None:
        """Why the batch must stop, if it must."""
        cause = await self._run_verb("renew", fields=_encoded(fields), status=status)
        if cause is None:
            raise BatchLost
        return cause.decode() or None

    async def release(self, pause: float = 0, *, setback: bool = False) -> bool:
        """False if another runner has claimed the batch."""
        with suppress(Unavailable):  # then it lapses
            return bool(await self._run_verb("release", seconds=pause, setbacks=int(setback)))
        return True

    async def close(
        self,
        status: Ending,
        fields: Mapping[str, object],
        files: Mapping[str, StoredFile],
        keep_seconds: float,
    ) -> None:
        """`files` are by the field that names each."""
        fields = {**fields, **{name: file.id for name, file in files.items()}}
        ending = {"fields": _encoded(fields), "files": [_id_and_fields(file) for file in files.values()]}
        if not await self._run_verb("close", status=status, seconds=keep_seconds, **ending):
            raise BatchLost


def _encoded(fields: Mapping[str, object]) -> dict[str, str]:
    return {name: orjson.dumps(value).decode() for name, value in fields.items()}


def _id_and_fields(record: Owned) -> dict[str, object]:
    return {"id": record.id, "fields": _encoded(record.model_dump(exclude_none=True))}


def _record(kind: type[R], fields: Iterable[tuple[bytes, bytes]]) -> R:
    return kind.model_validate({text(name): orjson.loads(value) for name, value in fields})


def _batch(flat: list[bytes] | None) -> StoredBatch | None:
    return _record(StoredBatch, zip(flat[::2], flat[1::2], strict=True)) if flat else None
