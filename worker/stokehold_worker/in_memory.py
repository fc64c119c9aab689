"""A fleet's workers as coroutines on one event loop, for MemoryFleet.

They run the real cycle and the real upkeep. Only what needs a socket or a process is left out: Celery's
consumer and canvas, and the supervisor.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from kombu import Connection

from stokehold_core.connection import connect
from stokehold_core.coroutines import cancel, wait_at_most
from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.services import upkeep
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store import Store
from stokehold_worker.celery.consumer import Delivery
from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import Engine
from stokehold_worker.tasks.cycle import Cycle
from stokehold_worker.tasks.held import HeldTask
from stokehold_worker.tasks.lease import Lease
from stokehold_worker.tasks.notifications import Notifications

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_REPORT_SECONDS = 1


class MemoryWorkers:
    """One worker for each model of `fleet`, on a memory:// URL, from `start` until `stop`."""

    def __init__(self, redis_url: str, fleet: Fleet) -> None:
        self._url, self._fleet = redis_url, fleet

    async def start(self) -> None:
        self._store = Store(self._url)
        self._workers = [
            _Worker(self._url, model, await start_engine(model)) for model in self._fleet.models.values()
        ]
        await upkeep.register(self._store, self._fleet)
        await self._report()
        self._serving = asyncio.create_task(self._serve())

    async def stop(self) -> None:
        """Also drops all that was stored, which fakeredis would keep for as long as the process lives."""
        await cancel(self._serving)
        await self._store.redis.flushall()
        await self._store.close()

    async def _serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(upkeep.keep_up(self._store, lambda: self._fleet))
                for worker in self._workers:
                    tasks.create_task(worker.listen())
                    tasks.create_task(worker.work())
                while True:
                    await asyncio.sleep(_REPORT_SECONDS)
                    await self._report()
        except Exception:
            logger.exception("the in-memory workers have stopped")
            raise

    async def _report(self) -> None:
        await self._store.report(workers=[worker.status for worker in self._workers])


class _Notifications(Notifications):
    def watch(self, empty_steps: int, workers: int) -> None:
        """fakeredis has no socket to watch, so `listen` does this work."""

    async def listen(self, store: Store, wake: Callable[[], None]) -> None:
        async with store.redis.pubsub() as subscription:
            await subscription.subscribe(self._channel)
            async for _ in subscription.listen():
                self.pending = True
                wake()


class _Worker:
    def __init__(self, redis_url: str, model: ModelSettings, engine: Engine) -> None:
        name, redis = f"{model.name}@memory", connect(redis_url)
        self.status = WorkerStatus(name=name, model=model.name, state="ready", engine=engine.info)
        self._url = redis_url
        self._notifications = _Notifications(redis, model.name)
        self._channel = Connection("memory://").channel()  # kombu's own, which only decodes here
        self._woken = asyncio.Event()
        self._cycle = Cycle(
            Lease(redis, model, name),
            self._notifications,
            model,
            engine,
            asyncio.get_running_loop(),
            deliver=self._deliver,
            send_canvas=_no_canvas,
            wake=self._woken.set,
        )

    async def listen(self) -> None:
        async with Store(self._url) as store:  # its own, since a subscription keeps a connection
            await self._notifications.listen(store, self._woken.set)

    async def work(self) -> None:
        try:
            while True:
                self._woken.clear()
                self._cycle.run()
                await wait_at_most(_TICK_SECONDS, self._woken)
        finally:
            self._cycle.recorder.drop_all()

    def _deliver(self, envelope: dict[str, Any]) -> Delivery:
        return Delivery(self._channel.message_to_python(envelope))


def _no_canvas(task: HeldTask) -> None:
    raise NotImplementedError("MemoryFleet runs no Celery canvas: use FakeFleet")
