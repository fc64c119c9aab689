"""The cycle of a run: read a task's rows, wait for room, send them, write what comes back."""

import asyncio
import os
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from stokehold.bulk.breaker import CircuitBreaker
from stokehold.bulk.chat_default import with_chat_default
from stokehold.bulk.dispatch import Dispatcher
from stokehold.bulk.model_room import ask_for_room
from stokehold.bulk.options import RunOptions
from stokehold.bulk.places import Place
from stokehold.bulk.plan.cutting import cut_into_tasks
from stokehold.bulk.plan.planner import Planner
from stokehold.bulk.progress import Progress
from stokehold.bulk.read.inputs import Input
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.bulk.update.output import UpdatedOutput
from stokehold.bulk.window import Window
from stokehold.bulk.work import Rows
from stokehold.bulk.write.output import Output
from stokehold.bulk.write.writer import Writer
from stokehold.session import Session
from stokehold_core.jobs.errors import InvalidRequest, JobCancelled, JobFailed
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.results import Failure
from stokehold_core.store.registry import by_name
from stokehold_core.store.runs import RunState

T = TypeVar("T")
_Path = str | os.PathLike[str]

_PATIENCE_SECONDS = 5


async def run(
    session: Session, input: Any, output: _Path, options: RunOptions, on_progress: OnProgress = None
) -> RunSummary:
    """Cancelling it frees its tasks, and keeps the rows that have ended for the next run."""
    destination = await asyncio.to_thread(_output_at, output, options)
    return await _Run(session, destination, options, is_batch=False).to_the_end(input, on_progress)


def _output_at(path: _Path, options: RunOptions) -> Output:
    output, is_update = Output(Place.at(path), locked=True), options.update
    is_retry = options.retry_failed and options.limit is None and not options.overwrite
    if is_retry and options.task == "generate" and (earlier := output.checkpoint.load()):
        is_update |= earlier.has_lower_limit_than(GenerateParams.join(*options.params).max_tokens)
    return UpdatedOutput(output.place, locked=True) if is_update else output


