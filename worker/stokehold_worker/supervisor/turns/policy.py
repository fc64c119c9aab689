"""Whose turn it is on a shared GPU. Times are in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stokehold_core.jobs.status import PRIORITY_STEPS

# A turn's length, as a multiple of the GPU time that ending it wastes.
FULL_TURN = 9  # among equals with work to spare, so that switches take a tenth at most
SHORT_TURN = 3  # when more urgent work waits, or the holder no longer fills the engine

_TIME_TO_CLAIM = 0.5
_AIM = 0.9  # of a bound, since the times below are estimates


@dataclass(frozen=True, slots=True)
class Contender:
    name: str
    waiting: int  # jobs
    priority: int  # of the most urgent of them; 0 is first
    waited: float  # with work and without the GPU
    max_wait: float
    # What its last turns took:
    drain: float  # for the running jobs to end
    sleep: float
    wake: float

    @property
    def time_left(self) -> float:
        return _AIM * self.max_wait - self.waited

    @property
    def shortest_turn(self) -> float:
        return max(_TIME_TO_CLAIM, self.sleep + self.wake)


def next_turn(
    holder: Contender | None, others: Sequence[Contender], *, held: float, running: bool
) -> Contender | None:
    """Who should get the GPU, or None if `holder` keeps it. It has been at work for `held` seconds."""
    by_deadline = sorted((m for m in others if m.waiting), key=lambda m: m.time_left - m.wake)
    if not by_deadline:
        return None
    choice = min(by_deadline, key=lambda m: (m.priority, -m.waiting * m.waited))
    free_in = (holder.drain * running + holder.sleep) if holder else 0
    if _too_late([choice, *(m for m in by_deadline if m is not choice)], free_in):
        choice = by_deadline[0]
    if holder is None or not (holder.waiting or running):
        return choice
    if held < holder.shortest_turn:
        return None
    if _too_late(by_deadline, free_in):
        return choice
    # While it drains, the engine runs from full to empty, so about half of that time is lost.
    waste = holder.drain / 2 + holder.sleep + choice.wake
    priority = holder.priority if holder.waiting else PRIORITY_STEPS["bulk"] + 1
    if choice.priority > priority:
        return None
    return choice if held >= waste * (FULL_TURN if choice.priority == priority else SHORT_TURN) else None


def as_one(awake: Sequence[Contender]) -> Contender:
    """Models that run together, as the holder of one turn."""
    return replace(
        awake[0],
        waiting=sum(model.waiting for model in awake),
        priority=min((model.priority for model in awake if model.waiting), default=0),
        drain=max(model.drain for model in awake),
        sleep=max(model.sleep for model in awake),
        wake=max(model.wake for model in awake),
    )


def expected_drain(recent: Sequence[float], mean_job: float) -> float:
    """On the safe side: recent drains may have been of a half-empty engine, or there were none."""
    return max([*recent, 2 * mean_job])


def _too_late(order: Sequence[Contender], free_in: float) -> bool:
    """Whether turns in this order, as short as they can be, would put any model at its bound."""
    for model in order:
        free_in += model.wake
        if free_in >= model.time_left:
            return True
        free_in += model.shortest_turn + model.drain + model.sleep
    return False
