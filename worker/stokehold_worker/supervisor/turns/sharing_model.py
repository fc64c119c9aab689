"""One model's replicas, as a TurnScheduler wakes, drains, puts to sleep and unloads them."""

import asyncio
from collections import deque
from collections.abc import Iterable

from stokehold_core.jobs.status import PRIORITY_STEPS, ModelStatus
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.protocol import REPORT_SECONDS, Command
from stokehold_worker.supervisor.replica import Replica
from stokehold_worker.supervisor.turns.policy import Contender, expected_drain

_TURNS_REMEMBERED = 5


def now() -> float:
    return asyncio.get_running_loop().time()


class SharingModel:
    """`sleep` and `unload` return only once the replicas' GPU memory is free."""

    def __init__(self, replicas: list[Replica], context: Context) -> None:
        self.replicas, self._context = replicas, context
        self.since = now()  # when it last began to work, or went to sleep
        self.used_at = now()  # when it last had work
        self.running = self.has_work = False  # as last observed
        self._busy_at = 0.0
        self._jobs_done = 0
        self._drain_seconds: deque[float] = deque(maxlen=_TURNS_REMEMBERED)
        self._sleep_seconds = self._wake_seconds = self._start_seconds = 0.0  # as last measured

    @property
    def model(self) -> ModelSettings:
        return self.replicas[0].model

    @property
    def portion(self) -> float:
        """Of what the share may have awake at once."""
        return min(1, sum(replica.portion for replica in self.replicas))

    @property
    def available(self) -> bool:
        return any(replica.warm or replica.startable for replica in self.replicas)

    @property
    def is_loaded(self) -> bool:
        return any(replica.warm for replica in self.replicas)

    @property
    def is_awake(self) -> bool:
        return not all(replica.asleep for replica in self.replicas)

    @property
    def is_due_to_unload(self) -> bool:
        limit = self.model.idle_seconds
        return limit is not None and (self.is_loaded or self.is_awake) and now() - self.used_at > limit

    def observe(self, status: ModelStatus) -> Contender:
        waiting = 0 if status.paused else status.waiting
        if any(replica.warm and replica.warm.report.running for replica in self.replicas):
            self._busy_at = now()
        # Both counts must say so: Redis's includes other machines, and our workers' is a heartbeat old.
        self.running = status.running > 0 and now() - max(self._busy_at, self.since) < 3 * REPORT_SECONDS
        self.has_work = self.available and bool(waiting or (self.running and self.is_awake))
        if self.has_work or status.engine_seconds.count != self._jobs_done:
            self.used_at, self._jobs_done = now(), status.engine_seconds.count
        job_seconds = status.engine_seconds.sum / max(1, status.engine_seconds.count)
        steps = [PRIORITY_STEPS[step.priority] for step in status.backlog if step.waiting]
        return Contender(
            name=self.model.name,
            waiting=waiting,
            priority=min(steps, default=0),
            waited=min(status.oldest_seconds, now() - self.since),
            max_wait=self.model.max_wait_seconds,
            drain=expected_drain(self._drain_seconds, job_seconds),
            sleep=self._sleep_seconds,
            wake=self._wake_seconds if self._wake_seconds and self.is_loaded else self._start_seconds,
        )

    async def wake(self) -> None:
        began = now()
        if sleepers := [replica for replica in self.replicas if replica.warm and replica.asleep]:
            await _order(sleepers, "wake")
            self._wake_seconds = now() - began
        for replica in self.replicas:
            replica.asleep = False
        await self.start_missing(paused=True)

    async def start_missing(self, *, paused: bool) -> None:
        if missing := [replica for replica in self.replicas if replica.startable and not replica.asleep]:
            began = now()
            await asyncio.gather(*(replica.start(paused=paused) for replica in missing))
            if any(replica.warm for replica in missing):
                self._start_seconds = now() - began

    async def resume(self) -> None:
        await _order(self.replicas, "resume")
        self.since = self.used_at = now()

    async def drain(self) -> None:
        began = now()
        await _order(self.replicas, "pause")
        if self.running:
            self._drain_seconds.append(now() - began)

    async def sleep(self) -> None:
        began = now()
        await _order([replica for replica in self.replicas if not replica.asleep], "sleep")
        for replica in self.replicas:
            if replica.warm and not replica.warm.report.can_sleep:
                replica.stop()
        await self._context.changes.until(lambda: all(map(_holds_no_memory, self.replicas)))
        self._mark_asleep()
        self._sleep_seconds = self.since - began
        self._wake_seconds = self._wake_seconds or self._sleep_seconds  # a first guess

    async def unload(self) -> None:
        """Give back its host memory too."""
        await _order(self.replicas, "pause")
        for replica in self.replicas:
            replica.stop()
        await self._context.changes.until(lambda: not any(replica.up for replica in self.replicas))
        self._mark_asleep()

    def _mark_asleep(self) -> None:
        if self.is_awake:
            self.since = now()
        for replica in self.replicas:
            replica.asleep = True
        self._context.changes.notify()


async def _order(replicas: Iterable[Replica], command: Command) -> None:
    await asyncio.gather(*(replica.warm.order(command) for replica in replicas if replica.warm))


def _holds_no_memory(replica: Replica) -> bool:
    return replica.warm.report.can_sleep if replica.warm else not replica.up
