"""The tasks that this worker holds, and how much of the engine they fill. It outlives any one connection."""

import os
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from celery.worker import state as celery_state

from stokehold_core.jobs.status import DEFAULT_TENANT, PRIORITY_STEPS
from stokehold_core.store.records import JobRecord


@dataclass(eq=False)
class HeldTask:
    id: str
    record: JobRecord
    canvas: dict[str, Any] | None = None  # Celery's request context, if other tasks follow this one
    running: bool = False
    ended: bool = False  # its outcome is decided, though Redis may not have it yet
    slots: int = 0  # one for each of its requests that is still in the engine
    time_start: float = field(default_factory=time.time)

    @property
    def is_bulk(self) -> bool:
        return self.record["step"] == PRIORITY_STEPS["bulk"]

    @property
    def holder(self) -> str:
        """The tenant whose room in Redis it takes, as in memory.lua."""
        return DEFAULT_TENANT if self.record.get("plain") else self.record["tenant"]

    @property
    def chord(self) -> str:
        """The id of the chord that it is a part of, if any."""
        return f"{self.canvas.get('group')!s:.256}" if self.canvas and self.canvas.get("chord") else ""

    # What Celery's worker state and `inspect` expect of a request.

    @property
    def name(self) -> str:
        return self.record["task"]

    def info(self, safe: bool = False) -> dict[str, Any]:
        """Without the arguments, which hold the prompt."""
        return {
            "id": self.id,
            "name": self.name,
            "type": self.name,
            "args": [],
            "kwargs": {},
            "hostname": self.record.get("worker"),
            "time_start": self.time_start,
            "acknowledged": False,
            "worker_pid": os.getpid(),
        }


class HeldTasks(dict[str, HeldTask]):
    """By job id. Only Celery's consumer thread changes it."""

    in_doubt = False  # Redis may list other tasks under our lease than these
    engine_death: str | None = None  # the cause, once one of them has met a dead engine
    running = 0  # tasks in the engine
    bulk_slots = 0  # slots that bulk work fills
    interactive_slots = 0  # slots that the other priorities fill
    unstored_slots = 0  # that ended bulk tasks keep from other bulk work, until their outcomes are stored

    def __init__(self) -> None:
        # By tenant, the bytes of results that wait for room in Redis.
        self.held_back: Counter[str] = Counter()

    def mark_running(self, task: HeldTask, slots: int) -> None:
        task.running = True
        self.running += 1
        self.add_slots(task, slots)
        celery_state.task_accepted(task)

    def mark_ended(self, task: HeldTask) -> None:
        task.ended = True
        if task.running:
            task.running = False
            self.running -= 1
            self.add_slots(task, -task.slots)
            celery_state.task_ready(task)

    def add_slots(self, task: HeldTask, count: int) -> None:
        task.slots += count
        if task.is_bulk:
            self.bulk_slots += count
        else:
            self.interactive_slots += count
