"""How the replicas on one GPU divide its memory."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.layout.auto_replicas import gpu_bytes
from stokehold_worker.supervisor.layout.gpus import WHOLE_GPU, Gpu
from stokehold_worker.supervisor.layout.model_size import ModelSize

MEMORY = "gpu_memory_utilization"
VLLM_DEFAULT = 0.92

_SLEEPER_BYTES = 2 * 2**30  # what a sleeping engine keeps on each of its GPUs, with some to spare
_CONTEXT_BYTES = 2**29  # what an engine takes beside its fraction
_MOST_STATED = 0.95  # of a GPU, for models of a share that state their fractions to run together
_SMALL_PARAMETERS = 4e9  # a larger model does better with the whole KV cache in turns


class Part(NamedTuple):
    """One replica's."""

    memory: float  # a fraction of the GPU
    portion: float  # of what its share may have awake at once


def part_of(
    model: ModelSettings, gpu: Gpu, here: Sequence[ModelSettings], sizes: Mapping[str, ModelSize | None]
) -> Part:
    """`here` has a model once for each of its replicas on the GPU."""
    own, widest = here.count(model), max(map(here.count, here))
    loaded = min(len(here), *(widest * (other.max_loaded or len(here)) for other in here))

    def sleepers(awake: int) -> float:
        return max(0, loaded - awake) * _SLEEPER_BYTES / (gpu.memory or math.inf)

    if (stated := model.engine.get(MEMORY)) is not None:
        all_fit = sum(float(other.engine.get(MEMORY) or 1) for other in here) <= _MOST_STATED
        room = _MOST_STATED - (0 if all_fit else sleepers(own))
        only_the_share = all(other.share == model.share for other in here)
        portion = float(stated) / room if only_the_share and room > 0 else 1
        return Part(float(stated), min(portion, 1 / own))
    if len(here) == 1:
        return Part(VLLM_DEFAULT, 1)
    needs = [gpu_bytes(other, size) for other in here if (size := _if_small(other, sizes))]
    if gpu.memory and _if_small(model, sizes):
        for together in range(len(needs), own, -1):
            each = (WHOLE_GPU - sleepers(together)) / together - _CONTEXT_BYTES / gpu.memory
            if each * gpu.memory >= max(needs):
                return Part(round(each, 3), 1 / together)
    return Part(round((WHOLE_GPU - sleepers(own)) / own, 3), 1 / own)


def _if_small(model: ModelSettings, sizes: Mapping[str, ModelSize | None]) -> ModelSize | None:
    size = sizes.get(model.name)
    return size if size and size.parameters < _SMALL_PARAMETERS and MEMORY not in model.engine else None
