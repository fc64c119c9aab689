"""Results that Redis has no room for. They wait here, and meanwhile their tenant's jobs are not claimed."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from stokehold_worker.tasks.held import HeldTask, HeldTasks
from stokehold_worker.tasks.lease import Lease

# The more results wait, the longer it is until the next question about them.
_MIN_PAUSE_SECONDS, _PAUSE_SECONDS_PER_RESULT = 0.05, 0.0005


class _Wait(NamedTuple):
    since: float
    size: int


class Overflow(dict[HeldTask, _Wait]):
    def __init__(self, lease: Lease, held: HeldTasks) -> None:
        self._lease, self._held_back = lease, held.held_back
        self._ask_at = 0.0

    @property
    def is_due(self) -> bool:
        return bool(self) and time.monotonic() >= self._ask_at

    def oldest_first(self) -> list[HeldTask]:
        return sorted(self, key=lambda task: (task.record["at"], task.time_start))

    def ask(self, sizes: Mapping[HeldTask, int]) -> tuple[int, dict[HeldTask, str]]:
        """Keep those of these results that must wait. Returns the bytes reserved, and why some must fail."""
        is_small = sum(sizes.values()) < self._lease.unreserved_bytes
        if not sizes or (is_small and not any(task.chord or task in self for task in sizes)):
            return 0, {}
        now, reserved, refusals = time.monotonic(), 0, {}
        waits = {task: self.get(task) or _Wait(now, size) for task, size in sizes.items()}
        verdicts = self._lease.reserve(
            (task.id, task.holder, size, task.chord, now - since) for task, (since, size) in waits.items()
        )
        if self.keys() <= sizes.keys():
            pause = max(_MIN_PAUSE_SECONDS, len(sizes) * _PAUSE_SECONDS_PER_RESULT)
            self._ask_at = now if any(verdicts) else now + pause
        for (task, wait), verdict in zip(waits.items(), verdicts, strict=True):
            self.discard(task)
            if isinstance(verdict, str):
                refusals[task] = verdict
            elif verdict:
                reserved += wait.size
            else:
                self[task] = wait
                self._held_back[task.holder] += wait.size
        return reserved, refusals

    def discard(self, task: HeldTask) -> None:
        if wait := self.pop(task, None):
            self._held_back[task.holder] -= wait.size
            if not self._held_back[task.holder]:
                del self._held_back[task.holder]
