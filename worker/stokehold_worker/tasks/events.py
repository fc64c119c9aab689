"""What can happen to a held task. Any thread reports an event, and the store step acts on it."""

from dataclasses import dataclass

from stokehold_core.store.records import Outcome
from stokehold_worker.tasks.held import HeldTask


@dataclass(slots=True)
class Event:
    task: HeldTask


@dataclass(slots=True)
class Streamed(Event):
    delta: bytes  # JSON, followed by a comma; a string stands for that text of the first choice


@dataclass(slots=True)
class RowsEnded(Event):
    """Some rows of a bulk task have ended, so their slots are free."""

    count: int


@dataclass(slots=True)
class Ended(Event):
    outcome: Outcome


class EndedElsewhere(Event):
    """Redis has its outcome already: it was cancelled, it expired, or an earlier worker stored it."""


@dataclass(slots=True)
class Postponed(Event):
    """It must wait in Redis until the time `due`."""

    due: float


@dataclass(slots=True)
class EngineDied(Event):
    cause: str


class CanvasSent(Event):
    """What follows it in a chain, chord or errback has been sent."""
