"""How far a run has come and why it waits, told to its caller, the fleet page and the autoscaler."""

import asyncio
import hashlib
import json
import math
import os
import re
import time
from collections import Counter
from contextlib import suppress

from stokehold.bulk.builder import Pipeline
from stokehold.bulk.column_types import JSON
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.summary import OnProgress, Preview, RunSummary
from stokehold.session import Session
from stokehold_core.jobs.errors import JobCancelled, StokeholdError, Unavailable
from stokehold_core.jobs.listing import BATCH_RUN
from stokehold_core.jobs.status import DEFAULT_TENANT
from stokehold_core.store.runs import RunProgress, RunState

_NOTIFY_SECONDS = 0.25
_SURVEY_SECONDS = 1
_TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_QUOTED_ANSWER = re.compile(r"(the answer [^:]*):.*", re.DOTALL)  # which the fleet page must not show


class Progress:
    def __init__(self, session: Session, pipeline: Pipeline, began: float, *, is_batch: bool) -> None:
        """A batch of the Batch API has its own list on the fleet page."""
        self._session, self._pipeline, self._began, self._is_batch = session, pipeline, began, is_batch
        self._sink, self._senders, self._options = pipeline.sink, pipeline.senders, pipeline.options
        self._id, self._started_at = hashlib.sha256(os.fsencode(self._sink.id)).hexdigest()[:16], time.time()
        self.dispatcher = Dispatcher(session, self._options.tenant, BATCH_RUN if is_batch else self._id)
        self._waiting: str | None = None
        self._is_listed = self._is_cancelled = False

    def summary(self) -> RunSummary:
        pipeline, tally = self._pipeline, self._sink.tally
        waits = [*(sender.waiting for sender in self._senders), self.dispatcher.obstacle, self._waiting]
        return RunSummary(
            rows=pipeline.rows,
            resumed=self._sink.resumed + min((each.carried for each in pipeline.asking.answers), default=0),
            seconds=time.monotonic() - self._began,
            total=pipeline.total and pipeline.output_rows(pipeline.total),
            waiting=next(filter(None, waits), None),
            **{name: getattr(tally, name) for name in ("ok", "failed", "truncated", "cut", "first_error")},
            **{name: sum(sender.tokens[name] for sender in self._senders) for name in _TOKENS},
        )

    def final_summary(self) -> RunSummary:
        pipeline, sink, summary = self._pipeline, self._sink, self.summary()
        of_steps = (note for step in pipeline.steps for note in step.notes())
        ending = {
            "complete": not pipeline.limit.left_rows,
            "removed": pipeline.removed,
            "left_out": pipeline.input.source.left_out,
            "notes": [*pipeline.input.source.notes(), *of_steps, *sink.notes],
            "waiting": None,
        }
        if self._options.preview and isinstance(sink, TableSink):
            ending["preview"] = self._preview(sink, summary)
        return summary.model_copy(update=ending)

    def _preview(self, sink: TableSink, summary: RunSummary) -> Preview:
        """Rows in the slots that the sample left free may add no time at all."""
        pipeline, rows = self._pipeline, self._pipeline.limit.rows * self._options.copies
        table = sink.table().drop_columns([answers.hash for answers in pipeline.asking.answers])
        sample, scale = table.to_pylist(), rows / max(1, len(table))
        for name in (field.name for field in table.schema if field.type == JSON):
            for row in sample:
                row[name] = row[name] and json.loads(row[name])
        seconds = time.monotonic() - (self._senders[0].began or time.monotonic())
        slots = max(1, min(served.slots for served in pipeline.served.values()))
        return Preview(
            sample=sample,
            rows=rows,
            prompt_tokens=round(summary.prompt_tokens * scale),
            completion_tokens=round(summary.completion_tokens * scale),
            seconds=(seconds * min(scale, math.ceil(rows / slots)), seconds * scale),
        )

    async def keep_notifying(self, on_progress: OnProgress) -> None:
        while on_progress:
            on_progress(self.summary())
            await asyncio.sleep(_NOTIFY_SECONDS)

    async def watch_fleet(self) -> None:
        while not self._is_cancelled:
            await asyncio.sleep(_SURVEY_SECONDS)
            try:
                if busy := {model for sender in self._senders for model in sender.window.busy_models}:
                    await self.survey(*busy)
            except Unavailable as error:
                self._waiting = str(error)
        raise JobCancelled("this run was cancelled; the same command resumes it")

    async def survey(self, *busy: str) -> None:
        """Of the models that have tasks of this run, or else of all."""
        models = await self._session.store.survey(*busy)
        for sender in self._senders:
            sender.window.observe(models)
        idle = {*busy} - {model.name for model in models if any(w.state == "ready" for w in model.workers)}
        self._waiting = f"no worker is ready for model {min(idle)}" if idle else None
        if paused := [model.name for model in models if model.paused and busy]:
            self._waiting = f"model {paused[0]} is paused"
        if {*busy} - {model.name for model in models if model.waiting or model.running}:
            self.dispatcher.recheck()

    async def keep_reporting(self) -> None:
        self._is_listed = True
        while True:
            await self.report("running")
            await asyncio.sleep(_SURVEY_SECONDS)

    async def report(self, state: RunState) -> None:
        """To the fleet page, once the run has begun. The reply says whether it is asked to stop."""
        if not self._is_listed:
            return
        summary, rows_left = self.summary(), Counter[str]()
        left = max(summary.total or 0, summary.rows) - summary.ok - summary.failed
        # Unread batch lines are taken to name models in the same shares as those sent so far.
        for sent in (sender.rows_sent for sender in self._senders):
            rows_left.update({model: math.ceil(left * rows / sent.total()) for model, rows in sent.items()})
        models = {served.model.name for served in self._pipeline.served.values() if served.model}
        progress = RunProgress(
            id=self._id,
            name=self._sink.name,
            model=", ".join(sorted(models or rows_left)),
            tenant=self._options.tenant or DEFAULT_TENANT,
            state=state,
            started_at=self._started_at,
            cause=summary.first_error and _QUOTED_ANSWER.sub(r"\1", summary.first_error),
            rows_left=rows_left,
            is_batch=self._is_batch,
            **summary.model_dump(include={"total", "ok", "failed"}),
        )
        with suppress(StokeholdError):
            self._is_cancelled |= await self._session.report_run(progress)
