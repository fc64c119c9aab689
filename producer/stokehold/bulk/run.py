"""The cycle of a run: ask the fleet, build the pipeline, and write its rows while the senders serve."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stokehold.bulk.batch import errors_in
from stokehold.bulk.builder import Pipeline
from stokehold.bulk.builder.inputs import Sink
from stokehold.bulk.interrupts import alongside, shield
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preflight import check_run
from stokehold.bulk.progress import Progress
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.served import Inquiry, Names
from stokehold.bulk.sinks.output import Output
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.session import Session
from stokehold_core.store.registry import by_name
from stokehold_core.store.runs import RunState

_PATIENCE_SECONDS = 5
_TICK_SECONDS = 0.25


class Run:
    pipeline: Pipeline  # once it has begun

    def __init__(self, data: Any, sink: Sink, options: RunOptions, on_progress: OnProgress) -> None:
        self.data, self.sink, self.options, self._on_progress = data, sink, options, on_progress
        self._writer = ThreadPoolExecutor(1, "stokehold-write")

    async def on(self, session: Session, names: Names, *, is_batch: bool = False) -> RunSummary:
        """Cancelling it frees its tasks, and keeps the rows that have ended for the next run."""
        dispatcher, senders = Dispatcher(session, self.options.tenant), []
        progress = Progress(session, dispatcher, self.options, is_batch=is_batch)
        state: RunState = "stopped"
        try:
            self.pipeline = await self._build(session, dispatcher, names)
            senders = self.pipeline.senders
            await self._write(self.sink.open, self.pipeline.contents)
            await progress.begin(self.pipeline)
            # Also while the output is finished, which can take long enough for the run to seem lost.
            await alongside(self._flow(dispatcher, progress), progress.keep_reporting())
            state = "finished"
        finally:
            for sender in senders:
                sender.close()
            closed = self._write(self._close)
            self._writer.shutdown(wait=False)
            await dispatcher.close()
            await closed
            await progress.report(state)
        return progress.final_summary()

    async def _build(self, session: Session, dispatcher: Dispatcher, names: Names) -> Pipeline:
        async def say_why_it_waits() -> None:
            await asyncio.sleep(_PATIENCE_SECONDS)
            if self._on_progress:
                self._on_progress(RunSummary(seconds=_PATIENCE_SECONDS, waiting=inquiry.waiting))

        given, models = (self.data, self.sink, self.options), by_name(await session.store.models())
        earlier = await asyncio.to_thread(self.sink.earlier)
        inquiry = Inquiry(
            session, dispatcher, self.options, earlier, partial(check_run, *given, names, models)
        )
        served = await alongside(inquiry.of_steps(names), say_why_it_waits())
        return await asyncio.to_thread(Pipeline, *given, served, models)

    async def _flow(self, dispatcher: Dispatcher, progress: Progress) -> None:
        def write_all() -> None:
            for batch in batches:
                self.sink.write(batch.table)
                if not progress.first_error:
                    progress.first_error = next(iter(errors_in(batch.table)), None)

        batches = self.pipeline.batches()
        await alongside(
            self._write(write_all),
            self._keep_committing(),
            progress.keep_notifying(self._on_progress),
            progress.watch_fleet(),
            *(sender.serve(dispatcher) for sender in self.pipeline.senders),
        )
        await self._write(self._finish, progress)

    def _write(self, work: Callable[..., None], *arguments: Any) -> asyncio.Future[None]:
        """Shielded: rows that have come back are written even if the run is stopping."""
        return shield(asyncio.get_running_loop().run_in_executor(self._writer, work, *arguments))

    async def _keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await shield(asyncio.to_thread(self.sink.tick))

    def _finish(self, progress: Progress) -> None:
        if not isinstance(sink := self.sink, Output):
            return
        if (unread := sink.resumed - self.pipeline.skipped) and self.options.limit is None:
            raise sink.refusal(f"it has {unread} rows that the input does not")
        for answers in self.pipeline.asking.answers:
            answers.close()
            sink.notes += answers.notes()
        end = progress.final_summary()
        sink.finish(end.rows, is_whole=end.complete, removed=end.removed)

    def _close(self) -> None:
        for answers in self.pipeline.asking.answers if hasattr(self, "pipeline") else ():
            answers.close()
        self.sink.close()
