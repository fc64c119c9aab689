"""The jobs that a filter chooses: list them a page at a time, count them, or cancel them."""

import base64
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Self, get_args

import orjson
from pydantic import TypeAdapter

from stokehold_core.connection import text, translating
from stokehold_core.jobs.errors import InvalidRequest, UnknownModel
from stokehold_core.jobs.listing import (
    BATCH_RUN,
    MAX_ENDED_LISTED,
    MAX_PAGE_SIZE,
    Cancellation,
    JobFilter,
    JobPage,
    ListedJob,
)
from stokehold_core.jobs.status import FINAL_STATES, PRIORITY_STEPS, State
from stokehold_core.jobs.validation import unknown
from stokehold_core.store.keys import key
from stokehold_core.store.records import JobRecord, shown_fields
from stokehold_core.store.registry import by_name
from stokehold_core.store.runs import RunProgress, ask_run_to_stop, recent_runs
from stokehold_core.store.store import UNOWNED_RESULT_SECONDS, Store
from stokehold_core.store.walk import Criteria, Cursor, Place, Walk

_SEARCH_SECONDS = 5  # for one page, where few of many jobs match
_PRIORITIES = {step: priority for priority, step in PRIORITY_STEPS.items()}
_RUN_ID = re.compile("[0-9a-f]{16,24}")


class Selection:
    """Fixed when it is made, so that a cancel ends even while new jobs keep coming."""

    def __init__(self, store: Store, filter: JobFilter, criteria: Criteria, run: RunProgress | None) -> None:
        self._store, self._filter, self._criteria, self._run = store, filter, criteria, run

    @classmethod
    @translating
    async def of(cls, store: Store, filter: JobFilter) -> Self:
        models = await _models(store, filter.model)
        run = await _run(store, filter)
        now = float(await store.run("moment", *models))
        now = now if filter.as_of is None else min(now, filter.as_of)
        fields = {
            "model": filter.model and next(iter(models)),
            "tenant": filter.tenant,
            "state": filter.state,
            "step": filter.priority and PRIORITY_STEPS[filter.priority],
            "run": run.id if run else filter.run,
            "latest": now - (filter.older_than or 0),
            "earliest": 0 if filter.newer_than is None else now - filter.newer_than,
        }
        if filter.run and not filter.priority:
            fields["step"] = PRIORITY_STEPS["bulk"]  # so that the other queues are not read
        given = {name: value for name, value in fields.items() if value is not None}
        states: frozenset[State] = frozenset([filter.state] if filter.state else get_args(State))
        return cls(store, filter.model_copy(update={"as_of": now}), Criteria(models, states, given), run)

    @translating
    async def page(self, limit: int, after: str | None = None) -> JobPage:
        if not isinstance(limit, int) or not 1 <= limit <= MAX_PAGE_SIZE:
            raise InvalidRequest(f"limit must be a whole number from 1 to {MAX_PAGE_SIZE}")
        jobs, end = await self._fill_page(limit, _decode(after) if after else None)
        return JobPage(jobs=list(jobs.values()), next=end and _encode(end), notes=await self._left_out())

    async def _fill_page(
        self, limit: int, start: Cursor | None
    ) -> tuple[dict[str, ListedJob], Cursor | None]:
        jobs: dict[str, ListedJob] = {}  # by id, since a job that moves on is met again
        give_up, last = time.monotonic() + _SEARCH_SECONDS, start
        async for stretch in Walk(self._store, self._criteria, "list").stretches(start):
            for id, record, cursor in stretch.jobs:
                if len(jobs) == limit and id not in jobs:
                    return jobs, last
                jobs[id], last = _listed(id, record), cursor
            if stretch.end and time.monotonic() > give_up:
                return jobs, stretch.end
        return jobs, None

    async def _left_out(self) -> list[str]:
        redis, states, notes = self._store.redis, self._criteria.states, []
        if states & {"failed", "expired"} and await redis.zcard(key("failed")) >= MAX_ENDED_LISTED:
            notes.append(f"only the fleet's latest {MAX_ENDED_LISTED:,} failed and expired jobs are listed")
        for model in self._criteria.models if states & {"succeeded", "cancelled"} else ():
            totals = await redis.hmget(key("model", model), ["succeeded", "cancelled"])
            if sum(int(total or 0) for total in totals) > await redis.zcard(key("history", model)):
                notes.append(
                    f"model {model} has had more jobs succeed or be cancelled than are listed: the list has "
                    f"the latest {MAX_ENDED_LISTED:,} that are still kept"
                )
        return notes

    @translating
    async def cancel(self, *, dry_run: bool = False) -> Cancellation:
        """Safe to repeat, as it must be if Redis goes away halfway."""
        if self._filter.state in FINAL_STATES:
            raise InvalidRequest(f"only queued and running jobs can be cancelled, not {self._filter.state}")
        runs, notes = set(), []
        if self._run and self._run.state == "running":
            runs.add(self._run.id)
            if not dry_run:  # it may have no task out just now
                await ask_run_to_stop(self._store, self._run)
        elif self._run:
            notes.append(f"the bulk run {self._run.name} had already ended: {self._run.state}")
        unfinished = replace(self._criteria, states=self._criteria.states - FINAL_STATES)
        by_run: Counter[str] = Counter()
        async for stretch in Walk(self._store, unfinished, "count" if dry_run else "cancel").stretches():
            by_run += stretch.by_run
        if in_batches := by_run.pop(BATCH_RUN, 0):
            notes.append(
                f"tasks of batches are left alone ({in_batches}), since they would be sent again: "
                "cancel a batch on the fleet page, or with POST /v1/batches/ID/cancel"
            )
        runs, as_of = runs | by_run.keys() - {""}, self._filter.as_of or 0
        return Cancellation(cancelled=by_run.total(), as_of=as_of, runs=sorted(runs), notes=notes)


