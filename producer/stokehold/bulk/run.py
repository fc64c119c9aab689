"""The cycle of a run: ask the fleet, build the pipeline, and write its rows while the senders serve."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stokehold.bulk.batch import Batch, errors_in
from stokehold.bulk.build import Pipeline, Sink
from stokehold.bulk.interrupts import shield
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preflight import check_run
from stokehold.bulk.preview import preview_of
from stokehold.bulk.progress import Progress
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.served import Inquiry
from stokehold.bulk.sinks.output import Output
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.session import Session
from stokehold_core.store.registry import by_name
from stokehold_core.store.runs import RunState

_PATIENCE_SECONDS = 5
_TICK_SECONDS = 0.25


class Run:
    """A batch of the Batch API has its own list on the fleet page."""

    pipeline: Pipeline
    _is_built = False

    def __init__(
        self,
        session: Session,
        sink: Sink,
        options: RunOptions,
        on_progress: OnProgress,
        *,
        is_batch: bool = False,
    ) -> None:
        self._session, self._sink, self._options, self._on_progress = session, sink, options, on_progress
        self._dispatcher = Dispatcher(session, options.tenant)
        self._progress = Progress(session, self._dispatcher, options.tenant, is_batch=is_batch)
        self._writer = ThreadPoolExecutor(1, "stokehold-write")

    async def to_the_end(self, data: Any) -> RunSummary:
        """Cancelling it frees its tasks, and keeps the rows that have ended for the next run."""
        state: RunState = "stopped"
        try:
            async with asyncio.TaskGroup() as group:
                await self._build(data, group)
                await self._write(self._sink.open, self.pipeline.contents)
                self._progress.begin(self.pipeline)
                await self._flow(group)
            await self._write(self._finish)
            state = "finished"
        except BaseExceptionGroup as errors:
            raise _first_of(errors) from None
        finally:
            self._progress.is_stopping = True
            for sender in self.pipeline.senders if self._is_built else ():
                sender.close()
            closed = self._write(self._close)
            self._writer.shutdown(wait=False)
            await self._dispatcher.close()
            await closed
            await self._progress.report(state)
        return self._with_preview(self._progress.final_summary())

    async def _build(self, data: Any, group: asyncio.TaskGroup) -> None:
        options, models = self._options, by_name(await self._session.store.models())
        earlier = await asyncio.to_thread(self._sink.earlier)
        check = partial(check_run, data, self._sink, options, models)
        inquiry = Inquiry(self._session, self._dispatcher, options, earlier, check)
        notice = group.create_task(self._say_why_it_waits(inquiry))
        self._served = await inquiry.of_steps()
        notice.cancel()
        self.pipeline = await asyncio.to_thread(Pipeline, data, self._sink, options, self._served, models)
        self._is_built = True

    async def _say_why_it_waits(self, inquiry: Inquiry) -> None:
        await asyncio.sleep(_PATIENCE_SECONDS)
        if self._on_progress:
            self._on_progress(RunSummary(seconds=_PATIENCE_SECONDS, waiting=inquiry.waiting))

    async def _flow(self, group: asyncio.TaskGroup) -> None:
        pipeline, fleet = self.pipeline, await self._session.store.survey()
        if self._sink.tally.ok or (self._sink.is_update and self._options.retry_failed):
            for breaker in pipeline.breakers:  # the settings are known to work
                breaker.limit = 0
        batches = pipeline.batches()
        timers = [
            self._keep_committing(),
            self._progress.keep_notifying(self._on_progress),
            self._progress.watch_fleet(),
        ]
        running = [group.create_task(timer) for timer in timers]
        for sender in pipeline.senders:
            sender.window.observe(fleet)
            group.create_task(sender.serve(self._dispatcher))
        await self._write(self._write_all, batches)
        for timer in running:
            timer.cancel()

    def _write(self, work: Callable[..., None], *arguments: Any) -> asyncio.Future[None]:
        """Shielded: rows that have come back are written even if the run is stopping."""
        return shield(asyncio.get_running_loop().run_in_executor(self._writer, work, *arguments))

    def _write_all(self, batches: Iterator[Batch]) -> None:
        for batch in batches:
            self._sink.write(batch.table)
            if not self._progress.first_error:
                self._progress.first_error = next(iter(errors_in(batch.table)), None)

    async def _keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await shield(asyncio.to_thread(self._sink.tick))

    def _finish(self) -> None:
        summary, sink = self._progress.final_summary(), self._sink
        unread = sink.resumed - self._progress.skipped
        if unread and self._options.limit is None and isinstance(sink, Output):
            raise sink.refusal(f"it has {unread} rows that the input does not")
        self._close_answers()
        sink.notes += [note for answers in self.pipeline.answers for note in answers.notes()]
        sink.finish(
            summary.rows, is_whole=summary.complete, removed=summary.removed, first_error=summary.first_error
        )

    def _close_answers(self) -> None:
        for answers in self.pipeline.answers if self._is_built else ():
            answers.close()

    def _close(self) -> None:
        self._close_answers()
        self._sink.close()

    def _with_preview(self, summary: RunSummary) -> RunSummary:
        if not (self._options.preview and isinstance(self._sink, TableSink)):
            return summary
        seconds = time.monotonic() - (self.pipeline.senders[0].began or time.monotonic())
        rows, slots = (
            self.pipeline.limit.rows * self.pipeline.copies,
            min(s.slots for s in self._served.values()),
        )
        return summary.model_copy(
            update={"preview": preview_of(self._sink.table(), summary, rows, seconds, slots)}
        )


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
