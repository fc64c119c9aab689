"""A step that keeps its tasks in flight, and hands on its rows as they end."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from threading import Semaphore
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from stokehold.bulk.batch import Batch, CircuitBreaker, Step, errors_in
from stokehold.bulk.interrupts import shield
from stokehold.bulk.sending.cutting import cut_into_tasks
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.sending.planner import Planner
from stokehold.bulk.sending.rows import Rows
from stokehold.bulk.sending.window import Share, Window
from stokehold_core.jobs.errors import InvalidRequest, JobCancelled, JobFailed
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult


class Sending(NamedTuple):
    batch_size: int | None
    breaker: CircuitBreaker
    check_revision: Callable[..., None]


class Sender(Step):
    """`serve` runs on the event loop. One thread pulls the rows to send, and another reads the results."""

    def __init__(self, sending: Sending) -> None:
        batch_size, self._breaker, self._check_revision = sending
        self.planner = Planner()
        self.window = Window(batch_size)
        self.rows_sent: Counter[str] = Counter()  # by model
        self.tokens: Counter[str] = Counter()  # by the names of Usage's fields
        self.began: float | None = None  # when it sent its first row
        self.is_opening = self._is_stopped = False
        self._tasks = cut_into_tasks((), self.window.task_size)
        self._pulling = ThreadPoolExecutor(1, "stokehold-pull")
        self._reading = ThreadPoolExecutor(1, "stokehold-results")
        self._ended: SimpleQueue[tuple[pa.Table, Callable[[], object]] | None] = SimpleQueue()
        self._may_pass_on = Semaphore()

    def to_send(self, batches: Iterator[Batch]) -> Iterator[Rows]:
        """The rows that need the model. The others are given to `pass_on`."""
        raise NotImplementedError

    def prompts(self, batch: Batch) -> Iterator[Rows]:
        """To look ahead with. It changes nothing."""
        raise NotImplementedError

    def request(self, rows: Rows) -> RowsRequest:
        raise NotImplementedError

    def answered(self, rows: Rows, result: RowsResult) -> pa.Table:
        raise NotImplementedError

    def failed(self, row: Rows, failure: Failure) -> pa.Table:
        raise NotImplementedError

    def pack(self, asks: Any) -> bytes:
        """One row's, to wait on a disk. The copy frees orjson's buffer, which is larger."""
        return orjson.dumps(asks, option=orjson.OPT_NON_STR_KEYS) + b"\n"

    def unpack(self, packed: bytes) -> Any:
        return orjson.loads(packed)

    @property
    def waiting(self) -> str | None:
        if self.planner.is_sorting_on_disk:
            return "sorting the rows by their prefixes"
        return "reading the answers of earlier runs" if self.is_opening else None

    def check_running(self) -> None:
        """Ends long work on another thread."""
        if self._is_stopped:
            raise JobCancelled("the run was stopped")

    def pass_on(self, table: pa.Table) -> None:
        """Waits until the last such table has been dealt with."""
        self._may_pass_on.acquire()
        self.check_running()
        self._ended.put((table, self._may_pass_on.release))

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        pieces = self.planner.order(self.to_send(batches), self.pack, self.unpack)
        self._tasks = cut_into_tasks(pieces, self.window.task_size)
        return self._ended_batches()

    def _ended_batches(self) -> Iterator[Batch]:
        """Rows stay in the window until they are dealt with, so a slow step holds this one back."""
        while True:
            ended = [self._ended.get()]
            ended += [self._ended.get() for _ in range(self._ended.qsize())]
            if tasks := list(filter(None, ended)):
                yield Batch(pa.concat_tables(table for table, _ in tasks))
            for _, make_room in tasks:
                make_room()
            if len(tasks) < len(ended):
                return self.check_running()

    async def serve(self, dispatcher: Dispatcher) -> None:
        self._loop, self._dispatcher = asyncio.get_running_loop(), dispatcher
        async with asyncio.TaskGroup() as in_flight:
            while rows := await self._loop.run_in_executor(self._pulling, next, self._tasks, None):
                share = await self.window.enter(rows, is_looking_ahead=self.planner.is_looking_ahead)
                in_flight.create_task(self._answer(rows, share))
                self.began = self.began or time.monotonic()
                self.rows_sent[rows.target.model] += len(rows)
        self._ended.put(None)

    async def _answer(self, rows: Rows, share: Share) -> None:
        try:
            result = await self._dispatcher.answer(rows.target.model, self.request(rows))
        except JobCancelled:
            raise JobCancelled("a task of this run was cancelled; the same command resumes it") from None
        except (JobFailed, InvalidRequest) as error:
            if len(rows) == 1:
                failure = Failure(code=getattr(error, "code", "invalid_request"), message=str(error))
                return await self._hand_on(share, partial(self.failed, rows, failure))
            await self._dispatcher.free_read()
            # With a task for each row, the store finds a poison row in fewer engine deaths than by halving.
            async with asyncio.TaskGroup() as singles:
                for index in range(len(rows)):
                    singles.create_task(self._answer(rows[index : index + 1], share._replace(rows=1)))
        else:
            self.tokens.update(result.usage.model_dump())
            await self._hand_on(share, partial(self._read, rows, result))

    def _read(self, rows: Rows, result: RowsResult) -> pa.Table:
        if result.revision:
            is_adapted = "+" in result.revision and _names_an_adapter(self.request(rows))
            self._check_revision(result.model, result.revision, is_adapted=is_adapted)
        return self.answered(rows, result)

    async def _hand_on(self, share: Share, make_table: Callable[[], pa.Table]) -> None:
        def read() -> None:
            table = make_table()
            self._ended.put((table, partial(self._loop.call_soon_threadsafe, self.window.leave, share)))
            self._breaker.check(errors_in(table), len(table))

        # Shielded: rows that have come back are kept even if the run is stopping.
        reading = shield(self._loop.run_in_executor(self._reading, read))
        await asyncio.gather(reading, self._dispatcher.free_read())

    def close(self) -> None:
        self._is_stopped = True
        self._may_pass_on.release()
        self._pulling.submit(self._tasks.close)  # which removes the files of a sort
        self._reading.submit(self._ended.put, None)
        for thread in (self._pulling, self._reading):
            thread.shutdown(wait=False)


def _names_an_adapter(request: RowsRequest) -> bool:
    """A row's own parameters may still be JSON text."""
    given = [request.params, *(request.row_params or ())]
    return any(isinstance(params, dict | str) and "lora" in params for params in given)
