"""Takes a supervisor's replicas from one layout to another, one replica at a time."""

from stokehold_core.jobs.errors import StokeholdError
from stokehold_core.services.reloading import Change
from stokehold_worker.supervisor.changing.plan import Layout, make_plan
from stokehold_worker.supervisor.changing.registration import Registrar
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.layout.host import free_memory
from stokehold_worker.supervisor.layout.placement import Placement, compete
from stokehold_worker.supervisor.replica import Replica
from stokehold_worker.supervisor.replica_set import ReplicaSet
from stokehold_worker.supervisor.turns.sharing_model import SharingModel

_TRIES = 3  # of a start whose cause may pass, such as a port that was taken


class Rollout:
    """On the way back from a failed change, it gives up on nothing and leaves failures to the restarts."""

    def __init__(
        self,
        replicas: ReplicaSet,
        registrar: Registrar,
        context: Context,
        layout: Layout,
        change: Change,
        *,
        going_back: bool = False,
    ) -> None:
        self._set, self._registrar, self._context = replicas, registrar, context
        self._layout, self._change, self._going_back = layout, change, going_back
        self._plan = make_plan(replicas.replicas, layout)

    async def run(self) -> None:
        """Raises StokeholdError at the first replica or adapter that does not load."""
        plan = self._plan
        self._context.commits.held = self._layout.commits
        await self._registrar.prepare(self._layout)
        given_up = [] if self._going_back else [replica for replica in plan.keep if replica.failed]
        for replica, placement in plan.keep.items():
            if replica not in given_up:
                await self._update(replica, placement)
        while plan.start:
            await self._bring_in(plan.start.pop(0))
        await self._registrar.commit()
        while plan.stop:
            await self._take_out(plan.stop[0])
        await self._registrar.forget_removed(self._change)
        for replica in given_up:  # last, since what has stopped may have been in its way
            await self._try_again(replica, plan.keep[replica])

    def _gives_up(self) -> bool:
        return self._change.superseded and not self._going_back

    def _fail(self, cause: str) -> None:
        if not self._going_back:
            raise StokeholdError("a later change took its place" if self._gives_up() else cause)
        self._change.note(cause)

    async def _update(self, replica: Replica, placement: Placement) -> None:
        old = replica.placement
        is_alike = old.adapters == placement.adapters and old.is_scheduled == placement.is_scheduled
        if is_alike and not replica.failed:
            replica.update(placement)
            return
        async with self._set.changing(old, placement):
            if placement.is_scheduled:
                await self._set.release(replica)
            replica.update(placement)
            if old.adapters != placement.adapters:
                await self._load_adapters(replica)

    async def _try_again(self, replica: Replica, placement: Placement) -> None:
        """It had failed before this change, so another failure is no reason to go back."""
        await replica.wait_until_down()
        async with self._set.changing(replica.placement, placement):
            replica.update(placement)
            if (cause := await self._start(replica)) and not self._gives_up():
                self._change.still_failing.append(cause)

    async def _load_adapters(self, replica: Replica) -> None:
        await self._context.changes.until(lambda: replica.warm or not replica.up or self._gives_up())
        if not replica.up:
            return  # it starts with them
        if replica.warm and replica.asleep:  # an adapter goes into GPU memory
            await self._set.make_room(replica)
            sleeper = SharingModel([replica], self._context)
            await sleeper.wake()
            await sleeper.resume()
        if cause := await replica.load_adapters():
            self._fail(f"the adapters of {replica.model.name} cannot be loaded: {cause}")
        else:
            self._change.note(f"{replica.name} has the adapters: {', '.join(replica.model.loras) or 'none'}")

    async def _bring_in(self, placement: Placement) -> None:
        name, stop = placement.model.name, self._plan.stop
        same_model = [replica for replica in stop if replica.model.name == name]
        # A model that loads on demand is tried at once only if it is loaded now.
        tries_now = placement.model.idle_seconds is None or any(replica.up for replica in same_model)
        for replica in same_model:
            if not replica.warm:
                await self._take_out(replica)
        while replica_in_the_way := self._in_the_way(placement):
            await self._take_out(replica_in_the_way)
        # The fewest that leave as many old ones as there are new ones to come. Those on its GPUs go first.
        old = sorted(
            (r for r in stop if r.model.name == name), key=lambda r: r.placement.gpus == placement.gpus
        )
        replaced = old[sum(other.model.name == name for other in self._plan.start) :]
        gone = None if replaced else self._drained_predecessor(placement)
        drained = [await self._registrar.is_drained(replica) for replica in replaced] or [bool(gone)]
        async with self._set.changing(placement, *(replica.placement for replica in replaced)):
            new = self._set.add(placement)
            await self._registrar.set_drained(new, all(drained))
            if tries_now and (cause := await self._start(new)):
                if not self._going_back:
                    await self._set.remove(new)
                self._fail(cause)
            if all(drained):
                self._change.note(f"{new.name} is drained, as the worker that it replaces was")
            if gone:
                self._set.drained_gone.remove(gone)
            for replica in replaced:
                await self._remove(replica)

    def _drained_predecessor(self, placement: Placement) -> Placement | None:
        """One on the same GPUs, or on GPUs that no successor will have."""
        name = placement.model.name
        later = {other.gpus for other in self._plan.start if other.model.name == name} - {placement.gpus}
        return next((p for p in self._set.drained_gone if p.model.name == name and p.gpus not in later), None)

    def _in_the_way(self, placement: Placement) -> Replica | None:
        """A replica that must stop before this one can start. Those of its share only have to sleep."""
        name = placement.model.name
        outside = [
            r for r in self._set.replicas if not (placement.model.share and compete(r.placement, placement))
        ]
        leaving = sorted((r for r in self._plan.stop if r in outside), key=lambda r: r.model.name != name)
        for gpu in placement.gpus:
            here = [r for r in outside if gpu in r.placement.gpus]
            is_full = round(placement.memory + sum(replica.in_use.memory for replica in here), 6) > 1
            if is_full and (found := next((replica for replica in leaving if replica in here), None)):
                return found
        # On a CPU, one that is like the new one tells how much memory that takes.
        twins = (r for r in leaving if r.model.name == name and not placement.gpus and r.warm)
        return next((replica for replica in twins if replica.host_bytes > free_memory()), None)

    async def _start(self, replica: Replica) -> str | None:
        """Returns why not, if it did not start."""
        await self._set.make_room(replica)
        replica.asleep = False
        self._change.note(f"{replica.name} is starting")
        for tries_left in reversed(range(1 if self._going_back else _TRIES)):
            await replica.start(paused=False, gives_up=self._gives_up)
            await self._context.changes.until(lambda: replica.serving or not replica.up or self._gives_up())
            if replica.serving:
                self._change.note(f"{replica.name} is ready")
                return None
            if replica.failed or self._gives_up() or not tries_left:
                break
            await replica.wait_until_down()
        return f"{replica.model.name} cannot start: {replica.cause}"

    async def _take_out(self, replica: Replica) -> None:
        if replica.model.name not in self._layout.names:
            await self._registrar.wait_for_last_jobs(replica.model.name, self._change, self._gives_up)
            if self._gives_up():
                self._fail("")
        if await self._registrar.is_drained(replica):
            self._set.drained_gone.append(replica.placement)
        replica.retire()  # before the wait for its scheduler, which may itself be waiting for it to load
        async with self._set.changing(replica.placement):
            await self._remove(replica)

    async def _remove(self, replica: Replica) -> None:
        self._plan.stop.remove(replica)
        await self._set.remove(replica)
        self._change.note(f"{replica.name} has stopped")
