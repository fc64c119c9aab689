"""Which GPUs each model gets, and how its replicas divide them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, Self, TypeVar

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.layout.gpus import Gpu

T = TypeVar("T", int, float)

_PARALLEL = ("tensor", "pipeline", "prefill_context", "data")


def assign(
    models: Sequence[ModelSettings], gpus: Sequence[Gpu], held: Mapping[str, Sequence[Gpu]]
) -> dict[str, list[Gpu]]:
    """First to the models that name theirs, then to those that name none, and the rest to "all"."""
    spread = {group_key(model) for model in models if model.gpus == "all"}
    given = {model.name: _named_gpus(model, gpus) for model in models if isinstance(model.gpus, list)}
    given |= _assign_free_gpus([m for m in models if group_key(m) not in spread], given, gpus, held)
    left = [gpu for gpu in gpus if not any(gpu in taken for taken in given.values())]
    # If none is left, `_check_overlap` says why. If all are busy, that may be this fleet's previous run.
    rest = [gpu for gpu in left if gpu.is_free] or left or list(gpus)
    return {model.name: given.get(model.name, rest) for model in models}


def _named_gpus(model: ModelSettings, gpus: Sequence[Gpu]) -> list[Gpu]:
    named = []
    for name in model.gpus or ():
        found = [gpu for index, gpu in enumerate(gpus) if name == index or gpu.uuid.startswith(str(name))]
        if len(found) != 1:
            visible = ", ".join(f"{index} {gpu.uuid}".strip() for index, gpu in enumerate(gpus))
            problem = f"several GPUs begin with {name}" if found else f"there is no GPU {name}"
            refuse(model, f"gpus: {problem}; visible are: {visible or 'none (gpus = [] means the CPU)'}")
        if found[0] in named:
            refuse(model, f"gpus: GPU {name} is named twice; for several replicas on it, name it once")
        named.append(found[0])
    return named


def _assign_free_gpus(
    models: Sequence[ModelSettings],
    named: dict[str, list[Gpu]],
    gpus: Sequence[Gpu],
    held: Mapping[str, Sequence[Gpu]],
) -> dict[str, list[Gpu]]:
    """GPUs for the models that name none. Those of one `share` get the same."""
    unplaced = [model for model in models if model.gpus is None]
    if not gpus:
        return {model.name: [] for model in unplaced}
    given: dict[str, list[Gpu]] = {}
    groups: dict[tuple[str, str], list[ModelSettings]] = {}
    for model in unplaced:
        partners = [m.name for m in models if model.share and m.share == model.share and m.name in named]
        if partners:
            given[model.name] = list(dict.fromkeys(gpu for name in partners for gpu in named[name]))
        else:
            groups.setdefault(group_key(model), []).append(model)
    taken = {gpu for gpu_set in named.values() for gpu in gpu_set}
    needs = [_Need.of(group, held, taken) for group in groups.values()]
    taken.update(gpu for need in needs for gpu in need.kept)
    # A busy GPU is the last choice, and not an error: its holder may be this fleet's previous run.
    left = sorted((g for g in gpus if g not in taken), key=lambda gpu: not gpu.is_free)
    spare = len(left) - sum(need.width for need in needs if not need.kept)
    pool, position = left or gpus, 0
    for group, (width, wanted, kept) in zip(groups.values(), needs, strict=True):
        least = 0 if kept else width
        count = min(wanted - len(kept), least + max(0, spare) // width * width)
        spare -= count - least
        # Past the last GPU it begins again, and `_check_overlap` says whether that will do.
        gpu_set = list(
            dict.fromkeys([*kept, *(pool[(position + step) % len(pool)] for step in range(count))])
        )
        position += count
        given |= {model.name: gpu_set for model in group}
    return given


class _Need(NamedTuple):
    """Of a model that names no GPUs, or of a share of such models."""

    width: int  # GPUs for one replica
    wanted: int  # for all replicas
    kept: list[Gpu]

    @classmethod
    def of(cls, group: list[ModelSettings], held: Mapping[str, Sequence[Gpu]], taken: set[Gpu]) -> Self:
        width = max(map(gpus_per_replica, group))
        wanted = max(gpus_per_replica(model) * fewest_replicas(model) for model in group)
        had = dict.fromkeys(gpu for model in group for gpu in held.get(model.name, ()) if gpu not in taken)
        return cls(width, wanted, list(had)[:wanted] if len(had) >= width else [])


def split_among_replicas(model: ModelSettings, gpus: list[Gpu]) -> list[tuple[Gpu, ...]]:
    replicas = fewest_replicas(model)
    if not gpus:
        return [()] * replicas
    width = gpus_per_replica(model)
    if len(gpus) < width:
        refuse(model, f"gpus: a replica needs {width} GPUs for its parallelism, and has {len(gpus)}")
    gpu_sets = [tuple(gpus[start : start + width]) for start in range(0, len(gpus) - width + 1, width)]
    if model.gpus == "all":
        return gpu_sets * replicas
    if model.gpus and len(gpus) % width:
        refuse(model, f"gpus: {len(gpus)} GPUs do not divide into replicas of {width}")
    if model.gpus and len(gpus) > width * replicas:
        refuse(
            model,
            f"gpus: {len(gpus)} GPUs are named and only {width * replicas} would be used; "
            f"set replicas = {len(gpus) // width}, or engine.tensor_parallel_size",
        )
    return [gpu_sets[replica % len(gpu_sets)] for replica in range(replicas)]


def fewest_replicas(model: ModelSettings) -> int:
    """With "auto", as many as it takes to use the GPUs that are named."""
    if model.replicas != "auto":
        return model.replicas
    return max(1, len(model.gpus) // gpus_per_replica(model)) if isinstance(model.gpus, list) else 1


def group_key(model: ModelSettings) -> tuple[str, str]:
    return ("share", model.share) if model.share else ("model", model.name)


def gpus_per_replica(model: ModelSettings) -> int:
    return math.prod(engine_number(model, f"{kind}_parallel_size", int, 1) for kind in _PARALLEL)


def engine_number(model: ModelSettings, key: str, kind: Callable[[str], T], default: T) -> T:
    if (value := model.engine.get(key)) is None:
        return default
    try:
        number = kind(str(value))  # a model.json may hold it as a string
    except ValueError:
        number = kind("0")
    if not number > 0:
        refuse(model, f"engine.{key}: {value!r:.50} is not a valid positive number")
    return number


def refuse(model: ModelSettings, problem: str) -> NoReturn:
    raise InvalidRequest(f"models.{model.name}.{problem}")
