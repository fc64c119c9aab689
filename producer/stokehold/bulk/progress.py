"""How far a run has come and why it waits, told to its caller, the fleet page and the autoscaler."""

import asyncio
import hashlib
import math
import os
import re
import time
from collections import Counter
from contextlib import suppress

from stokehold.bulk.builder import Pipeline
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preview import preview_of
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.steps.select import Unfinished
from stokehold.bulk.summary import OnProgress, RunSummary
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
    def __init__(self, session: Session, dispatcher: Dispatcher, options: RunOptions) -> None:
        self._session, self._dispatcher, self._options = session, dispatcher, options
        self._started, self._started_at = time.monotonic(), time.time()
        self.first_error: str | None = None
        self.is_stopping = self._is_cancelled = False
        self._waiting: str | None = None
        self._reporting: asyncio.Task[None] | None = None

    def begin(self, pipeline: Pipeline, *, is_batch: bool) -> None:
        """Its sink is open. A batch of the Batch API has its own list on the fleet page."""
        self._pipeline, self._sink, self._senders = pipeline, pipeline.sink, pipeline.asking.senders
        self._id, self._is_batch = hashlib.sha256(os.fsencode(self._sink.id)).hexdigest()[:16], is_batch
        self._dispatcher.mark_tasks(BATCH_RUN if is_batch else self._id)
        self._reporting = asyncio.create_task(self._keep_reporting())

    @property
    def skipped(self) -> int:
        """The rows read so far that the output had already."""
        return sum(step.skipped for step in self._pipeline.steps if isinstance(step, Unfinished))

    def _output_rows(self, input_rows: int) -> int:
        return min(input_rows, self._options.preview or input_rows) * self._options.copies

    def summary(self) -> RunSummary:
        pipeline, tally, total = self._pipeline, self._sink.tally, self._pipeline.total
        waits = [*(sender.waiting for sender in self._senders), self._dispatcher.obstacle, self._waiting]
        return RunSummary(
            rows=self._output_rows(pipeline.limit.rows) - self.skipped + self._sink.resumed,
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
        source = pipeline.input.source
        ending = {
            "complete": not pipeline.limit.left_rows,
            "cut": sink.tally.cut,
            "removed": pipeline.asking.answers[0].removed if sink.is_update else 0,
            "left_out": source.left_out,
            "notes": [
                *source.notes(),
                *(note for step in pipeline.steps for note in step.notes()),
                *sink.notes,
            ],
            "waiting": None,
        }
        if self._options.preview and isinstance(sink, TableSink):
            ending["preview"] = preview_of(
                pipeline, sink, summary, pipeline.limit.rows * self._options.copies
            )
        return summary.model_copy(update=ending)

    async def keep_notifying(self, on_progress: OnProgress) -> None:
        while on_progress:
            on_progress(self.summary())
            await asyncio.sleep(_NOTIFY_SECONDS)

    async def watch_fleet(self) -> None:
        while True:
            if self._is_cancelled:
                raise JobCancelled("this run was cancelled; the same command resumes it")
            await asyncio.sleep(_SURVEY_SECONDS)
            if not (busy := {model for sender in self._senders for model in sender.window.busy_models}):
                continue
            try:
                models = await self._session.store.survey(*busy)
            except Unavailable as error:
                self._waiting = str(error)
                continue
            for sender in self._senders:
                sender.window.observe(models)
            idle = busy - {model.name for model in models if any(w.state == "ready" for w in model.workers)}
            self._waiting = f"no worker is ready for model {min(idle)}" if idle else None
            if paused := [model.name for model in models if model.paused]:
                self._waiting = f"model {paused[0]} is paused"
            if busy - {model.name for model in models if model.waiting or model.running}:
                self._dispatcher.recheck()

    async def _keep_reporting(self) -> None:
        """Also while the output is finished, which can take long enough for the run to seem lost."""
        while not self.is_stopping:
            self._is_cancelled |= await self._send("running")
            await asyncio.sleep(_SURVEY_SECONDS)

    async def report(self, state: RunState) -> None:
        """The run has ended."""
        if self._reporting:
            self._reporting.cancel()
            self._reporting = None  # its traceback would keep the input, and so its processes, alive
            await self._send(state)

    async def _send(self, state: RunState) -> bool:
        """Returns whether the run is asked to stop."""
        with suppress(StokeholdError):
            return await self._session.report_run(self._for_the_page(state))
        return False

    def _for_the_page(self, state: RunState) -> RunProgress:
        summary, rows_left = self.summary(), Counter[str]()
        left = max(summary.total or 0, summary.rows) - summary.ok - summary.failed
        # Unread batch lines are taken to name models in the same shares as those sent so far.
        for sent in (sender.rows_sent for sender in self._senders):
            rows_left.update({model: math.ceil(left * rows / sent.total()) for model, rows in sent.items()})
        models = {served.model.name for served in self._pipeline.served.values() if served.model}
        return RunProgress(
            id=self._id,
            name=self._sink.name,
            model=", ".join(sorted(models or rows_left)),
            tenant=self._options.tenant or DEFAULT_TENANT,
            state=state,
            started_at=self._started_at,
            total=summary.total,
            ok=summary.ok,
            failed=summary.failed,
            cause=self.first_error and _QUOTED_ANSWER.sub(r"\1", self.first_error),
            rows_left=rows_left,
            is_batch=self._is_batch,
        )
