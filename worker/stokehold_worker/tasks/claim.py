"""Step 1, claim: take as many messages from Redis as the engine has room for."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stokehold_core.jobs.status import DEFAULT_TENANT, PRIORITY_STEPS
from stokehold_core.store.records import Claim
from stokehold_worker.tasks.events import EndedElsewhere, Event
from stokehold_worker.tasks.held import HeldTasks
from stokehold_worker.tasks.lease import Lease
from stokehold_worker.tasks.notifications import Notifications


class Room(NamedTuple):
    """How many more requests fit."""

    interactive: int
    bulk: int


_NO_ROOM = Room(0, 0)
# Past so many results that Redis has no room for, no tenant's jobs are claimed.
_MAX_WAITING_BYTES, _MAX_WAITING_TENANTS = 2**32, 256


@dataclass
class Claimer:
    lease: Lease
    notifications: Notifications
    held: HeldTasks
    slots: int
    report: Callable[[Event], None]
    accepting: bool = True
    _poll_at: float = 0
    _priorities_with_work: int = len(PRIORITY_STEPS)  # counted from the lowest, after the last claim
    _unused_room: Room = _NO_ROOM  # what the last claim offered in vain
    _passed_over: frozenset[str] = frozenset()  # the tenants held back at the last claim

    def should_claim(self) -> bool:
        # The poll finds countdowns that are due, and makes up for a notification that was missed.
        if self.notifications.pending or time.monotonic() >= self._poll_at:
            return True
        if self._passed_over - self.held.held_back.keys():
            return True
        if self._priorities_with_work == 0:
            return False
        only_bulk_waits = self._priorities_with_work == 1
        if only_bulk_waits:
            return self._room().bulk > self._unused_room.bulk
        return self._room().interactive > self._unused_room.interactive

    def claim(self) -> list[Claim]:
        room = self._room()
        self.notifications.pending = False
        self._passed_over = frozenset(self.held.held_back)
        reply = self.lease.claim(room.interactive, room.bulk, self._passed_over)
        self._poll_at = time.monotonic() + self.lease.renewal_seconds
        self._priorities_with_work = len(PRIORITY_STEPS) - reply.empty_steps
        self._unused_room = _NO_ROOM if reply.popped else room
        for job_id in reply.to_stop:
            if task := self.held.get(job_id):
                self.report(EndedElsewhere(task))
        # They differ if Redis lost data, or if the reply to an earlier claim never arrived.
        self.held.in_doubt = reply.held != len(self.held) + len(reply.claims)
        return reply.claims

    def watch(self) -> None:
        """Ask to be woken for the priorities that the last claim emptied."""
        emptied = len(PRIORITY_STEPS) - self._priorities_with_work
        self.notifications.watch(0 if DEFAULT_TENANT in self._passed_over else emptied, self.lease.workers)

    def _room(self) -> Room:
        """Bulk work may fill the engine, but a quarter of the slots stays open to others on top of it."""
        held_back = self.held.held_back
        overflows = len(held_back) > _MAX_WAITING_TENANTS or held_back.total() > _MAX_WAITING_BYTES
        if not self.accepting or self.held.engine_death or overflows:
            return _NO_ROOM
        free = self.slots - self.held.interactive_slots
        counted_bulk = min(self.held.bulk_slots, self.slots - self.slots // 4)
        for_bulk = free - self.held.bulk_slots - self.held.unstored_slots
        return Room(interactive=max(0, free - counted_bulk), bulk=max(0, for_bulk))
