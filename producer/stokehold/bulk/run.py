"""The cycle of a run: ask the fleet, build the pipeline, and write its rows while the senders serve."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from more_itertools import consume

from stokehold.bulk.builder import Pipeline
from stokehold.bulk.builder.inputs import Sink
from stokehold.bulk.interrupts import alongside, shield
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preflight import check_run
from stokehold.bulk.progress import Progress
from stokehold.bulk.served import Inquiry, Models
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.session import Session
from stokehold_core.store.runs import RunState

_TICK_SECONDS = 0.25


class Run:
    pipeline: Pipeline  # once it has begun

    def __init__(self, data: Any, sink: Sink, options: RunOptions, on_progress: OnProgress) -> None:
        self._data, self._sink, self.options, self._on_progress = data, sink, options, on_progress
        self._writer = ThreadPoolExecutor(1, "stokehold-write")
        self.check = partial(check_run, data, sink, options)

    async def on(self, session: Session, models: Models, *, is_batch: bool = False) -> RunSummary:
        """Cancelling it frees its tasks, and keeps the rows that have ended for the next run."""
        began, earlier = time.monotonic(), await asyncio.to_thread(self._sink.earlier)
        inquiry = Inquiry(session, self.options, earlier, partial(self.check, models), self._on_progress)
        served = await inquiry.of_steps(models)
        self.pipeline = await asyncio.to_thread(
            Pipeline, self._data, self._sink, self.options, served, models
        )
        progress = Progress(session, self.pipeline, began, is_batch=is_batch)
        state: RunState = "stopped"
        try:
            await self._write(self._sink.open, self.pipeline.contents)
            # It reports also while the output is finished, which can take long enough to seem lost.
            await alongside(self._flow(progress), progress.keep_reporting())
            state = "finished"
        finally:
            for sender in self.pipeline.senders:
                sender.close()
            closed = self._write(self.pipeline.close)
            self._writer.shutdown(wait=False)
            await progress.dispatcher.close()
            await closed
            await progress.report(state)
        return progress.final_summary()

    async def _flow(self, progress: Progress) -> None:
        await progress.survey()
        await alongside(
            self._write(consume, map(self._sink.write, self.pipeline.tables())),
            self._keep_committing(),
            progress.keep_notifying(self._on_progress),
            progress.watch_fleet(),
            *(sender.serve(progress.dispatcher) for sender in self.pipeline.senders),
        )
        await self._write(self.pipeline.finish)

    def _write(self, work: Callable[..., None], *arguments: Any) -> asyncio.Future[None]:
        """Shielded: rows that have come back are written even if the run is stopping."""
        return shield(asyncio.get_running_loop().run_in_executor(self._writer, work, *arguments))

    async def _keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await shield(asyncio.to_thread(self._sink.tick))
