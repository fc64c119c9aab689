"""Step 3, run: compute each task's answer in a coroutine on the engine's loop, and report events."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from stokehold_core.celery.outcomes import shortened
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import FORMAT_VERSION
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store.records import Outcome
from stokehold_worker.engine.interface import Context, Delta, Engine, EngineDead
from stokehold_worker.tasks.answers import answer, failure_of
from stokehold_worker.tasks.decode import Work
from stokehold_worker.tasks.encoding import encode_result
from stokehold_worker.tasks.events import Ended, EngineDied, Event, RowsEnded, Streamed
from stokehold_worker.tasks.held import HeldTask
from stokehold_worker.tasks.rows import answer_rows


@dataclass
class Runner:
    """`start` and `abort` may be called from any thread. `report` and `wake` are called on the loop."""

    engine: Engine
    loop: asyncio.AbstractEventLoop
    model: ModelSettings
    report: Callable[[Event], None]
    wake: Callable[[], None]
    _coroutines: dict[HeldTask, asyncio.Task[None]] = field(default_factory=dict)
    _wake_is_due: bool = False

    def start(self, batch: list[Work]) -> None:
        if batch:
            self.loop.call_soon_threadsafe(self._start, batch)

    def abort(self, task: HeldTask) -> None:
        self.loop.call_soon_threadsafe(self._abort, task)

    def _start(self, batch: list[Work]) -> None:
        for work in batch:
            self._coroutines[work.task] = self.loop.create_task(self._run(work))

    def _abort(self, task: HeldTask) -> None:
        if coroutine := self._coroutines.pop(task, None):
            coroutine.cancel()

    async def _run(self, work: Work) -> None:
        task, time_limit = work.task, asyncio.timeout(work.seconds_left)
        try:
            async with time_limit:
                result = await self._compute(work)
            self._emit(Ended(task, await encode_result(task.id, work.request, result)))
        except Exception as error:
            if time_limit.expired():
                self._emit(Ended(task, Outcome("the deadline passed before the job finished", "expired")))
            elif isinstance(error, EngineDead):
                self._emit(EngineDied(task, str(error)))
            elif cause := self.engine.death():
                self._emit(EngineDied(task, cause))
            else:
                failure = failure_of(error, task.id)
                self._emit(Ended(task, Outcome(failure["message"], failure["code"])))
        finally:
            self._coroutines.pop(task, None)

    async def _compute(self, work: Work) -> dict[str, Any]:
        task, record, started = work.task, work.task.record, time.monotonic()
        context = Context(f"{task.id}-{record['attempt']}", record["step"], record["tenant"], work.trace)
        revision = self.engine.info.revision  # now, since the adapters may change while it runs

        # Only our client's jobs have `bytes`. Any other app reads the result as it is stored.
        is_compact = "bytes" in record
        is_first_delta = True

        def on_delta(delta: Delta) -> None:
            nonlocal is_first_delta
            if is_first_delta:  # a streamed reply names the revision long before there is a result
                delta, is_first_delta = delta | {"revision": revision}, False
            is_only_text = is_compact and len(delta) == 2 and "text" in delta and delta["index"] == 0
            self._emit(Streamed(task, orjson.dumps(delta["text"] if is_only_text else delta) + b","))

        def on_rows_ended(count: int) -> None:
            self._emit(RowsEnded(task, count))

        if isinstance(work.request, RowsRequest):
            fields = await answer_rows(self.engine, self.model, work.request, context, on_rows_ended)
        else:
            fields, _ = await answer(self.engine, work.request, context, on_delta)
            if is_compact and "choices" in fields:
                fields["choices"] = shortened(fields["choices"])
        return {
            "version": FORMAT_VERSION,
            "model": self.model.name,
            "revision": revision,
            "queue_seconds": round(max(0, record["started"] - record["at"]), 6),
            "engine_seconds": round(time.monotonic() - started, 6),
            **fields,
        }

    def _emit(self, event: Event) -> None:
        self.report(event)
        # One engine step ends many requests. Waking once after them all lets one round trip store them.
        if not self._wake_is_due:
            self._wake_is_due = True
            self.loop.call_soon(self._wake_now)

    def _wake_now(self) -> None:
        self._wake_is_due = False
        self.wake()
