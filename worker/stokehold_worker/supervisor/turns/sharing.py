"""Wakes and loads models when they have work, and carries out what `policy` decides of their turns."""

import asyncio
import logging
import math
from collections.abc import Sequence

from stokehold_core.jobs.errors import StoreError, Unavailable
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.layout.host import free_memory
from stokehold_worker.supervisor.replica import Replica
from stokehold_worker.supervisor.turns.policy import Contender, as_one, next_turn
from stokehold_worker.supervisor.turns.sharing_model import SharingModel, now

logger = logging.getLogger(__name__)

SURVEY_SECONDS = 0.1
_RETRY_SECONDS = 5


class TurnScheduler:
    """For the replicas of a share, or of one model that loads on demand.

    All steps are taken one after another by one task, so models are awake together only if they fit.
    """

    def __init__(self, replicas: Sequence[Replica], context: Context) -> None:
        names = dict.fromkeys(replica.model.name for replica in replicas)
        self._models = {
            name: SharingModel([r for r in replicas if r.model.name == name], context) for name in names
        }
        self._context = context
        self.finishing = False  # `run` returns after the step under way

    @property
    def _awake(self) -> list[SharingModel]:
        return [model for model in self._models.values() if model.is_awake]

    @property
    def _most_loaded(self) -> float:
        return min((model.model.max_loaded or math.inf for model in self._models.values()), default=math.inf)

    def _fit(self, portion: float, beside: list[SharingModel]) -> bool:
        return len(beside) < self._most_loaded and round(portion + sum(m.portion for m in beside), 6) <= 1

    async def run(self, *, load: bool = True) -> None:
        """Without `load`, it goes on from the state that the replicas are in."""
        if load:
            await self._load_all()
        while not self.finishing:
            await asyncio.sleep(SURVEY_SECONDS)
            try:
                await self._step()
            except Unavailable:
                continue  # upkeep reports the outage
            except StoreError as error:
                logger.error("the backlogs cannot be read, so no model is woken: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def make_room(self, replica: Replica) -> None:
        """For one that is not among this scheduler's, and is about to start or wake."""
        for model in self._in_the_way(replica.portion):
            await model.drain()
            await model.sleep()
        if not replica.warm:
            await self._make_host_room([replica])

    async def _load_all(self) -> None:
        """A mistake in any model shows now, and not at its first job. The first that fit end up awake."""
        stay: list[SharingModel] = []
        sleep: list[SharingModel] = []
        for model in self._awake:
            (stay if self._fit(model.portion, stay) else sleep).append(model)
        for model in sleep:
            await self._wake(model)
            await model.sleep()
        for model in stay:
            await self._wake(model)
            await model.resume()

    async def _step(self) -> None:
        statuses = await self._context.store.survey(*self._models)
        if len(statuses) < len(self._models):  # Redis was wiped, and they are about to be registered again
            return
        contenders = {status.name: self._models[status.name].observe(status) for status in statuses}
        if choice := self._choose(contenders):
            await self._switch(choice)
            return
        for model in self._models.values():
            if model.is_due_to_unload and not model.has_work:
                logger.info("%s is unloaded, since it had no work for idle_seconds", model.model.name)
                await model.unload()
            elif model.is_awake:
                if not model.has_work:
                    model.since = now()  # time spent idle does not count towards its turn
                await model.start_missing(paused=False)

    def _choose(self, contenders: dict[str, Contender]) -> Contender | None:
        """Who wakes next. One that is partly awake, as after a change, counts as waiting."""
        waiting = [m for m in self._models.values() if m.has_work and any(r.asleep for r in m.replicas)]
        busy = [model for model in self._awake if model.has_work and model not in waiting]
        fitting = [contenders[model.model.name] for model in waiting if self._fit(model.portion, busy)]
        if busy:
            shut_out = [
                contenders[model.model.name] for model in waiting if not self._fit(model.portion, busy)
            ]
            holder = as_one([contenders[model.model.name] for model in busy])
            held, running = now() - min(model.since for model in busy), any(model.running for model in busy)
            if choice := next_turn(holder, shut_out, held=held, running=running):
                return choice
        return next_turn(None, fitting, held=0, running=False)

    def _in_the_way(self, portion: float, but: SharingModel | None = None) -> list[SharingModel]:
        """As few as must sleep: the idle ones first, then those whose turn has been longest."""
        awake = sorted((m for m in self._awake if m is not but), key=lambda m: (m.has_work, m.since))
        count = next((n for n in range(len(awake)) if self._fit(portion, awake[n:])), len(awake))
        return awake[:count]

    async def _switch(self, choice: Contender) -> None:
        new, began = self._models[choice.name], now()
        old = self._in_the_way(new.portion, but=new)
        await asyncio.gather(*(model.drain() for model in old))
        drained = now()
        await asyncio.gather(*(model.sleep() for model in old))
        await self._wake(new)
        await new.resume()
        self._context.changes.notify()
        seconds = {
            "drain_seconds": round(drained - began, 3),
            "switch_seconds": round(new.since - drained, 3),
            "waited_seconds": round(choice.waited + new.since - began, 3),
        }
        if old:
            names = ", ".join(model.model.name for model in old)
            message = f"switched from {names} to {choice.name} in {seconds['switch_seconds']:.2f} s"
            logger.info(message, extra={"share": new.model.share, **seconds})

    async def _wake(self, model: SharingModel) -> None:
        if not model.is_loaded:
            await self._make_host_room(model.replicas)
        await model.wake()

    async def _make_host_room(self, replicas: list[Replica]) -> None:
        """Unload the least recently used models until these replicas can load."""
        name = replicas[0].model.name
        most = min(self._most_loaded, replicas[0].model.max_loaded or math.inf)
        loaded = [model for model in self._models.values() if model.is_loaded and model.model.name != name]
        loaded.sort(key=lambda model: (model.is_awake, model.used_at))
        needed = sum(replica.host_bytes for replica in replicas)
        while loaded and (len(loaded) >= most or (not loaded[0].is_awake and needed > free_memory())):
            model = loaded.pop(0)
            logger.info("%s is unloaded, to make room in host memory for %s", model.model.name, name)
            await model.unload()