async def run_batch(
    session: Session, input: str, output: str, options: RunOptions, notify: OnProgress, stop: asyncio.Event
) -> RunSummary:
    """For the Batch API, whose own lease keeps other runners out. `stop` makes the rows so far the output."""
    destination = await asyncio.to_thread(lambda: Output(Place.at(output), locked=False))
    if not stop.is_set():
        batch = _Run(session, destination, options, is_batch=True)
        running = asyncio.create_task(batch.to_the_end(input, notify))
        stopping = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait((running, stopping), return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            stopping.cancel()
            await asyncio.wait((running, stopping))
        if not running.cancelled():
            return running.result()
    tally = await asyncio.to_thread(destination.gather)
    return RunSummary(rows=tally.rows, ok=tally.ok, failed=tally.failed)


class _Run:
    """A batch of the Batch API has its own list on the fleet page."""

    def __init__(self, session: Session, output: Output, options: RunOptions, *, is_batch: bool) -> None:
        self._session, self._output, self._options, self._is_batch = session, output, options, is_batch
        self._reader = ThreadPoolExecutor(1, "stokehold-read")
        self._window = Window(options.batch_size)
        self._dispatcher = Dispatcher(session, options.tenant)
        self._writer = Writer(output)
        self._breaker = CircuitBreaker(options.stop_after_failures)
        self._progress = Progress(session, output, options, self._window, self._dispatcher)

    async def to_the_end(self, data: Any, on_progress: OnProgress) -> RunSummary:
        state: RunState = "stopped"
        try:
            await self._open(data, on_progress)
            await self._send_all(on_progress)
            await self._finish()
            state = "finished"
        finally:
            self._reader.shutdown(wait=False)
            closed = self._writer.close()
            await self._dispatcher.close()
            await closed
            await self._progress.report(state)
        cut = self._output.tally.cut if self._options.task == "generate" else 0  # else a kept column's
        ending = {"complete": not self._input.stopped_at_limit, "cut": cut, "removed": self._output.removed}
        return self._progress.final_summary().model_copy(update=ending)

    async def _open(self, data: Any, on_progress: OnProgress) -> None:
        options, store = self._options, self._session.store
        model = options.model and (await self._session.model(options.model)).name
        models = by_name(await store.models())
        deciding = with_chat_default(self._session, self._dispatcher, data, self._output, options)
        waiting = f"no worker is ready for model {model}"
        options = self._options = await _from_a_worker(deciding, waiting, on_progress)
        room = None
        if model and options.task and options.chunk_tokens:
            asking = ask_for_room(self._dispatcher, model, options)
            room = await _from_a_worker(asking, f"no worker of {model} has sent its tokenizer", on_progress)
        self._window.observe(await store.survey())
        loop = asyncio.get_running_loop()
        self._input = await loop.run_in_executor(
            self._reader, Input, data, self._output, options, models, room
        )
        origin = self._input.origin
        if model and (engine := self._window.models[model].engine):
            if options.task and engine.kinds and options.task not in engine.kinds:
                able = " and ".join(engine.kinds)
                raise InvalidRequest(f"model {model} cannot {options.task}; it can {able}")
            origin.revisions = {model: engine.revision} if engine.revision else {}
        await self._writer.call(
            self._output.open, self._input.layout, origin, options, self._input.read_whole
        )
        again = partial(self._output.select_again, self._input.read_again)
        plans_all = self._input.can_be_read_again and "group_window" not in options.model_fields_set
        self._planner = Planner(
            self._input.layout, self._output, options.group_window, again if plans_all else None
        )
        self._progress.begin(self._input, self._planner, listed=not self._is_batch)

    async def _send_all(self, on_progress: OnProgress) -> None:
        loop = asyncio.get_running_loop()
        ordered = self._planner.order(self._output.select(self._input.left_to_do()))
        tasks = cut_into_tasks(ordered, self._window.task_size)
        try:
            async with asyncio.TaskGroup() as run:
                timers = [
                    run.create_task(self._writer.keep_committing()),
                    run.create_task(self._progress.keep_notifying(on_progress)),
                    run.create_task(self._progress.watch_fleet()),
                ]
                async with asyncio.TaskGroup() as in_flight:
                    while rows := await loop.run_in_executor(self._reader, next, tasks, None):
                        weight = await self._window.enter(rows, self._planner.most_depth)
                        in_flight.create_task(self._send(rows, weight))
                for timer in timers:
                    timer.cancel()
        except BaseExceptionGroup as group:
            raise _first_of(group) from None
        finally:
            self._reader.submit(ordered.close)  # which removes its files

    async def _send(self, rows: Rows, weight: int) -> None:
        self._progress.count_sent(rows)
        await self._answer(rows)
        self._window.leave(rows, weight)

    async def _answer(self, rows: Rows) -> None:
        layout = self._input.layout
        if rows.target is None:
            await self._writer.write_refused(layout, rows)
            self._progress.count([failure.message for failure in rows.inputs])
            return
        try:
            result = await self._dispatcher.answer(rows.target.model, layout.request(rows))
        except JobCancelled:
            raise JobCancelled("a task of this run was cancelled; the same command resumes it") from None
        except (JobFailed, InvalidRequest) as error:
            await self._dispatcher.free_read()
            await self._isolate(rows, error)
            return
        errors, _ = await asyncio.gather(
            self._writer.write(layout, rows, result), self._dispatcher.free_read()
        )
        self._progress.count(errors, result.usage)
        self._breaker.check(errors, self._output.successes)

    async def _isolate(self, rows: Rows, error: JobFailed | InvalidRequest) -> None:
        """A task failed as a whole. Find which of its rows are the cause."""
        if len(rows) == 1:
            failure = Failure(code=getattr(error, "code", "invalid_request"), message=str(error))
            await self._answer(rows.refused([failure]))
            self._breaker.check([failure.message], self._output.successes)
            return
        # With a task for each row, the store finds a poison row in fewer engine deaths than halving takes.
        async with asyncio.TaskGroup() as singles:
            for index in range(len(rows)):
                singles.create_task(self._answer(rows[index : index + 1]))

    async def _finish(self) -> None:
        unread = self._output.resumed - self._input.skipped
        if unread and self._options.limit is None:
            raise self._output.checkpoint.refusal(
                f"it has {unread} rows that the input does not", can_update=True
            )
        rows, is_whole = self._progress.summary().rows, not self._input.stopped_at_limit
        await self._writer.call(partial(self._output.finish, rows, is_whole=is_whole))


async def _from_a_worker(answer: Awaitable[T], waiting: str, on_progress: OnProgress) -> T:
    """Says what the run waits for, if no worker answers soon."""

    async def say_so() -> None:
        await asyncio.sleep(_PATIENCE_SECONDS)
        if on_progress:
            on_progress(RunSummary(seconds=_PATIENCE_SECONDS, waiting=waiting))

    try:
        async with asyncio.TaskGroup() as asking:
            notice = asking.create_task(say_so())
            result = await answer
            notice.cancel()
    except BaseExceptionGroup as group:
        raise _first_of(group) from None
    return result


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
