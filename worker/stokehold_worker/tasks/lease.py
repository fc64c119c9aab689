"""A worker's side of the store. Blocking, for Celery's consumer thread."""

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import orjson
from redis import Redis
from redis.exceptions import OutOfMemoryError

from stokehold_core.connection import text
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store.keys import key
from stokehold_core.store.records import REVOKE_SECONDS, Blame, Claim, JobRecord, Outcome
from stokehold_core.store.scripts import Scripts

# finish.lua takes an outcome for every job, and ignores it where the job has one already.
_IF_NONE_IS_STORED = Outcome("the job ended, but Redis lost its outcome", "engine_error")

STAGED_BYTES = 2**18  # a smaller outcome is not worth a second round trip
_STAGED_SECONDS = 60  # for one whose worker dies before it can finish the job


class ClaimReply(NamedTuple):
    claims: list[Claim]
    empty_steps: int  # how many priorities, from the highest, have nothing more
    held: int  # how many jobs are under the lease now
    to_stop: list[str]  # held jobs that were cancelled or have expired
    popped: int  # messages taken off the queue, also those that were thrown away


class Deltas(NamedTuple):
    """A piece of a job's stream."""

    job_id: str
    bytes_before: int = 0
    deltas_before: int = 0
    text: bytes = b""  # JSON values, each followed by a comma


class Ending(NamedTuple):
    job_id: str
    outcome: Outcome | None  # None if Redis has it already
    canvas_follows: bool  # then the job stays under the lease until its canvas is sent
    tail: Deltas | None = None  # the end of its stream

    @property
    def result_bytes(self) -> int:
        """0 for a failure, which is small enough to be stored at any time."""
        return len(self.outcome.text) if self.outcome and not self.outcome.code else 0


class LeaseLost(Exception):
    """The lease lapsed, and its jobs have gone back to the queue."""


class Lease:
    """One lease covers all that a worker holds. Once it is lost, no write under it is accepted."""

    def __init__(self, redis: Redis, model: ModelSettings, worker: str) -> None:
        self.renewal_seconds = min(1, model.lease_seconds / 4)
        self._redis, self._model, self._worker = redis, model, worker
        self._run = Scripts(redis)
        self.workers = 1  # of its model, at the last renewal
        self.unreserved_bytes = STAGED_BYTES  # of outcomes, which Redis last said that it has room for
        self.replace()

    def replace(self) -> None:
        """Become a new, empty lease, which the next renewal opens."""
        self._id = f"{self._model.name}|{self._worker}|{secrets.token_hex(4)}"
        self._opened, self._renew_at = False, 0.0

    def renew_if_due(self) -> None:
        if time.monotonic() >= self._renew_at:
            self.renew()
            self._renew_at = time.monotonic() + self.renewal_seconds

    def renew(self) -> None:
        workers = self._run("renew", self._id, self._model.lease_seconds, int(not self._opened))
        if not workers:
            raise LeaseLost
        self._opened, self.workers = True, workers

    def claim(self, room: int, bulk_room: int, held_back: Iterable[str] = ()) -> ClaimReply:
        reply = self._run("claim", self._id, self._model.result_seconds, room, bulk_room, *held_back)
        if not reply:
            raise LeaseLost
        empty_steps, held, to_stop, claimed, popped = reply
        claims = [
            Claim(text(id), orjson.loads(record), message, body) for id, record, message, body in claimed
        ]
        return ClaimReply(claims, empty_steps, held, [text(id) for id in to_stop], popped)

    def held(self) -> set[str]:
        return {text(id) for id in self._redis.hkeys(key("held", self._id))}

    def delayed(self, limit: int) -> list[tuple[str, JobRecord, float]]:
        """The model's next (job, record, time due). Only one of its workers lists them."""
        leases: Any = self._redis.zrange(key("leases"), 0, -1)
        of_this_model = [id for id in map(text, leases) if id.startswith(f"{self._model.name}|")]
        if self._id != min(of_this_model, default=None):
            return []
        entries: Any = self._redis.zrange(key("delayed", self._model.name), 0, limit - 1, withscores=True)
        due = {json.loads(message)["headers"]["id"]: moment for message, moment in entries}
        stored = zip(due, self._redis.mget(key("job", id) for id in due) if due else (), strict=True)
        return [(id, orjson.loads(record), due[id]) for id, record in stored if record]

    def relay(self, notifications: Mapping[str, list[bytes]]) -> list[str]:
        """Notify each client named, and store nothing. Returns the jobs whose streams have a new reader."""
        messages = ((client, b"[%b]" % b",".join(items)) for client, items in notifications.items())
        return [text(id) for id in self._run("relay", self._id, *chain.from_iterable(messages))]

    def append(self, pieces: Iterable[Deltas]) -> list[list[str] | None]:
        """Store deltas. Returns each job's watchers, or None if the job must start again."""
        replies = self._run("append", self._id, *chain.from_iterable(pieces))
        return [None if watchers is None else list(map(text, watchers)) for watchers in replies]

    def reserve(self, results: Iterable[tuple[str, str, int, str, float]]) -> list[bool | str]:
        """For each result, as reserve.lua takes it: whether there is room, or why there never will be."""
        verdicts = self._run("reserve", self._id, *chain.from_iterable(results))
        return [text(verdict) if isinstance(verdict, bytes) else bool(verdict) for verdict in verdicts]

    def finish(self, endings: list[Ending], reserved: int = 0) -> set[str]:
        """Store outcomes. Returns the jobs that are not ours."""
        staged = {job_id for job_id, outcome, *_ in endings if outcome and self._stage(job_id, outcome)}
        reply = self._finish(endings, reserved, staged)
        if reply is None:  # Redis restarted or failed over between the two steps
            reply = self._finish(endings, reserved, staged=set())
        not_ours, self.unreserved_bytes = reply
        return {text(id) for id in not_ours}

    def _stage(self, job_id: str, outcome: Outcome) -> bool:
        """Write a large success by a plain SET, which costs Redis less than a script's argument does.

        A bulk task's is left to the script, which alone can keep it off the disk.
        """
        if outcome.code or outcome.rows or len(outcome.text) < STAGED_BYTES:
            return False
        try:
            self._redis.set(key("staged", self._id, job_id), outcome.text, ex=_STAGED_SECONDS)
        except OutOfMemoryError:  # only a script can write to a full Redis
            return False
        return True

    def _finish(self, endings: list[Ending], reserved: int, staged: set[str]) -> Any:
        arguments: list[bytes | str | int] = []
        for job_id, given, canvas_follows, tail in endings:
            outcome, tail = given or _IF_NONE_IS_STORED, tail or Deltas(job_id)
            arguments += [job_id, outcome.code or "", "" if job_id in staged else outcome.text]
            arguments += [int(canvas_follows), outcome.prompt_tokens, outcome.completion_tokens]
            arguments += [tail.bytes_before, tail.deltas_before, tail.text]
            arguments.append(orjson.dumps(outcome.rows) if outcome.rows else "")
        return self._run("finish", self._id, reserved, *arguments)

    def release(self, jobs: Iterable[tuple[str, float | None]]) -> None:
        """Hand back (job, the time before which it must not run), without spending a try."""
        self._run("release", self._id, *chain.from_iterable((id, due or "") for id, due in jobs))

    def revoke(self, job_id: str) -> None:
        self._run("cancel", job_id, REVOKE_SECONDS)

    def close(self, blame: Blame | None) -> None:
        self._run("end_leases", self._id, blame or "")
