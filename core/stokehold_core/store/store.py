"""The producer's and the supervisor's side of the store."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import chain
from typing import Any, Literal

import orjson
from more_itertools import constrained_batches
from redis.exceptions import OutOfMemoryError

from stokehold_core.connection import connect_async, text, translating
from stokehold_core.jobs.errors import InvalidRequest, UnknownJob, UnknownModel
from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.jobs.validation import unknown
from stokehold_core.json_codec import load_result
from stokehold_core.store import server
from stokehold_core.store.keys import CHORD_KEY_ENDINGS, CHORD_SECONDS, key, outcome_key
from stokehold_core.store.records import REVOKE_SECONDS, Blame, JobRecord, Order, Snapshot, StoredJob
from stokehold_core.store.registry import by_name
from stokehold_core.store.reports import WORKER_SILENCE_SECONDS, Reports
from stokehold_core.store.scripts import Scripts
from stokehold_core.store.subscriptions import Subscriptions

Verdict = Literal["accepted", "repeated", "conflict", "full", "removed"]

UNOWNED_RESULT_SECONDS = 86_400  # for the jobs of a queue that has no model to set `result_seconds`
_READ_BYTES = 2**21  # of outcomes in one reply, which Redis holds as a copy until it is sent


class Store(Reports, AbstractAsyncContextManager["Store"]):
    """Every method raises Unavailable when Redis does not answer, and StoreError when a script fails."""

    def __init__(self, url: str) -> None:
        self.url, self.redis = url, connect_async(url)
        self.run = Scripts(self.redis)
        self._run_unless_full = Scripts(self.redis, when_full=False)
        self._has_limit = True  # false where Redis does not tell it, and so must refuse jobs by itself

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.redis.connection_pool.disconnect()

    @translating
    async def submit(self, orders: Sequence[Order], watcher: str) -> list[tuple[Verdict, str]]:
        """For each order, a verdict with the job's id or the reason. Safe to repeat."""
        jobs = [part for order in orders for part in (order.terms, order.message, order.body)]
        verdicts = await self.run("submit", watcher, 0, *jobs) if self._has_limit else None
        if verdicts is None:
            await self._measure_memory()
            script = self.run if self._has_limit else self._run_unless_full
            try:
                verdicts = await script("submit", watcher, 1, *jobs)
            except OutOfMemoryError:
                return [("full", "Redis has reached its memory limit")] * len(orders)
        return [(verdict.decode(), text(detail)) for verdict, detail in verdicts]

    @translating
    async def check_ready(self) -> None:
        """Raises Unavailable if Redis takes no writes. A full one is ready: callers must still collect."""
        await self._measure_memory()

    @translating
    async def why_full(self) -> str | None:
        """Why jobs are refused or wait for memory, if any are."""
        limit, shortage = await self._measure_memory()
        if not shortage:
            return None
        used, tenants = shortage
        waiting = f" (now waiting: {', '.join(map(text, tenants))})" if tenants else ""
        return (
            f"Redis is near its memory limit ({used // 2**20} of {limit // 2**20} MiB), so the jobs of "
            f"tenants that hold much of it wait or are refused{waiting}: "
            "read results, cancel jobs or raise maxmemory"
        )

    @translating
    async def is_held_back(self, tenant: str) -> bool:
        """Whether its jobs wait for room for their results."""
        return await self.redis.zscore(key("held-back"), tenant) is not None

    async def _measure_memory(self) -> tuple[int, Any]:
        """Tell the scripts what INFO says. Returns the limit, and the reply of measure.lua."""
        written = int(await self.redis.hget(key("memory"), "written") or 0)
        memory = await server.info(self.redis, "memory")
        used = memory.get("used_memory", 0) - memory.get("mem_not_counted_for_evict", 0)
        limit = memory.get("maxmemory") or memory.get("total_system_memory", 0)
        self._has_limit = limit > 0
        return limit, await self.run("measure", used - written, limit or "")

    @translating
    async def acknowledge(
        self, read: Sequence[str], awaited: Sequence[str], tenant: str | None = None
    ) -> bool:
        """Say which results have been read, and which jobs are waited for.

        Given a tenant, it ignores the jobs of others. Returns whether any jobs wait for room.
        """
        return bool(await self.run("acknowledge", tenant or "", len(read), *read, *awaited))

    async def read(self, jobs: Sequence[tuple[str, bool]], watcher: str = "") -> list[Snapshot | None]:
        """Each (job, whether to read its stream), or None if it is unknown. `watcher` is notified."""
        return [_snapshot(job) if job else None for job in await self.read_stored(jobs, watcher)]

    @translating
    async def read_stored(self, jobs: Sequence[tuple[str, bool]], watcher: str) -> list[StoredJob | None]:
        found = await self.run("read", watcher, *chain.from_iterable((id, int(both)) for id, both in jobs))
        sizes = {id: entry[1] for (id, _), entry in zip(jobs, found, strict=True) if entry and entry[1]}
        # Outcomes can be large, so they do not pass through Lua.
        outcomes: dict[str, Any] = {}
        for ids in constrained_batches(sizes, _READ_BYTES, get_len=sizes.__getitem__, strict=False):
            outcomes |= zip(ids, await self.redis.mget(map(outcome_key, ids)), strict=True)
        return [
            _stored(outcomes.get(id), *entry) if entry else None
            for (id, _), entry in zip(jobs, found, strict=True)
        ]

    async def listen(
        self, watcher: str, on_subscribed: Callable[[], None], on_message: Callable[[bytes], None]
    ) -> None:
        """Pass on a watcher's notifications until the connection breaks."""
        subscriptions = Subscriptions(self.redis)
        subscriptions.add(watcher)
        await subscriptions.listen(lambda _, message: on_message(message) if message else on_subscribed())

    @translating
    async def tenants_and_sizes(self, job_ids: Sequence[str]) -> list[tuple[str, int] | None]:
        """Whose each job is, and the bytes of its outcome. None for an unknown job."""
        async with self.redis.pipeline(transaction=False) as reads:
            for id in job_ids:
                reads.get(key("job", id))
                reads.strlen(outcome_key(id))
            found = await reads.execute()
        pairs = zip(found[::2], found[1::2], strict=True)
        return [(orjson.loads(record)["tenant"], size) if record else None for record, size in pairs]

    @translating
    async def record(self, job_id: str) -> JobRecord | None:
        stored = await self.redis.get(key("job", job_id))
        return orjson.loads(stored) if stored else None

    @translating
    async def position(self, job_id: str) -> int | None:
        position: int | None = await self.run("position", job_id)
        return position

    @translating
    async def cancel(self, job_id: str, call_name: str = "") -> bool:
        """True if this call, or an earlier one of the same name, ended the job. False if it had ended."""
        won = await self.run("cancel", job_id, 0, call_name or secrets.token_hex(4))
        if won is None:
            raise unknown_job(job_id)
        return bool(won)

    @translating
    async def revoke(self, job_id: str) -> None:
        """Cancel a job, even a plain producer's that no worker has seen yet."""
        await self.run("cancel", job_id, REVOKE_SECONDS)

    @translating
    async def forget(self, job_ids: Iterable[str], *, keep_failed: bool = False) -> None:
        """Free all that these jobs hold in Redis, cancelling those that have not ended."""
        await self.run("forget", int(keep_failed), *job_ids)

    @translating
    async def kept_for_replay(self, job_id: str) -> tuple[bytes | None, bytes | None]:
        """A failed job's message, and its body if that was stored apart."""
        stored: Any = await self.redis.mget(key("replay", job_id), key("body", job_id))
        return stored[0], stored[1]

    @translating
    async def mark_replayed(self, job_id: str) -> None:
        await self.redis.zrem(key("failed"), job_id)

    @translating
    async def report(self, workers: Iterable[WorkerStatus] = (), gone: Iterable[str] = ()) -> None:
        """Say how workers are. A worker's entry must be repeated every few seconds."""
        entries = orjson.dumps([_worker_entry(worker) for worker in workers])
        await self.run("report", entries, WORKER_SILENCE_SECONDS, *gone)

    @translating
    async def set_paused(self, name: str, paused: bool) -> bool:
        """Keep new jobs from a worker, or from all those of a model or an alias. True if this is a change."""
        workers = (worker for model in await self.survey() for worker in model.workers)
        flags = {worker.name: (worker.model, f"drained:{worker.name}") for worker in workers}
        flags |= {known: (model.name, "paused") for known, model in by_name(await self.models()).items()}
        if name not in flags:
            raise UnknownModel(unknown("model or worker", name, flags))
        return bool(await self.run("pause", *flags[name], int(paused)))

    @translating
    async def remove(self, name: str) -> int:
        """End a model, or a queue that has none. Returns how many jobs that cancelled. Safe to repeat."""
        if any(model.workers for model in await self.survey(name)):
            raise InvalidRequest(
                f"model {name} still has workers: take it out of the fleet file and apply that"
            )
        models = {model.name: model for model in await self.models()}
        seconds = models[name].result_seconds if name in models else UNOWNED_RESULT_SECONDS
        step = await self.run("remove", name, seconds) if name.isprintable() else None
        if not step:
            raise UnknownModel(f"{unknown('model', name, models)}, and no queue has that name")
        cancelled, more = step
        while more and (step := await self.run("remove", name, seconds)):
            cancelled, more = cancelled + step[0], step[1]
        return int(cancelled)

    @translating
    async def release_worker(self, model: str, worker: str, blame: Blame | None) -> int:
        """Hand back at once what a dead worker held. Call it before that name is used again."""
        return int(await self.run("end_leases", f"{model}|{worker}|", blame or ""))

    @translating
    async def upkeep(self, lease_seconds: float) -> int:
        """Returns how many jobs were taken back from lapsed leases."""
        returned = await self.run("upkeep", lease_seconds)
        if returned is not None:  # else another process has just done this round
            await self._measure_memory()
            await self.unowned_queues()  # to carry the search on
            await self.run("keep_chords", CHORD_SECONDS, *CHORD_KEY_ENDINGS)
        return int(returned or 0)


def unknown_job(job_id: str) -> UnknownJob:
    return UnknownJob(f"no job {job_id!r:.100}: it was never submitted, or its result has expired")


def _stored(outcome: bytes | None, record: bytes, ended: int, stream: bytes) -> StoredJob | None:
    if ended and outcome is None:
        return None
    return StoredJob(orjson.loads(record), outcome, b"[%b]" % stream[:-1])


def _snapshot(job: StoredJob) -> Snapshot:
    return Snapshot(job.record, load_result(job.outcome) if job.outcome else None, orjson.loads(job.deltas))


def _worker_entry(worker: WorkerStatus) -> dict[str, Any]:
    facts = {}
    if worker.engine:
        facts["engine"] = worker.engine.model_dump_json()
    if worker.start_failure:
        facts["start_failure"] = worker.start_failure
    entry = {"name": worker.name, "model": worker.model, "status": worker.model_dump_json(), "facts": facts}
    if worker.last_death:
        entry["death"] = worker.last_death.model_dump_json()
    return entry
