"""Reading what the fleet is doing. Nothing here changes a job."""

import math
from collections import Counter
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from itertools import accumulate, islice
from typing import Any, NamedTuple

import orjson
from redis.asyncio import Redis, ResponseError

from stokehold_core.celery.outcomes import failure_in
from stokehold_core.connection import is_in_memory, text, translating
from stokehold_core.jobs.status import (
    HISTOGRAM_SECONDS,
    PRIORITY_STEPS,
    Backlog,
    Death,
    EngineInfo,
    FailedJob,
    Histogram,
    ModelStatus,
    Sample,
    TenantUsage,
    WorkerStatus,
)
from stokehold_core.store import server
from stokehold_core.store.keys import key, outcome_key
from stokehold_core.store.records import Registration
from stokehold_core.store.registry import Registry

WORKER_SILENCE_SECONDS = 10  # a worker that is not reported for this long drops out of the status
EVICTS_KEYS = "Redis evicts keys when full, which loses jobs: set maxmemory-policy noeviction"
USAGE_DAYS = 35  # for which finish.lua keeps its counts
ROW_ERROR_CODES = ("invalid_request", "engine_error")
_VANISHED = "its supervisor stopped reporting: it was killed, or its machine or network is down"

_BUCKETS = (*HISTOGRAM_SECONDS, math.inf)
_TOTALS = ("succeeded", "failed", "cancelled", "expired", "redelivered", "unreadable")
_TOKEN_TOTALS = ("prompt_tokens", "completion_tokens")
_ROW_TOTALS = tuple(f"rows_{ending}" for ending in ("succeeded", "failed", *ROW_ERROR_CODES))
_FAILED_READ_AT_ONCE = 500
_EPOCH = date(1970, 1, 1)


class Reports(Registry):
    redis: Redis

    @translating
    async def survey(self, *names: str) -> list[ModelStatus]:
        """The named models, or all."""
        models = [model for model in await self.models() if not names or model.name in names]
        now, entries, surveyed = await self.run("survey", *(model.name for model in models))
        workers = sorted(map(_parse_entry, entries), key=lambda entry: entry.status.name)
        return [
            _model_status(model, [w for w in workers if w.status.model == model.name], float(now), *found)
            for model, found in zip(models, surveyed, strict=True)
        ]

    @translating
    async def history(self, model: str) -> list[Sample]:
        """About an hour of samples, oldest first."""
        stored = await self.redis.lrange(key("samples", model), 0, -1)
        return [Sample.model_validate_json(sample) for sample in reversed(stored)]

    @translating
    async def failed(self, limit: int = 100) -> list[FailedJob]:
        """Failed and expired jobs whose results still live, newest first."""
        entries: Any = await self.redis.zrange(key("failed"), 0, -1, desc=True, withscores=True)
        times, jobs = {text(id): failed_at for id, failed_at in entries}, list[FailedJob]()
        unread = iter(times)
        # Results live for different times, so an older one may stand behind many that have gone.
        while ids := list(islice(unread, min(limit - len(jobs), _FAILED_READ_AT_ONCE))):
            stored = await self.redis.mget([name for id in ids for name in (key("job", id), outcome_key(id))])
            for id, record, outcome in zip(ids, stored[::2], stored[1::2], strict=True):
                if record and outcome and (error := failure_in(orjson.loads(outcome))):
                    fields = {"replayable": False} | orjson.loads(record)
                    jobs.append(FailedJob(**fields, id=id, failed_at=times[id], error=error))
            if gone := [id for id, outcome in zip(ids, stored[1::2], strict=True) if not outcome]:
                await self.redis.zrem(key("failed"), *gone)
        return jobs

    @translating
    async def count_failed(self) -> int:
        """How many `failed` would list with no limit."""
        ids: Any = await self.redis.zrange(key("failed"), 0, -1)
        return int(await self.redis.exists(*(outcome_key(text(id)) for id in ids))) if ids else 0

    async def usage(self, days: int = 30) -> list[TenantUsage]:
        """Tokens by tenant and model, over this many days (UTC) up to today."""
        return await self.usage_on(*last_days(days))

    @translating
    async def usage_on(self, *days: date, tenant: str | None = None) -> list[TenantUsage]:
        totals: dict[tuple[str, str], Counter[str]] = {}
        for day in days:
            for field, tokens in (await self.redis.hgetall(key("usage", (day - _EPOCH).days))).items():
                model, side, who = text(field).split(":", 2)
                if tenant in (None, who):
                    totals.setdefault((who, model), Counter())[f"{side}_tokens"] += int(tokens)
        return [TenantUsage(tenant=who, model=model, **used) for (who, model), used in sorted(totals.items())]

    @translating
    async def risks(self) -> list[str]:
        """Settings of this Redis under which accepted jobs can be lost."""
        if is_in_memory(self.redis):  # a test fleet, which is meant to keep nothing
            return []
        facts = await server.info(self.redis)
        if not facts:
            return [
                "Redis does not allow INFO, so its settings cannot be checked, "
                "and submit refuses jobs only once Redis is full: add +info to this user's rules"
            ]
        found = []
        if facts.get("maxmemory") == 0:
            found.append("Redis has no maxmemory, so it can outgrow its machine or container: set one")
        elif facts.get("maxmemory_policy", "noeviction") != "noeviction":
            found.append(EVICTS_KEYS)
        if not facts.get("aof_enabled"):
            return [*found, "Redis keeps no append-only file, so a restart loses jobs: set appendonly yes"]
        with suppress(ResponseError):  # hosted services hide CONFIG
            fsync = (await self.redis.config_get("appendfsync")).get("appendfsync", "always")
            if fsync != "always":
                found.append(f"Redis has appendfsync {fsync}, so a machine crash can lose the newest jobs")
        return found


