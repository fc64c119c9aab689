"""How far a run has come and why it waits, told to its caller, the fleet page and the autoscaler."""

import asyncio
import hashlib
import math
import os
import re
import time
from collections import Counter
from contextlib import suppress

from stokehold.bulk.dispatch import Dispatcher
from stokehold.bulk.options import RunOptions
from stokehold.bulk.plan.planner import Planner
from stokehold.bulk.read.inputs import Input
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.bulk.window import Window
from stokehold.bulk.work import Rows
from stokehold.bulk.write.output import Output
from stokehold.session import Session
from stokehold_core.jobs.errors import JobCancelled, StokeholdError, Unavailable
from stokehold_core.jobs.listing import BATCH_RUN
from stokehold_core.jobs.results import Usage
from stokehold_core.jobs.status import DEFAULT_TENANT
from stokehold_core.store.runs import RunProgress, RunState

_NOTIFY_SECONDS = 0.25
_SURVEY_SECONDS = 1
_QUOTED_ANSWER = re.compile(r"(the answer [^:]*):.*", re.DOTALL)  # which the fleet page must not show


class Progress:
    def __init__(
        self, session: Session, output: Output, options: RunOptions, window: Window, dispatcher: Dispatcher
    ) -> None:
        self._session, self._output, self._options = session, output, options
        self._window, self._dispatcher = window, dispatcher
        self._started, self._started_at = time.monotonic(), time.time()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        self._first_error: str | None = None
        self._waiting: str | None = None
        self._id = hashlib.sha256(os.fsencode(output.place.path)).hexdigest()[:16]
        self._rows_sent: Counter[str] = Counter()  # by model
        self._reporting: asyncio.Task[None] | None = None
        self._is_cancelled = False

    def begin(self, input: Input, planner: Planner, *, listed: bool) -> None:
        """The output is open. `listed` says whether the fleet page shows this run."""
        self._input, self._planner, self._is_listed = input, planner, listed
        self._dispatcher.mark_tasks(self._id if listed else BATCH_RUN)
        self._reporting = asyncio.create_task(self._keep_reporting())

    def count_sent(self, rows: Rows) -> None:
        if rows.target:
            self._rows_sent[rows.target.model] += len(rows)

    def count(self, errors: list[str], usage: Usage | None = None) -> None:
        if errors and not self._first_error:
            self._first_error = errors[0]
        if usage:
            self._prompt_tokens += usage.prompt_tokens
            self._cached_tokens += usage.cached_tokens
            self._completion_tokens += usage.completion_tokens

    def summary(self) -> RunSummary:
        tally = self._output.tally
        return RunSummary(
            rows=self._input.rows - self._input.skipped + self._output.resumed,
            ok=tally.ok,
            failed=tally.failed,
            truncated=tally.truncated,
            resumed=self._output.resumed + self._output.carried,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            completion_tokens=self._completion_tokens,
            seconds=time.monotonic() - self._started,
            first_error=self._first_error,
            total=self._input.total,
            waiting=self._why_waiting(),
        )

    def _why_waiting(self) -> str | None:
        if self._planner.is_sorting:
            return "sorting the rows by their prefixes"
        if self._options.update and not (self._rows_sent or self._output.tally.rows):
            return "comparing the input with the output"
        return self._dispatcher.obstacle or self._waiting

    def final_summary(self) -> RunSummary:
        notes = self._input.notes + self._input.layout.notes() + self._output.notes
        said = {"left_out": self._input.left_out, "notes": notes}
        return self.summary().model_copy(update={"complete": True, "waiting": None, **said})

    async def keep_notifying(self, on_progress: OnProgress) -> None:
        while on_progress:
            on_progress(self.summary())
            await asyncio.sleep(_NOTIFY_SECONDS)

    async def watch_fleet(self) -> None:
        while True:
            if self._is_cancelled:
                raise JobCancelled("this run was cancelled; the same command resumes it")
            await asyncio.sleep(_SURVEY_SECONDS)
            if not (busy := self._window.busy_models):
                continue
            try:
                models = await self._session.store.survey(*busy)
            except Unavailable as error:
                self._waiting = str(error)
                continue
            self._window.observe(models)
            idle = busy - {model.name for model in models if any(w.state == "ready" for w in model.workers)}
            self._waiting = f"no worker is ready for model {min(idle)}" if idle else None
            if paused := [model.name for model in models if model.paused]:
                self._waiting = f"model {paused[0]} is paused"
            if busy - {model.name for model in models if model.waiting or model.running}:
                self._dispatcher.recheck()

    async def _keep_reporting(self) -> None:
        """Also while the output is finished, which can take long enough for the run to seem lost."""
        while not self._output.is_stopping:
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

    def _rows_left(self) -> dict[str, int]:
        """By model. Unread batch lines are taken to name models in the same shares as those sent so far."""
        summary, sent = self.summary(), self._rows_sent
        left = max(summary.total or 0, summary.rows) - summary.ok - summary.failed
        return {model: math.ceil(left * rows / sent.total()) for model, rows in sent.items()}

    def _for_the_page(self, state: RunState) -> RunProgress:
        summary = self.summary()
        return RunProgress(
            id=self._id,
            name=self._output.place.name,
            model=self._options.model or ", ".join(sorted(self._rows_sent)),
            tenant=self._options.tenant or DEFAULT_TENANT,
            state=state,
            started_at=self._started_at,
            total=summary.total,
            ok=summary.ok,
            failed=summary.failed,
            cause=self._first_error and _QUOTED_ANSWER.sub(r"\1", self._first_error),
            rows_left=self._rows_left(),
            is_batch=not self._is_listed,
        )
