"""Keeps a name to one model on all machines. Otherwise its jobs would be split between two."""

import asyncio
from contextlib import suppress
from functools import cache
from pathlib import Path

from stokehold_core.jobs.errors import InvalidRequest, Unavailable
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes, ProcessStatus
from stokehold_worker.engine.vllm.source import fingerprint, hub_repository
from stokehold_worker.supervisor.context import REDIS_PATIENCE_SECONDS

_POLL_SECONDS = 0.25


def identities(model: ModelSettings) -> list[str]:
    """Two models are the same if they have one of these in common, as copies of a folder do."""
    if hub_repository(model.model):
        revision = model.backend != "fake" and model.engine.get("revision")
        return [f"{model.model}@{revision}" if revision and revision != "main" else model.model]
    return [model.model, *_contents(Path(model.model))]


@cache
def _contents(path: Path) -> list[str]:
    with suppress(OSError):  # its worker says why
        if path.exists():
            return [fingerprint(path)]
    return []


async def refuse_taken_names(store: Store, ours: dict[str, list[str]], *, leads: bool) -> None:
    """Raises InvalidRequest if a live supervisor has another model under one of these names.

    If some supervisor already has ours, a roll is under way. Those that have joined follow one that `leads`.
    """
    first_seen: dict[str, int] = {}
    while ours:
        try:
            running = (await asyncio.wait_for(Processes(store).running(), REDIS_PATIENCE_SECONDS)).values()
        except TimeoutError:
            raise Unavailable("Redis is unavailable: it does not answer") from None
        clashes = _clashes(ours, [other for other in running if not (leads and other.has_joined)])
        if not clashes:
            return
        for name, other in clashes:
            # The entry of one that was killed stands for some seconds, but does not change.
            if first_seen.setdefault(other.name, other.check_ins) != other.check_ins:
                raise InvalidRequest(
                    f"models.{name}.model: {other.name} serves {other.serves[name][0]} under this name, and "
                    f"not {ours[name][0]}. Choose another name, change the fleet with `stokehold apply`, or "
                    "start `stokehold worker` with --roll if it replaces the others"
                )
        await asyncio.sleep(_POLL_SECONDS)


def _clashes(ours: dict[str, list[str]], others: list[ProcessStatus]) -> list[tuple[str, ProcessStatus]]:
    clashes = []
    for name, identity in ours.items():
        holders = [other for other in others if name in other.serves]
        if all(set(identity).isdisjoint(other.serves[name]) for other in holders):
            clashes += [(name, other) for other in holders]
    return clashes
