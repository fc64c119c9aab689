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
from stokehold.bulk.options import RunOptions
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
    def __init__(
        self, session: Session, dispatcher: Dispatcher, options: RunOptions, *, is_batch: bool
    ) -> None:
        """A batch of the Batch API has its own list on the fleet page."""
        self._session, self._dispatcher, self._options, self._is_batch = (
            session,
            dispatcher,
            options,
            is_batch,
        )
        self._started, self._started_at = time.monotonic(), time.time()
        self.first_error: str | None = None
        self._id = self._waiting = ""
        self._is_cancelled = False

    async def begin(self, pipeline: Pipeline) -> None:
        """Its sink is open."""
        self._pipeline, self._sink, self._senders = pipeline, pipeline.sink, pipeline.senders
        self._id = hashlib.sha256(os.fsencode(self._sink.id)).hexdigest()[:16]
        self._dispatcher.mark_tasks(BATCH_RUN if self._is_batch else self._id)
        await self._survey()

    def _output_rows(self, input_rows: int) -> int:
        return min(input_rows, self._options.preview or input_rows) * self._options.copies

    def summary(self) -> RunSummary:
        pipeline, tally, total = self._pipeline, self._sink.tally, self._pipeline.total
        waits = [*(sender.waiting for sender in self._senders), self._dispatcher.obstacle, self._waiting]
        return RunSummary(
            rows=self._output_rows(pipeline.limit.rows) - pipeline.skipped + self._sink.resumed,
            ok=tally.ok,
            failed=tally.failed,
            truncated=tally.truncated,
            resumed=self._sink.resumed + min((each.carried for each in pipeline.asking.answers), default=0),
            seconds=time.monotonic() - self._started,
            first_error=self.first_error,
            total=total and self._output_rows(total),
            waiting=next(filter(None, waits), None),
            **{name: sum(sender.tokens[name] for sender in self._senders) for name in _TOKENS},
        )

    def final_summary(self) -> RunSummary:
        pipeline, sink, summary = self._pipeline, self._sink, self.summary()
        parts = (pipeline.input.source, *pipeline.steps)
        ending = {
            "complete": not pipeline.limit.left_rows,
            "cut": sink.tally.cut,
            "removed": pipeline.asking.answers[0].removed if sink.is_update else 0,
            "left_out": pipeline.input.source.left_out,
            "notes": [*(note for part in parts for note in part.notes()), *sink.notes],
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
                    await self._survey(*busy)
            except Unavailable as error:
                self._waiting = str(error)
        raise JobCancelled("this run was cancelled; the same command resumes it")

    async def _survey(self, *busy: str) -> None:
        """Of the models that have tasks of this run, or else of all."""
        models = await self._session.store.survey(*busy)
        for sender in self._senders:
            sender.window.observe(models)
        idle = {*busy} - {model.name for model in models if any(w.state == "ready" for w in model.workers)}
        self._waiting = f"no worker is ready for model {min(idle)}" if idle else ""
        if paused := [model.name for model in models if model.paused and busy]:
            self._waiting = f"model {paused[0]} is paused"
        if {*busy} - {model.name for model in models if model.waiting or model.running}:
            self._dispatcher.recheck()

    async def keep_reporting(self) -> None:
        while True:
            await self.report("running")
            await asyncio.sleep(_SURVEY_SECONDS)

    async def report(self, state: RunState) -> None:
        """To the fleet page, once the run has begun. The reply says whether it is asked to stop."""
        if not self._id:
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
            cause=self.first_error and _QUOTED_ANSWER.sub(r"\1", self.first_error),
            rows_left=rows_left,
            is_batch=self._is_batch,
            **summary.model_dump(include={"total", "ok", "failed"}),
        )
        with suppress(StokeholdError):
            self._is_cancelled |= await self._session.report_run(progress)