def last_days(count: int) -> list[date]:
    """In UTC, up to today."""
    today = datetime.now(UTC).date()
    return [today - timedelta(ago) for ago in reversed(range(count))]


class _WorkerEntry(NamedTuple):
    stands_until: float
    status: WorkerStatus


def _parse_entry(stored: bytes | str) -> _WorkerEntry:
    stands_until, status = text(stored).split(" ", 1)
    return _WorkerEntry(float(stands_until), WorkerStatus.model_validate_json(status))


def _last_death(fields: dict[str, str], lapsed: list[_WorkerEntry]) -> Death | None:
    """The latest of those that supervisors reported, and of workers whose supervisor fell silent."""
    if "vanished" in fields:
        lapsed = [*lapsed, _parse_entry(fields["vanished"])]
    deaths = [
        Death(worker=status.name, time=stands_until - WORKER_SILENCE_SECONDS, cause=_VANISHED)
        for stands_until, status in lapsed
        if status.state != "failed"
    ]
    if "last_death" in fields:
        deaths.append(Death.model_validate_json(fields["last_death"]))
    return max(deaths, key=lambda death: death.time, default=None)


def _if_drained(worker: WorkerStatus, fields: dict[str, str]) -> WorkerStatus:
    """Its supervisor does not know: only the store keeps jobs from it."""
    if f"drained:{worker.name}" not in fields or worker.state not in ("ready", "asleep"):
        return worker
    detail = "drained: it takes no new job until `stokehold resume` names it"
    return worker.model_copy(update={"state": "paused", "detail": detail})


def _model_status(
    model: Registration,
    workers: list[_WorkerEntry],
    now: float,
    waiting: int,
    running: int,
    steps: bytes,
    flat_hash: list[bytes],
    stored_samples: list[bytes],
) -> ModelStatus:
    fields = dict(zip(map(text, flat_hash[::2]), map(text, flat_hash[1::2]), strict=True))
    backlog = [
        Backlog(priority=priority, waiting=count, oldest_seconds=max(0, oldest))
        for priority, (count, oldest) in zip(PRIORITY_STEPS, orjson.loads(steps), strict=True)
    ]
    tasks_per_second, tokens_per_second = _pace([Sample.model_validate_json(s) for s in stored_samples])
    return ModelStatus(
        name=model.name,
        source=model.source,
        aliases=model.aliases,
        waiting=waiting,
        running=running,
        oldest_seconds=max(step.oldest_seconds for step in backlog),
        backlog=backlog,
        tasks_per_second=tasks_per_second,
        tokens_per_second=tokens_per_second,
        workers=[_if_drained(entry.status, fields) for entry in workers if entry.stands_until > now],
        paused="paused" in fields,
        last_start_failure=fields.get("start_failure"),
        last_death=_last_death(fields, [entry for entry in workers if entry.stands_until <= now]),
        engine=EngineInfo.model_validate_json(fields["engine"]) if "engine" in fields else None,
        totals={name: int(fields.get(name, 0)) for name in _TOTALS + _TOKEN_TOTALS + _ROW_TOTALS},
        queue_seconds=_histogram(fields, "queue"),
        engine_seconds=_histogram(fields, "engine"),
    )


def _pace(newest_first: list[Sample]) -> tuple[float, float]:
    """Tasks and tokens a second, leaving out the idle time before the current work began."""
    while len(newest_first) > 2:
        later, earliest = newest_first[-2:]
        if later.running or later.tasks > earliest.tasks:
            break
        newest_first = newest_first[:-1]
    if len(newest_first) < 2:
        return 0, 0
    new, old = newest_first[0], newest_first[-1]
    seconds = abs(new.time - old.time) or math.inf
    return max(0, new.tasks - old.tasks) / seconds, max(0, new.tokens - old.tokens) / seconds


def _histogram(fields: dict[str, str], name: str) -> Histogram:
    counts = list(accumulate(int(fields.get(f"{name}:{bound}", 0)) for bound in _BUCKETS))
    seconds = int(fields.get(f"{name}_microseconds", 0)) / 1e6
    return Histogram(buckets=dict(zip(_BUCKETS, counts, strict=True)), count=counts[-1], sum=seconds)
