"""Gives the models of a run with no stack up the GPUs, replicas and compiling that their work can repay.

Whatever a fleet file says of these stays as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stokehold_core.settings.model import ModelSettings, Workload
from stokehold_worker.supervisor.layout.assignment import assign, fewest_replicas, gpus_per_replica
from stokehold_worker.supervisor.layout.gpus import Gpu
from stokehold_worker.supervisor.layout.host import Host
from stokehold_worker.supervisor.layout.memory import MEMORY, VLLM_DEFAULT
from stokehold_worker.supervisor.layout.model_size import ModelSize, estimate

# An H100's pace, from docs/benchmarks.md: seconds for each token, and for each token and parameter.
_PROMPT_PACE, _ANSWER_PACE = (1 / 7e6, 1 / 2e14), (1 / 8e4, 1 / 1.1e14)
_H100_BYTES = 80 * 2**30  # a card with less memory is taken to be that much slower
_CPU_SLOWNESS = 500
_PROMPT_SLOWDOWN, _ANSWER_SLOWDOWN = 0.5, 2  # the time that an eager engine adds, as a share

_COMPILE_SECONDS = 15  # compiling and graphs take about 40 s the first time, and 10 s later
_GPU_SECONDS = 10  # the least work for a GPU; they all load at once
_REPLICA_SECONDS = 30  # further replicas on a GPU load only after the first
_PROCESS_BYTES = 3 * 2**30  # of an engine on the CPU, beside its weights
_USABLE = 0.97  # of a GPU's memory. vLLM refuses to start if it is told to take more than is free
_SHARE = "run"
_QUICK_START = {"enforce_eager": True, "renderer_num_workers": 1}  # each renderer copies the tokenizer
_OWN_SPEED_SETTINGS = {"enforce_eager", "compilation_config", "optimization_level", "cudagraph_capture_sizes"}


@dataclass(slots=True)
class _Work:
    model: ModelSettings
    size: ModelSize | None
    seconds: float = 0  # on one GPU at full pace
    eager_loss: float = 0  # the seconds more that it takes with no compiling and no graphs
    is_known: bool = False


def fit_to_workloads(models: Sequence[ModelSettings], gpus: Sequence[Gpu], host: Host) -> list[ModelSettings]:
    """The models with no workload left in their settings, so that a larger one alone restarts nothing."""
    works = [_estimate(model, model.workload, gpus) for model in models if model.workload]
    changes: dict[str, dict[str, Any]] = {work.model.name: {"workload": None} for work in works}
    unplaced = [work for work in works if work.model.gpus is None and not work.model.share]
    given = assign([m for m in models if m.gpus is not None or m.share], gpus, {})
    taken = {gpu for own in given.values() for gpu in own}
    left = [index for index, gpu in enumerate(gpus) if gpu not in taken]
    emptiest = sorted(left, key=lambda index: gpus[index].used_share)[:1]
    free = [index for index in left if gpus[index].is_free] or emptiest
    if gpus:
        all_fit = sum(_least_gpus([work]) for work in unplaced) <= len(free)
    else:
        all_fit = sum(4 * w.size.parameters + _PROCESS_BYTES for w in unplaced if w.size) <= host.memory
    groups = [[work] for work in unplaced] if all_fit or not unplaced else [unplaced]
    for group, own in zip(groups, _divide(groups, free), strict=True):
        for work in group:
            changes[work.model.name] |= {"share": _SHARE} if len(group) > 1 else {}
            changes[work.model.name] |= {"gpus": own} if own and _may_spread(group) else {}
    for work in works:
        own_gpus = changes[work.model.name].get("gpus", work.model.gpus)
        changes[work.model.name] |= _speed_ups(work, own_gpus if gpus else [])
    for work in unplaced:
        changed = changes[work.model.name]
        used = max((gpus[index].used_share for index in changed.get("gpus", ())), default=0)
        if used > _USABLE - VLLM_DEFAULT and "share" not in changed and work.model.backend == "vllm":
            what_is_free = {MEMORY: round(max(0.01, _USABLE - used), 2)}
            changed["engine"] = what_is_free | changed.get("engine", work.model.engine)
    return [model.model_copy(update=changes.get(model.name)) for model in models]


def _estimate(model: ModelSettings, workload: Workload, gpus: Sequence[Gpu]) -> _Work:
    if model.backend == "fake" or not (size := estimate(model)):
        return _Work(model, None)
    slowness = max([1, *(_H100_BYTES / gpu.memory for gpu in gpus if gpu.memory)])
    if not gpus or model.gpus == []:
        slowness = _CPU_SLOWNESS
    prompts, answers = (
        slowness * tokens * (each + size.parameters * each_parameter)
        for tokens, (each, each_parameter) in [
            (workload.prompt_tokens, _PROMPT_PACE),
            (0 if size.pools else workload.answer_tokens, _ANSWER_PACE),
        ]
    )
    eager_loss = _PROMPT_SLOWDOWN * prompts + _ANSWER_SLOWDOWN * answers
    return _Work(model, size, prompts + answers, eager_loss, is_known=not workload.is_open_ended)


def _divide(groups: list[list[_Work]], free: list[int]) -> list[list[int]]:
    """Each further GPU goes to the group that has the most work for each of its own. Empty if too few."""
    counts = [_least_gpus(group) for group in groups]
    if sum(counts) > len(free):
        return [[] for _ in groups]
    seconds = [sum(work.seconds for work in group) if _may_spread(group) else 0 for group in groups]
    steps = counts.copy()
    while wanting := [
        index
        for index, step in enumerate(steps)
        if sum(counts) + step <= len(free) and seconds[index] >= _GPU_SECONDS * (counts[index] + step)
    ]:
        busiest = max(wanting, key=lambda index: seconds[index] / counts[index])
        counts[busiest] += steps[busiest]
    return [free[sum(counts[:index]) :][:count] for index, count in enumerate(counts)]


def _least_gpus(group: list[_Work]) -> int:
    return max(gpus_per_replica(work.model) * fewest_replicas(work.model) for work in group)


def _may_spread(group: list[_Work]) -> bool:
    is_even = len({gpus_per_replica(work.model) for work in group}) == 1
    return is_even and all(_leaves_replicas_open(work.model) for work in group)


def _leaves_replicas_open(model: ModelSettings) -> bool:
    return model.replicas == "auto" or "replicas" not in model.model_fields_set


def _speed_ups(work: _Work, gpus: list[int | str] | str | None) -> dict[str, Any]:
    model = work.model
    changes: dict[str, Any] = {}
    places = max(1, len(gpus) // gpus_per_replica(model)) if isinstance(gpus, list) else 1
    if gpus != [] and _leaves_replicas_open(model):
        changes["replicas"] = places if work.is_known and work.seconds < _REPLICA_SECONDS * places else "auto"
    is_short = work.is_known and work.eager_loss < _COMPILE_SECONDS * places
    if is_short and model.backend == "vllm" and _OWN_SPEED_SETTINGS.isdisjoint(model.engine):
        changes["engine"] = _QUICK_START | model.engine
        changes["fast_decode"] = model.fast_decode and "fast_decode" in model.model_fields_set
        if gpus == []:  # a longer run gains more from the allocator that only a later process can preload
            changes["env"] = {"STOKEHOLD_EARLY_IMPORT": "1", "TORCHDYNAMO_DISABLE": "1"} | model.env
    return changes
