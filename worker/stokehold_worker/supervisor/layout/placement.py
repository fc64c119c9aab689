"""Which replica runs on which GPUs."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.layout.assignment import (
    assign,
    engine_number,
    group_key,
    refuse,
    split_among_replicas,
)
from stokehold_worker.supervisor.layout.auto_replicas import choose
from stokehold_worker.supervisor.layout.gpus import Gpu
from stokehold_worker.supervisor.layout.host import Host, this_host
from stokehold_worker.supervisor.layout.memory import MEMORY, part_of
from stokehold_worker.supervisor.layout.model_size import ModelSize, estimate


@dataclass(frozen=True, slots=True)
class Placement:
    model: ModelSettings  # with its gpu_memory_utilization filled in
    replica: int
    gpus: tuple[Gpu, ...]
    choice: str | None = None  # what `replicas = "auto"` came to, and why
    memory: float = 0  # the fraction of each GPU that it takes
    memory_is_chosen: bool = False  # here, and not by the fleet file
    portion: float = 1  # of what its share may have awake at once
    weight_bytes: int = 0  # an estimate, made only in a share
    adapters: tuple[tuple[str, str, str], ...] = ()  # each one's name, source and fingerprint

    @property
    def is_scheduled(self) -> bool:
        """Whether it runs only when it has work, or when its turn has come."""
        return bool(self.model.share or self.model.idle_seconds)

    @property
    def environment(self) -> dict[str, str]:
        if not self.gpus and self.model.gpus != []:
            return {}  # no NVIDIA GPU was found, so vLLM may use what it finds
        # CUDA counts the fastest GPU first unless it is told to count as nvidia-smi does.
        ids = ",".join(gpu.id for gpu in self.gpus)
        return {"CUDA_VISIBLE_DEVICES": ids, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def place(
    models: Sequence[ModelSettings],
    gpus: Sequence[Gpu],
    host: Host | None = None,
    held: Mapping[str, Sequence[Gpu]] | None = None,
    unpacked: Container[str] = (),
) -> list[Placement]:
    """Raises InvalidRequest where the GPUs do not suffice, or two models would run on one by accident.

    A model that names no GPUs keeps those that it has in `held`, unless another now names them.
    Those in `unpacked` have turned out not to take the packed path.
    """
    for model in models:
        engine_number(model, MEMORY, float, 0.0)
    given = assign(models, gpus, held or {})
    fewest = {model.name: split_among_replicas(model, given[model.name]) for model in models}
    places = sum(map(len, fewest.values()))
    placements = []
    for model in models:
        gpu_sets, choice = fewest[model.name], None
        if model.replicas == "auto":
            as_run = model.model_copy(update={"packed": False}) if model.name in unpacked else model
            count, reason = choose(as_run, given[model.name], host or this_host(), places)
            gpu_sets, choice = gpu_sets * count, _describe(count, gpu_sets, reason)
        placements += [Placement(model, replica, on, choice) for replica, on in enumerate(gpu_sets)]
    for gpu in gpus:
        _check_overlap(gpu, [one.model for one in placements if gpu in one.gpus])
    sizes = {model.name: estimate(model) for model in models if model.share and given[model.name]}
    return [_with_memory(one, placements, sizes) for one in placements]


def sharing_groups(placements: Sequence[Placement]) -> list[list[Placement]]:
    """Replicas that one scheduler runs: a share's that are linked by GPUs, or one idle-unloading model's."""
    groups: list[list[Placement]] = []
    for placement in (one for one in placements if one.is_scheduled):
        linked = [group for group in groups if any(compete(placement, other) for other in group)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(other for group in linked for other in group), placement])
    return groups


def compete(one: Placement, other: Placement) -> bool:
    together = set(one.gpus) & set(other.gpus) or not (one.gpus or other.gpus)
    return group_key(one.model) == group_key(other.model) and bool(together or not one.model.share)


def _describe(count: int, gpu_sets: list[tuple[Gpu, ...]], reason: str) -> str:
    where = " on each GPU" if len(gpu_sets) > 1 else ""
    return f"{count} replica{'s' * (count > 1)}{where}, since {reason}"


def _check_overlap(gpu: Gpu, replicas: list[ModelSettings]) -> None:
    """Models may use one GPU if they take turns, or if each says how much of its memory it takes."""
    fractions: dict[tuple[str, str], float] = {}
    for model in replicas:
        neighbour = next((one for one in replicas if group_key(one) != group_key(model)), None)
        if neighbour and MEMORY not in model.engine:
            refuse(
                model,
                f"gpus: it would run on GPU {gpu.id} with models.{neighbour.name}. Give it other GPUs, or "
                f"give both the same `share` to take turns, or give each its engine.{MEMORY}",
            )
        fraction = engine_number(model, MEMORY, float, 0.0) * replicas.count(model)
        fractions[group_key(model)] = max(fraction, fractions.get(group_key(model), 0))
    if (total := round(sum(fractions.values()), 6)) > 1:
        names = " and ".join(dict.fromkeys(model.name for model in replicas))
        refuse(replicas[-1], f"engine.{MEMORY}: the replicas of {names} on GPU {gpu.id} add up to {total:g}")


def _with_memory(
    placement: Placement, placements: list[Placement], sizes: Mapping[str, ModelSize | None]
) -> Placement:
    model = placement.model
    if not placement.gpus:
        together = [other.model for other in placements if compete(placement, other)]
        return replace(placement, portion=part_of(model, Gpu("CPU"), together, {}).portion)
    on_gpus = {gpu: [other.model for other in placements if gpu in other.gpus] for gpu in placement.gpus}
    memory, portion = min(part_of(model, gpu, here, sizes) for gpu, here in on_gpus.items())
    is_chosen, size = MEMORY not in model.engine, sizes.get(model.name)
    if memory <= 0:
        refuse(model, "share: so many sleeping models would fill the GPU: stop some with max_loaded")
    if is_chosen and model.backend == "vllm" and any(len(here) > 1 for here in on_gpus.values()):
        model = model.model_copy(update={"engine": model.engine | {MEMORY: memory}})
    weight_bytes = 2 * size.parameters if size else 0
    return replace(
        placement,
        model=model,
        memory=memory,
        memory_is_chosen=is_chosen,
        portion=portion,
        weight_bytes=weight_bytes,
    )
