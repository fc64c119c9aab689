"""The cycle of a run: ask the fleet, build the pipeline, and write its rows while the senders serve."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stokehold.bulk.batch import Batch, errors_in
from stokehold.bulk.builder import Pipeline
from stokehold.bulk.builder.inputs import Sink
from stokehold.bulk.interrupts import shield
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preflight import check_run
from stokehold.bulk.progress import Progress
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.served import Inquiry
from stokehold.bulk.sinks.output import Output
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.session import Session
from stokehold_core.store.registry import by_name
from stokehold_core.store.runs import RunState

_PATIENCE_SECONDS = 5
_TICK_SECONDS = 0.25


class Run:
    def __init__(self, session: Session, sink: Sink, options: RunOptions, on_progress: OnProgress) -> None:
        self._session, self._sink, self._options, self._on_progress = session, sink, options, on_progress
        self._dispatcher = Dispatcher(session, options.tenant)
        self._progress = Progress(session, self._dispatcher, options)
        self._writer = ThreadPoolExecutor(1, "stokehold-write")
        self.pipeline: Pipeline | None = None

    async def to_the_end(self, data: Any, *, is_batch: bool = False) -> RunSummary:
        """Cancelling it frees its tasks, and keeps the rows that have ended for the next run."""
        state: RunState = "stopped"
        try:
            async with asyncio.TaskGroup() as group:
                pipeline = self.pipeline = await self._build(data, group)
                await self._write(self._sink.open, pipeline.contents)
                self._progress.begin(pipeline, is_batch=is_batch)
                await self._flow(pipeline, group)
            await self._write(self._finish, pipeline)
            state = "finished"
        except BaseExceptionGroup as errors:
            raise _first_of(errors) from None
        finally:
            self._progress.is_stopping = True
            for sender in self.pipeline.asking.senders if self.pipeline else ():
                sender.close()
            closed = self._write(self._close)
            self._writer.shutdown(wait=False)
            await self._dispatcher.close()
            await closed
            await self._progress.report(state)
        return self._progress.final_summary()

    async def _build(self, data: Any, group: asyncio.TaskGroup) -> Pipeline:
        async def say_why_it_waits() -> None:
            await asyncio.sleep(_PATIENCE_SECONDS)
            if self._on_progress:
                self._on_progress(RunSummary(seconds=_PATIENCE_SECONDS, waiting=inquiry.waiting))

        sink, options, models = self._sink, self._options, by_name(await self._session.store.models())
        earlier, check = (
            await asyncio.to_thread(sink.earlier),
            partial(check_run, data, sink, options, models),
        )
        inquiry = Inquiry(self._session, self._dispatcher, options, earlier, check)
        notice = group.create_task(say_why_it_waits())
        served = await inquiry.of_steps()
        notice.cancel()
        return await asyncio.to_thread(Pipeline, data, sink, options, served, models)

    async def _flow(self, pipeline: Pipeline, group: asyncio.TaskGroup) -> None:
        fleet, batches = await self._session.store.survey(), pipeline.batches()
        timers = [
            group.create_task(self._keep_committing()),
            group.create_task(self._progress.keep_notifying(self._on_progress)),
            group.create_task(self._progress.watch_fleet()),
        ]
        for sender in pipeline.asking.senders:
            sender.window.observe(fleet)
            group.create_task(sender.serve(self._dispatcher))
        await self._write(self._write_all, batches)
        for timer in timers:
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

    def _finish(self, pipeline: Pipeline) -> None:
        if not isinstance(sink := self._sink, Output):
            return
        if (unread := sink.resumed - self._progress.skipped) and self._options.limit is None:
            raise sink.refusal(f"it has {unread} rows that the input does not")
        for answers in pipeline.asking.answers:
            answers.close()
            sink.notes += answers.notes()
        end = self._progress.final_summary()
        sink.finish(end.rows, is_whole=end.complete, removed=end.removed)

    def _close(self) -> None:
        for answers in self.pipeline.asking.answers if self.pipeline else ():
            answers.close()
        self._sink.close()


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
