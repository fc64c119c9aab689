"""The producer's and the supervisor's side of the store."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import chain
from typing import Any, Literal

import orjson
from pydantic_core import from_json
from redis.exceptions import OutOfMemoryError

from stokehold_core.connection import connect_async, text, translating
from stokehold_core.jobs.errors import InvalidRequest, QueueFull, UnknownJob, UnknownModel
from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.jobs.validation import unknown
from stokehold_core.store.keys import CHORD_KEY_ENDINGS, CHORD_SECONDS, key, outcome_key
from stokehold_core.store.memory_guard import MemoryGuard
from stokehold_core.store.records import REVOKE_SECONDS, Blame, JobRecord, Order, Snapshot, StoredJob
from stokehold_core.store.reports import WORKER_SILENCE_SECONDS, Reports
from stokehold_core.store.scripts import Scripts
from stokehold_core.store.subscriptions import connection_of_its_own, hear

Verdict = Literal["accepted", "repeated", "conflict", "full", "removed"]

UNOWNED_RESULT_SECONDS = 86_400  # for the jobs of a queue that has no model to set `result_seconds`


class Store(Reports, AbstractAsyncContextManager["Store"]):
    """Every method raises Unavailable when Redis does not answer, and StoreError when a script fails."""

    def __init__(self, url: str) -> None:
        self.url, self.redis = url, connect_async(url)
        self._run = Scripts(self.redis)
        self._run_unless_full = Scripts(self.redis, when_full=False)
        self._memory = MemoryGuard(self.redis)

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.redis.connection_pool.disconnect()

    @translating
    async def submit(self, orders: Sequence[Order], watcher: str) -> list[tuple[Verdict, str]]:
        """For each order, a verdict with the job's id or the reason. Safe to repeat."""
        rows = ((order.terms, order.message, order.body) for order in orders)
        room = await self._memory.room_for(sum(len(order.message) + len(order.body) for order in orders))
        try:
            verdicts = await self._admit(watcher, room, chain.from_iterable(rows))
        except QueueFull as error:
            return [("full", str(error))] * len(orders)
        return [(verdict.decode(), text(detail)) for verdict, detail in verdicts]

    @translating
    async def check_ready(self) -> None:
        """Raises what a submit would raise now, whatever its model and tenant."""
        room = await self._memory.room_for(0, fresh=True)
        await self._admit("", room, ())
        if room is not None and room <= 0:
            raise QueueFull(self._memory.refusal())

    async def why_full(self) -> str | None:
        """Why every new job is refused now, if it is."""
        try:
            await self.check_ready()
        except QueueFull as error:
            return f"{error}, so new jobs are refused: raise maxmemory, or cancel jobs"
        return None

    async def _admit(self, watcher: str, room: int | None, jobs: Iterable[bytes]) -> Any:
        if room is not None:
            return await self._run("submit", watcher, room, self._memory.refusal(), *jobs)
        try:  # where the room is unknown, Redis's own limit is the only guard
            return await self._run_unless_full("submit", watcher, "", "", *jobs)
        except OutOfMemoryError:
            raise QueueFull("Redis has reached its memory limit") from None

    async def read(self, jobs: Sequence[tuple[str, bool]], watcher: str = "") -> list[Snapshot | None]:
        """Each (job, whether to read its stream), or None if it is unknown. `watcher` is notified."""
        return [_snapshot(job) if job else None for job in await self.read_stored(jobs, watcher)]

    @translating
    async def read_stored(self, jobs: Sequence[tuple[str, bool]], watcher: str) -> list[StoredJob | None]:
        found = await self._run("read", watcher, *chain.from_iterable((id, int(both)) for id, both in jobs))
        ended = [id for (id, _), entry in zip(jobs, found, strict=True) if entry and entry[1]]
        # Outcomes can be large and never change, so they need not pass through Lua.
        stored = await self.redis.mget([outcome_key(id) for id in ended]) if ended else []
        outcomes: dict[str, Any] = dict(zip(ended, stored, strict=True))
        return [
            _stored(outcomes.get(id), *entry) if entry else None
            for (id, _), entry in zip(jobs, found, strict=True)
        ]

    @translating
    async def listen(
        self, watcher: str, on_subscribed: Callable[[], None], on_message: Callable[[bytes], None]
    ) -> None:
        """Pass on a watcher's notifications until the connection breaks."""
        async with connection_of_its_own(self.redis) as connection:
            await connection.send_command("SUBSCRIBE", key("client", watcher))
            await hear(connection, lambda _, message: on_message(message) if message else on_subscribed())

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
        position: int | None = await self._run("position", job_id)
        return position

    @translating
    async def cancel(self, job_id: str, call_name: str = "") -> bool:
        """True if this call, or an earlier one of the same name, ended the job. False if it had ended."""
        won = await self._run("cancel", job_id, 0, call_name or secrets.token_hex(4))
        if won is None:
            raise unknown_job(job_id)
        return bool(won)

    @translating
    async def revoke(self, job_id: str) -> None:
        """Cancel a job, even a plain producer's that no worker has seen yet."""
        await self._run("cancel", job_id, REVOKE_SECONDS)

    @translating
    async def forget(self, job_ids: Iterable[str], *, keep_failed: bool = False) -> None:
        """Free all that these jobs hold in Redis, cancelling those that have not ended."""
        await self._run("forget", int(keep_failed), *job_ids)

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
        await self._run("report", entries, WORKER_SILENCE_SECONDS, *gone)

    @translating
    async def remove(self, name: str) -> int:
        """End a model, or a queue that has none. Returns how many jobs that cancelled. Safe to repeat."""
        if any(model.workers for model in await self.survey(name)):
            raise InvalidRequest(
                f"model {name} still has workers: take it out of the fleet file and apply that"
            )
        models = {model.name: model for model in await self.models()}
        seconds = models[name].result_seconds if name in models else UNOWNED_RESULT_SECONDS
        step = await self._run("remove", name, seconds) if name.isprintable() else None
        if not step:
            raise UnknownModel(f"{unknown('model', name, models)}, and no queue has that name")
        cancelled, more = step
        while more and (step := await self._run("remove", name, seconds)):
            cancelled, more = cancelled + step[0], step[1]
        return int(cancelled)

    @translating
    async def release_worker(self, model: str, worker: str, blame: Blame | None) -> int:
        """Hand back at once what a dead worker held. Call it before that name is used again."""
        return int(await self._run("end_leases", f"{model}|{worker}|", blame or ""))

    @translating
    async def upkeep(self, lease_seconds: float) -> int:
        """Returns how many jobs were taken back from lapsed leases."""
        returned = await self._run("upkeep", lease_seconds)
        if returned is not None:  # else another process has just done this round
            await self.unowned_queues()  # to carry the search on
            await self._run("keep_chords", CHORD_SECONDS, *CHORD_KEY_ENDINGS)
        return int(returned or 0)


def unknown_job(job_id: str) -> UnknownJob:
    return UnknownJob(f"no job {job_id!r:.100}: it was never submitted, or its result has expired")


def _stored(outcome: bytes | None, record: bytes, ended: int, stream: bytes) -> StoredJob | None:
    if ended and outcome is None:
        return None
    return StoredJob(orjson.loads(record), outcome, b"[%b]" % stream[:-1])


def _snapshot(job: StoredJob) -> Snapshot:
    # pydantic's parser is several times quicker than orjson on one long string, such as packed vectors.
    return Snapshot(job.record, from_json(job.outcome) if job.outcome else None, orjson.loads(job.deltas))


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
