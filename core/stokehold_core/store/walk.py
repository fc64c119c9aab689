"""Goes through the places where jobs are, in stretches so short that Redis keeps answering others.

There is no index of waiting jobs to keep up: their queues are the list.
"""

import re
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import orjson

from stokehold_core.connection import text
from stokehold_core.jobs.status import DEFAULT_TENANT, PRIORITY_STEPS, State
from stokehold_core.store.keys import key
from stokehold_core.store.records import JobRecord
from stokehold_core.store.store import Store

Action = Literal["list", "count", "cancel"]

# In the order that a job passes through them, so that one which moves on during a walk is met later.
KINDS: dict[str, tuple[State, ...]] = {
    "delayed": ("queued",),
    "queue": ("queued",),
    "suspects": ("queued",),
    "running": ("running",),
    "failed": ("failed", "expired"),
    "history": ("succeeded", "cancelled"),
}

# For one call of Redis. A plain producer's message may be of any size, so a stretch starts small and grows.
_MOST_JOBS: dict[Action, int] = {"list": 32, "count": 32, "cancel": 8}
_FIRST_JOBS = 4
_MOST_BYTES = 2**17
_TENANTS_AT_ONCE = 500

_NUMBER = r"-?\d{1,18}(\.\d{1,20})?(e[+-]\d\d)?"
_POSITIONS = {"queue": r"-?\d{1,18}", "suspects": r"\d{1,18}", "delayed": rf"{_NUMBER} \d{{1,18}}"}
_POSITIONS |= {"running": ".*", "failed": f"{_NUMBER} .+", "history": f"{_NUMBER} .+"}


class Place(NamedTuple):
    """Places are walked in the order that they sort in."""

    rank: int  # of its kind, in KINDS
    model: str = ""
    step: int = 0
    tenant: str = ""

    @property
    def kind(self) -> str:
        return list(KINDS)[self.rank]


class Cursor(NamedTuple):
    place: Place
    position: str = ""  # the last one read

    def is_valid(self) -> bool:
        is_known = 0 <= self.place.rank < len(KINDS)
        return is_known and bool(re.fullmatch(f"|{_POSITIONS[self.place.kind]}", self.position, re.ASCII))


@dataclass(frozen=True, slots=True)
class Criteria:
    """A filter in the store's terms. Its times are fixed, so a job that comes later never meets it."""

    models: dict[str, int]  # to look in, with the seconds that each keeps results for
    states: frozenset[State]
    fields: dict[str, Any]  # of a job's record, and `earliest` and `latest` for its time


class Stretch(NamedTuple):
    jobs: list[tuple[str, JobRecord, Cursor]]  # those listed, each with the cursor to go on after it
    by_run: Counter[str]  # those counted or cancelled; "" stands for no bulk run
    end: Cursor | None  # None where the place ends


class Walk:
    def __init__(self, store: Store, criteria: Criteria, action: Action) -> None:
        self._redis, self._run = store.redis, store.run
        self._store, self._criteria, self._action = store, criteria, action
        self._fields = orjson.dumps(criteria.fields)

    async def stretches(self, start: Cursor | None = None) -> AsyncIterator[Stretch]:
        for rank, states in enumerate(KINDS.values()):
            if self._criteria.states.isdisjoint(states) or (start and rank < start.place.rank):
                continue
            async for place in self._places(rank):
                if not start or place >= start.place:
                    position = start.position if start and place == start.place else ""
                    async for stretch in self._through(Cursor(place, position)):
                        yield stretch

    async def _places(self, rank: int) -> AsyncIterator[Place]:
        kind, fields = Place(rank).kind, self._criteria.fields
        for model in [""] if kind == "failed" else sorted(self._criteria.models):
            if kind != "queue":
                yield Place(rank, model)
                continue
            for step in [fields["step"]] if "step" in fields else PRIORITY_STEPS.values():
                named = [fields["tenant"]] if "tenant" in fields else await tenants(self._store, model, step)
                for tenant in sorted({DEFAULT_TENANT, *named}):  # a plain job of any tenant is in the inbox
                    yield Place(rank, model, step, tenant)

    def _through(self, cursor: Cursor) -> AsyncIterator[Stretch]:
        match cursor.place.kind:
            case "running":
                return self._through_running(cursor)
            case "failed" | "history":
                return self._through_ended(cursor)
            case _:
                return self._through_messages(cursor)

    async def _through_messages(self, start: Cursor) -> AsyncIterator[Stretch]:
        cursor: Cursor | None = start
        most = _FIRST_JOBS
        while cursor:
            stretch, size = await self._read(cursor, most, {})
            yield stretch
            cursor = stretch.end
            most = max(1, min(2 * most, most * _MOST_BYTES // (size or 1), _MOST_JOBS[self._action]))

    async def _through_running(self, start: Cursor) -> AsyncIterator[Stretch]:
        """The position is an id."""
        leases: Any = await self._redis.zrange(key("leases"), 0, -1)
        own = [lease for lease in map(text, leases) if lease.startswith(f"{start.place.model}|")]
        held = [text(id) for lease in own for id in await self._redis.hkeys(key("held", lease))]
        ids = sorted(id for id in held if id > start.position)
        most = _MOST_JOBS[self._action]
        for first in range(0, len(ids), most):
            yield await self._read_ids(start.place, {id: id for id in ids[first : first + most]})

    async def _through_ended(self, start: Cursor) -> AsyncIterator[Stretch]:
        """Newest first. The position is the time of a job's end, and its id."""
        place, most = start.place, _MOST_JOBS[self._action]
        name = key("failed") if place.kind == "failed" else key("history", place.model)
        time, _, last_id = start.position.partition(" ")
        while True:
            # Many jobs end in one step, and Redis orders those by their ids.
            ties: Any = await self._redis.zrevrangebyscore(name, time, time) if time else []
            positions = {id: f"{time} {id}" for id in map(text, ties) if id < last_id}
            older: Any = await self._redis.zrevrangebyscore(
                name, f"({time}" if time else "+inf", "-inf", start=0, num=most, withscores=True
            )
            positions |= {text(id): f"{ended!r} {text(id)}" for id, ended in older}
            if not positions:
                return
            positions = dict(list(positions.items())[:most])
            yield await self._read_ids(place, positions)
            time, _, last_id = list(positions.values())[-1].partition(" ")

    async def _read_ids(self, place: Place, positions: dict[str, str]) -> Stretch:
        stretch, _ = await self._read(Cursor(place), 0, positions)
        return stretch._replace(end=Cursor(place, list(positions.values())[-1]))

    async def _read(self, cursor: Cursor, most: int, positions: dict[str, str]) -> tuple[Stretch, int]:
        """`most` messages, or the jobs in `positions`. Also returns the bytes of the messages."""
        place = cursor.place
        where = (place.kind, place.model, place.step, place.tenant, cursor.position)
        keep_seconds = self._criteria.models.get(place.model, 0)
        end, size, listed, counts = await self._run(
            "walk", self._action, self._fields, *where, most, keep_seconds, *positions
        )
        jobs = [
            (text(id), orjson.loads(record), Cursor(place, text(position) or positions[text(id)]))
            for id, record, position in listed
        ]
        by_run = Counter({text(run): count for run, count in counts})
        return Stretch(jobs, by_run, Cursor(place, text(end)) if end else None), size


async def tenants(store: Store, model: str, step: int) -> set[str]:
    """Those with work at this priority. Their order changes as they are served, which ZSCAN allows for."""
    entries = store.redis.zscan_iter(key("turns", model, step), count=_TENANTS_AT_ONCE)
    return {text(tenant) async for tenant, _ in entries}
