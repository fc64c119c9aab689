"""Keeps one step's tasks in flight, and hands on its rows as they end."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import pyarrow as pa

from stokehold.bulk.batch import CircuitBreaker, errors_in
from stokehold.bulk.interrupts import shield
from stokehold.bulk.sending.cutting import cut_into_tasks
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.sending.rows import Rows, Work
from stokehold.bulk.sending.window import Share, Window
from stokehold_core.jobs.errors import InvalidRequest, JobCancelled, JobFailed
from stokehold_core.jobs.results import Failure


class Sender:
    """`serve` runs on the event loop. One thread pulls the rows to send, and another reads the results."""

    def __init__(self, batch_size: int | None, breaker: CircuitBreaker) -> None:
        self.window = Window(batch_size)
        self.rows_sent: Counter[str] = Counter()  # by model
        self.tokens: Counter[str] = Counter()  # by the names of Usage's fields
        self.waiting: str | None = None  # why the step gives it no rows for now
        self.began: float | None = None  # when it sent its first row
        self.is_stopped = False
        self.order: Callable[[Iterator[Rows], Work], Iterator[Rows]] = lambda pieces, _: pieces
        self._breaker = breaker
        self._tasks = cut_into_tasks((), self.window.task_size)
        self._pulling = ThreadPoolExecutor(1, "stokehold-pull")
        self._reading = ThreadPoolExecutor(1, "stokehold-results")
        self._ended: SimpleQueue[tuple[Share, pa.Table] | None] = SimpleQueue()

    def answers(self, pieces: Iterator[Rows], work: Work) -> Iterator[pa.Table]:
        self._tasks, self._work = cut_into_tasks(self.order(pieces, work), self.window.task_size), work
        return self._ended_tables()

    def check_running(self) -> None:
        """Ends long work on another thread."""
        if self.is_stopped:
            raise JobCancelled("the run was stopped")

    def _ended_tables(self) -> Iterator[pa.Table]:
        """Rows stay in the window until they are dealt with, so a slow step holds this one back."""
        while True:
            ended = [self._ended.get()]
            ended += [self._ended.get() for _ in range(self._ended.qsize())]
            if tasks := list(filter(None, ended)):
                yield pa.concat_tables(table for _, table in tasks)
                self._loop.call_soon_threadsafe(self.window.leave, [share for share, _ in tasks])
            if len(tasks) < len(ended):
                return self.check_running()

    async def serve(self, dispatcher: Dispatcher) -> None:
        self._loop, self._dispatcher = asyncio.get_running_loop(), dispatcher
        async with asyncio.TaskGroup() as in_flight:
            while rows := await self._loop.run_in_executor(self._pulling, next, self._tasks, None):
                share = await self.window.enter(rows)
                if rows.target:
                    self.began = self.began or time.monotonic()
                    self.rows_sent[rows.target.model] += len(rows)
                    in_flight.create_task(self._answer(rows, share))
                else:
                    self._ended.put((share, rows.table))
        self._ended.put(None)

    async def _answer(self, rows: Rows, share: Share) -> None:
        assert rows.target
        try:
            result = await self._dispatcher.answer(rows.target.model, self._work.request(rows))
        except JobCancelled:
            raise JobCancelled("a task of this run was cancelled; the same command resumes it") from None
        except (JobFailed, InvalidRequest) as error:
            await self._isolate(rows, share, error)
        else:
            self.tokens.update(result.usage.model_dump())
            await self._hand_on(share, partial(self._work.answered, rows, result))

    async def _isolate(self, rows: Rows, share: Share, error: JobFailed | InvalidRequest) -> None:
        """A task failed as a whole. Find which of its rows are the cause."""
        if len(rows) == 1:
            failure = Failure(code=getattr(error, "code", "invalid_request"), message=str(error))
            await self._hand_on(share, partial(self._work.failed, rows, failure))
            return
        await self._dispatcher.free_read()
        # With a task for each row, the store finds a poison row in fewer engine deaths than halving takes.
        async with asyncio.TaskGroup() as singles:
            for index in range(len(rows)):
                own = Share(share.target, 1, share.weight // len(rows))
                singles.create_task(self._answer(rows[index : index + 1], own))
        self.window.leave([Share(share.target, 0, share.weight % len(rows))])

    async def _hand_on(self, share: Share, make_table: Callable[[], pa.Table]) -> None:
        def read() -> None:
            table = make_table()
            self._ended.put((share, table))
            self._breaker.check(errors_in(table), len(table))

        # Shielded: rows that have come back are kept even if the run is stopping.
        reading = shield(self._loop.run_in_executor(self._reading, read))
        await asyncio.gather(reading, self._dispatcher.free_read())

    def close(self) -> None:
        self.is_stopped = True
        self._pulling.submit(self._tasks.close)  # which removes the files of a sort
        self._reading.submit(self._ended.put, None)
        for thread in (self._pulling, self._reading):
            thread.shutdown(wait=False)
