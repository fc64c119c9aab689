"""A plain Celery app that sends tasks, chains and chords, and writes down all that it sees."""

import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from celery import Celery, chain, chord, states
from celery.backends.redis import RedisBackend
from kombu.exceptions import OperationalError
from redis import RedisError

from benchmarks.chaos.checker import Job, Outcome
from benchmarks.chaos.workload import Order, repeated

_POLL_SECONDS = 0.2
_OUTAGE = (RedisError, OperationalError, OSError)


class PollingBackend(RedisBackend):
    """Celery's own waiting serves one thread and one result at a time, so results are polled instead."""

    def on_task_call(self, producer: Any, task_id: str) -> None:
        pass

    def add_pending_result(self, result: Any, *_: Any, **__: Any) -> Any:
        return result


class PlainApp:
    def __init__(self, redis_url: str) -> None:
        self.jobs: list[Job] = []
        self.refusals = 0
        self._app = Celery("plain", broker=redis_url, backend=f"{__name__}:PollingBackend+{redis_url}")
        self._thread = ThreadPoolExecutor(1, initializer=self._app.set_current)
        self._open: dict[str, tuple[Job, asyncio.Event]] = {}

    async def place(self, order: Order) -> None:
        """Send a canvas, and wait for the end of all its tasks."""
        while not (jobs := await self._on_thread(self._send, order)):
            self.refusals += 1
            await asyncio.sleep(_POLL_SECONDS)
        self.jobs += jobs
        waits = {job.id: (job, asyncio.Event()) for job in jobs}
        self._open |= waits
        for _, ended in waits.values():
            await ended.wait()

    async def poll(self) -> None:
        """Run until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(*_OUTAGE):
                for id, outcome in (await self._on_thread(self._read, list(self._open))).items():
                    if outcome.state != "unknown":
                        job, ended = self._open.pop(id)
                        job.outcomes, job.ended_at = [outcome], time.time()
                        ended.set()

    async def read_again(self) -> None:
        outcomes = await self._on_thread(self._read, [job.id for job in self.jobs])
        for job in self.jobs:
            job.outcomes.append(outcomes[job.id])
        self._thread.shutdown()

    def _on_thread(self, call: Any, argument: Any) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(self._thread, call, argument)

    def _send(self, order: Order) -> list[Job]:
        """The jobs, or none if the send failed."""
        jobs: list[Job] = []

        def step(kind: str, expected: str, follows: list[Job], **kwargs: Any) -> Any:
            jobs.append(Job(str(uuid.uuid4()), expected, time.time(), follows=[job.id for job in follows]))
            options = {"queue": f"stokehold.{order.model}", "task_id": jobs[-1].id}
            return self._app.signature(f"stokehold.{kind}", kwargs=kwargs, options=options)

        def generate(part: int) -> Any:
            prompt, params = f"part{part}{order.prompt}", {"max_tokens": order.tokens}
            return step("generate", repeated(prompt, order.tokens), [], input=prompt, params=params)

        def pass_on(sources: list[Job]) -> Any:  # the fake engine's plugin returns its input
            return step("pool", "".join(job.expected for job in sources), sources, task="plugin")

        if order.shape == "chord":
            canvas = chord([generate(part) for part in range(order.jobs - 1)], pass_on(jobs[:]))
        elif order.shape == "chain":
            canvas = chain(generate(0), *(pass_on(jobs[-1:]) for _ in range(order.jobs - 1)))
        else:
            canvas = generate(0)
        try:
            canvas.apply_async()
        except (*_OUTAGE, AttributeError):  # kombu uses a closed channel, if it reconnects while it declares
            return []
        return jobs

    def _read(self, ids: list[str]) -> dict[str, Outcome]:
        backend: Any = self._app.backend
        stored = backend.mget([backend.get_key_for_task(id) for id in ids]) if ids else []
        return {id: _outcome(entry and backend.decode(entry)) for id, entry in zip(ids, stored, strict=True)}


def _outcome(entry: dict[str, Any] | None) -> Outcome:
    if entry is None or entry["status"] not in states.READY_STATES:
        return Outcome("unknown")
    if entry["status"] != states.SUCCESS:
        return Outcome(entry.get("error", {}).get("code", "failed"), stamp=entry["date_done"])
    return Outcome("succeeded", _text(entry["result"]), entry["date_done"])


def _text(result: Any) -> str:
    if isinstance(result, list):
        return "".join(map(_text, result))
    return _text(result["data"]) if "data" in result else result["text"]
