"""Judges a run by what its clients saw and what it left behind. It imports nothing of the product."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

VIOLATIONS = (
    "lost",
    "two outcomes",
    "another job's answer",
    "glued stream",
    "ended without cause",
    "cancel with two winners",
    "ran again without cause",
    "key left",
    "process left",
)

# There is one of these for a fleet or a model, however many jobs pass.
_FLEET_KEYS = re.compile(
    r"stokehold:(models|registered|removed|(chord-)?scan|workers|clock|failed|memory|read)"
    r"|stokehold:(model|samples|history):.+"
    r"|_kombu\.binding.+"
)
_DEATHS_OF_A_KILLER = 3

Event = str | None  # a piece of text, or a reset


@dataclass(frozen=True, slots=True)
class Outcome:
    state: str  # "succeeded", "unknown", "dropped", or an error's code
    answer: str = ""  # a word may end in "~" and the signature of the attempt that wrote it
    stamp: object = None  # whatever else tells two attempts apart


@dataclass(slots=True)
class Job:
    id: str
    expected: str  # the answer, without signatures
    accepted_at: float
    ended_at: float | None = None
    outcomes: list[Outcome] = field(default_factory=list)  # one for each time that a client read it
    streams: list[list[Event]] = field(default_factory=list)  # one for each reader
    attempts: int | None = None
    follows: Sequence[str] = ()  # the jobs whose answers it was given, and repeats
    cancel: Literal["won", "lost", "unanswered"] | None = None
    has_deadline: bool = False
    is_killer: bool = False


@dataclass(frozen=True, slots=True)
class Fault:
    kind: str
    start: float
    end: float
    lethal: bool  # it can take a worker's jobs from it


def check(
    jobs: Sequence[Job], faults: Sequence[Fault], lasting_keys: Sequence[str], processes: Sequence[str]
) -> dict[str, list[str]]:
    """For each kind of violation, the jobs, keys or processes that show it. `lasting_keys` have no expiry."""
    found: dict[str, list[str]] = {kind: [] for kind in VIOLATIONS}
    by_id = {job.id: job for job in jobs}
    calm_until = min((fault.start for fault in faults), default=float("inf"))
    for job in jobs:
        for kind in _violations(job, by_id, faults, calm_until):
            found[kind].append(job.id)
    found["key left"] = [key for key in lasting_keys if not _FLEET_KEYS.fullmatch(key)]
    found["process left"] = list(processes)
    return found


def _violations(
    job: Job, by_id: Mapping[str, Job], faults: Sequence[Fault], calm_until: float
) -> Iterator[str]:
    states = [outcome.state for outcome in job.outcomes]
    if job.ended_at is None or "unknown" in states or states[0] == "dropped":
        yield "lost"
        return
    outcome, sources = job.outcomes[0], [by_id[id].outcomes[0] for id in job.follows if by_id[id].outcomes]
    # A full Redis may drop a result that has been read.
    later = {one for one in job.outcomes if not (one.state == "dropped" and outcome.state == "succeeded")}
    if len(later) > 1:
        yield "two outcomes"
    if outcome.state == "succeeded":
        passed_on = not job.follows or outcome.answer == "".join(source.answer for source in sources)
        if re.sub(r"~\w+", "", outcome.answer) != job.expected or not passed_on:
            yield "another job's answer"
    elif not _had_cause(job, outcome.state, sources, faults):
        yield "ended without cause"
    if not all(_is_whole(events, outcome) for events in job.streams):
        yield "glued stream"
    if job.cancel == ("lost" if outcome.state == "cancelled" else "won"):
        yield "cancel with two winners"
    if (job.attempts or 0) > 1 and job.ended_at < calm_until:
        yield "ran again without cause"


def _had_cause(job: Job, state: str, sources: Sequence[Outcome], faults: Sequence[Fault]) -> bool:
    if any(source.state != "succeeded" for source in sources):
        return True
    if state == "engine_killer":
        # An innocent job that was under enough deaths cannot be told from a killer.
        met = (f.lethal and f.end >= job.accepted_at and f.start <= (job.ended_at or 0) for f in faults)
        return job.is_killer or sum(met) >= _DEATHS_OF_A_KILLER
    return {"cancelled": job.cancel is not None, "expired": job.has_deadline}.get(state, False)


def _is_whole(events: Sequence[Event], outcome: Outcome) -> bool:
    """Whether the text between resets is by one attempt, and the last of it is the answer."""
    stretches = "".join("\0" if event is None else event for event in events).split("\0")
    if any(len(set(re.findall(r"~\w+", text))) > 1 for text in stretches):
        return False
    return outcome.state != "succeeded" or stretches[-1] == outcome.answer
