"""Which replicas a new fleet keeps, starts and stops. Nothing here changes anything."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.source import fingerprint
from stokehold_worker.supervisor.changing.commits import branch_of, newest_commits
from stokehold_worker.supervisor.layout.gpus import Gpu
from stokehold_worker.supervisor.layout.host import this_host
from stokehold_worker.supervisor.layout.memory import MEMORY
from stokehold_worker.supervisor.layout.placement import Placement, place
from stokehold_worker.supervisor.layout.sizing import fit_to_workloads
from stokehold_worker.supervisor.replica import Replica

# These change under a running worker. A setting that is not listed here gives its model new workers.
_WITHOUT_RESTART = {
    "aliases", "gpus", "idle_seconds", "loras", "max_backlog", "max_loaded", "max_wait_seconds",
    "model_json", "replicas", "retry_seconds", "start_seconds",
}  # fmt: skip
_SLACK = 0.08  # of a GPU: how far running engines may pass the memory that new ones would be given


@dataclass(frozen=True, slots=True)
class Layout:
    """A fleet, and where this supervisor runs its part of it."""

    fleet: Fleet
    placements: list[Placement]
    # By branch. The first layout's come as models start.
    commits: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(placement.model.name for placement in self.placements))


def lay_out(
    fleet: Fleet,
    only: Sequence[str],
    gpus: Sequence[Gpu],
    earlier: Layout | None = None,
    unpacked: Container[str] = (),
) -> Layout:
    """Raises InvalidRequest for a fleet that cannot run here. It may read files, and ask the hub."""
    if not fleet.models:
        raise InvalidRequest('the fleet has no model: add a table such as [models.chat] with model = "..."')
    held: dict[str, list[Gpu]] = {}
    for placement in earlier.placements if earlier else ():
        held.setdefault(placement.model.name, []).extend(placement.gpus)
    models = [model for model in fleet.models.values() if not only or model.name in only]
    if any(model.workload for model in models):
        models = fit_to_workloads(models, gpus, this_host())
    adapters = {model.name: _adapters(model) for model in models}
    placed = place(models, gpus, held=held, unpacked=unpacked)
    placements = [replace(placement, adapters=adapters[placement.model.name]) for placement in placed]
    if not earlier:
        return Layout(fleet, placements)
    kept = {branch: earlier.commits[branch] for branch in map(branch_of, models) if branch in earlier.commits}
    return Layout(fleet, placements, kept | newest_commits(models))


def _adapters(model: ModelSettings) -> tuple[tuple[str, str, str], ...]:
    """With their contents' fingerprints, since an adapter is often trained again into the same folder."""
    try:
        return tuple(
            (name, source, fingerprint(Path(source)) if Path(source).is_dir() else "")
            for name, source in sorted(model.loras.items())
        )
    except OSError as error:
        raise InvalidRequest(f"models.{model.name}.loras: {error}") from None


@dataclass
class Plan:
    keep: dict[Replica, Placement] = field(default_factory=dict)
    start: list[Placement] = field(default_factory=list)
    stop: list[Replica] = field(default_factory=list)

    def steps(self) -> list[str]:
        starts = Counter(placement.model.name for placement in self.start)
        stops = Counter(replica.model.name for replica in self.stop)
        staying = {placement.model.name for placement in (*self.keep.values(), *self.start)}
        steps = []
        for name in starts | stops:
            if replaced := min(starts[name], stops[name]):
                steps.append(f"replace {_replicas(replaced)} of {name}, one at a time")
            if more := starts[name] - replaced:
                steps.append(f"add {_replicas(more)} of {name}")
            if name not in staying:
                steps.append(f"remove {name}, once its waiting jobs are answered")
            elif fewer := stops[name] - replaced:
                steps.append(f"stop {_replicas(fewer)} of {name}")
        given_up = dict.fromkeys(replica.model.name for replica in self.keep if replica.failed)
        steps += [f"try again to start {name}, which has failed" for name in given_up]
        swaps = (new.model.name for old, new in self.keep.items() if old.placement.adapters != new.adapters)
        return steps + [f"change the adapters of {name}, with no restart" for name in dict.fromkeys(swaps)]


def make_plan(replicas: Sequence[Replica], layout: Layout) -> Plan:
    plan = Plan(stop=sorted(replicas, key=lambda replica: not replica.warm))
    on_same_gpus = Counter((placement.model.name, placement.gpus) for placement in layout.placements)
    for placement in layout.placements:
        siblings = on_same_gpus[placement.model.name, placement.gpus]
        commit = layout.commits.get(branch_of(placement.model))
        on_its_commit = (r for r in plan.stop if not commit or r.commit in (None, commit))
        if kept := next((r for r in on_its_commit if _can_stay(r.in_use, placement, siblings)), None):
            plan.stop.remove(kept)
            plan.keep[kept] = placement
        else:
            plan.start.append(placement)
    return plan


def _can_stay(old: Placement, new: Placement, siblings: int) -> bool:
    if old.gpus != new.gpus or old.environment != new.environment or _fixed(old) != _fixed(new):
        return False
    if new.model.loras and not (old.model.loras or old.model.engine.get("enable_lora")):
        return False  # vLLM prepares its layers for adapters only at its start
    return not new.memory_is_chosen or old.memory * siblings <= new.memory / new.portion + _SLACK


def _fixed(placement: Placement) -> Mapping[str, Any]:
    settings = placement.model.model_dump(exclude=_WITHOUT_RESTART)
    if placement.memory_is_chosen:
        settings["engine"].pop(MEMORY, None)
    return settings


def _replicas(count: int) -> str:
    return f"{count} replica{'s' * (count > 1)}"
