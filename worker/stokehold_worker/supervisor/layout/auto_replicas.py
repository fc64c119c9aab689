"""`replicas = "auto"`: how many engines of a model to run on each of its GPUs.

An engine's Python takes as long for a small model as for a large one, so one engine of a small model leaves
its GPU mostly idle. The count is the lowest that the model's size, the GPU and the host each allow.
"""

from collections.abc import Sequence
from importlib.metadata import distributions
from typing import NamedTuple

from packaging.version import Version

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.releases import FAST_DECODE
from stokehold_worker.supervisor.layout.gpus import WHOLE_GPU, Gpu
from stokehold_worker.supervisor.layout.host import Host
from stokehold_worker.supervisor.layout.model_size import ModelSize, estimate

PACKED = "one engine on the packed path fills a GPU"  # a guess, until an engine has loaded

_GIB = 2**30
# More engines than these would only wait for the GPU. One that decodes in bursts needs far less Python.
_ENGINES_BELOW_PARAMETERS = {0.3e9: 8, 0.8e9: 4, 2e9: 2}
_BURSTING_ENGINES_BELOW_PARAMETERS = {0.8e9: 2}

_CORES_EACH = 2  # a worker's process and its engine's
_CORES_KEPT = 2  # for Redis and the clients
_HOST_BYTES_EACH = 6 * _GIB

# A replica's GPU memory, beside its weights. With too little it fails to start, so these are generous.
_WORKING_BYTES = 3 * _GIB  # CUDA's context, activations and graphs
_SAMPLER_BYTES_PER_WORD = 32 * 1024  # of the vocabulary: eight copies of the logits of 1,024 sequences
_MEDIA_BYTES = 12 * _GIB
_CACHED_TOKENS = 131_072  # a few hundred chat requests


class Choice(NamedTuple):
    replicas: int
    reason: str


def choose(model: ModelSettings, gpus: Sequence[Gpu], host: Host, places: int) -> Choice:
    """`places` is how many replicas would divide the host if each "auto" were one for each GPU."""
    if reason := _why_only_one(model, gpus):
        return Choice(1, reason)
    if (size := estimate(model)) is None:
        return Choice(1, "no config.json tells the model's size")
    if size.pools and model.packed and model.backend != "sentence-transformers" and not size.takes_media:
        return Choice(1, PACKED)
    engines = (
        _BURSTING_ENGINES_BELOW_PARAMETERS if _decodes_in_bursts(model, size) else _ENGINES_BELOW_PARAMETERS
    )
    useful = next((n for below, n in engines.items() if size.parameters < below), 1)
    needed, memory = gpu_bytes(model, size), min(gpu.memory for gpu in gpus)
    limits = [
        Choice(
            useful, f"that is enough to keep a GPU busy with about {_rounded(size.parameters)} parameters"
        ),
        Choice(
            int(WHOLE_GPU * memory // needed),
            f"each needs about {needed / _GIB:.0f} GiB of the GPU's {memory / _GIB:.0f} GiB",
        ),
        Choice(
            (host.cores - _CORES_KEPT) // _CORES_EACH // places,
            f"each needs {_CORES_EACH} of the host's {host.cores} cores, and {_CORES_KEPT} are kept free",
        ),
        Choice(
            host.memory // _HOST_BYTES_EACH // places,
            f"each needs about {_HOST_BYTES_EACH // _GIB} GiB of the host's {host.memory / _GIB:.0f} GiB",
        ),
    ]
    return min((Choice(max(1, count), reason) for count, reason in limits), key=lambda limit: limit.replicas)


def _decodes_in_bursts(model: ModelSettings, size: ModelSize) -> bool:
    """As far as can be told without importing vLLM."""
    installed = [Version(found.version).release[:2] for found in distributions(name="vllm")]
    is_plain_generator = not (size.pools or size.takes_media or model.loras)
    return model.fast_decode and is_plain_generator and all(release == FAST_DECODE for release in installed)


def _why_only_one(model: ModelSettings, gpus: Sequence[Gpu]) -> str | None:
    if not gpus:
        return "one engine uses every core of a CPU"
    if model.share:
        return "the model takes turns with others"
    for key in ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"):
        if key in model.engine:
            return f"engine.{key} is set"
    if any(gpu.exclusive for gpu in gpus):
        return "the GPU's compute mode allows only one process"
    if not all(gpu.memory for gpu in gpus):
        return "the GPU's memory is not known"
    return None


def gpu_bytes(model: ModelSettings, size: ModelSize) -> int:
    value_bytes = 4 if model.engine.get("dtype") in ("float", "float32") else 2
    values = size.parameters + size.cache_values * max(size.longest, 0 if size.pools else _CACHED_TOKENS)
    sampler = 0 if size.pools else _SAMPLER_BYTES_PER_WORD * size.vocabulary
    return values * value_bytes + _WORKING_BYTES + sampler + (_MEDIA_BYTES if size.takes_media else 0)


def _rounded(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"