def check_not_empty(filter: JobFilter) -> None:
    """For a cancel. A variable that is None by mistake must not cancel every job."""
    if not filter.model_dump(exclude_none=True, exclude={"as_of"}):
        raise InvalidRequest("name the jobs to cancel with a filter; older_than=0 stands for all of them")


async def _models(store: Store, name: str | None) -> dict[str, int]:
    """The named model or all, with how long each keeps results. A queue that has no model counts as one."""
    models = by_name(await store.models())
    unowned = (queue.decode(errors="replace") for queue in await store.redis.smembers(key("unowned")))  # type: ignore[union-attr]
    known = dict.fromkeys(unowned, UNOWNED_RESULT_SECONDS)
    known |= {model.name: model.result_seconds for model in models.values()}
    if name is None:
        return known
    name = models[name].name if name in models else name
    if name not in known:
        raise UnknownModel(unknown("model", name, models))
    return {name: known[name]}


async def _run(store: Store, filter: JobFilter) -> RunProgress | None:
    """None for the id of a run whose record has gone. Its tasks may be left."""
    if filter.run is None:
        return None
    runs = [run for run in await recent_runs(store) if filter.tenant in (None, run.tenant)]
    named = [run for run in runs if filter.run in (run.id, run.name)]
    named = [run for run in named if run.state == "running"] or named[:1]
    if len(named) > 1:
        ids = ", ".join(run.id for run in named)
        raise InvalidRequest(
            f"several runs write to an output named {filter.run}; give one of their ids: {ids}"
        )
    if not named and not _RUN_ID.fullmatch(filter.run):
        raise InvalidRequest(unknown("bulk run", filter.run, [run.name for run in runs]))
    return named[0] if named else None


def _listed(id: str, record: JobRecord) -> ListedJob:
    return ListedJob(
        id=id,
        **shown_fields(record),
        priority=_PRIORITIES[record["step"]],
        run=record.get("run"),
        error_code=record.get("code"),
    )


def _encode(cursor: Cursor) -> str:
    return text(base64.urlsafe_b64encode(orjson.dumps([list(cursor.place), cursor.position]))).rstrip("=")


def _decode(after: str) -> Cursor:
    with suppress(ValueError, TypeError):
        place, position = TypeAdapter(tuple[Place, str]).validate_json(base64.urlsafe_b64decode(after + "=="))
        if (cursor := Cursor(place, position)).is_valid():
            return cursor
    raise InvalidRequest("after must be the `next` of an earlier page")
