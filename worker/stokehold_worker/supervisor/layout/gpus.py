"""The GPUs that this process may hand out, found without loading CUDA."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pynvml

from stokehold_core.jobs.errors import InvalidRequest

WHOLE_GPU = 0.9  # of its memory, for engines to divide
_FREE_BELOW = 0.1  # of its memory in use


@dataclass(frozen=True, slots=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str = ""
    memory: int = 0  # bytes; 0 where it is not known
    used: int = 0
    exclusive: bool = False  # its compute mode allows only one process

    @property
    def used_share(self) -> float:
        return self.used / self.memory if self.memory else 0

    @property
    def is_free(self) -> bool:
        return self.used_share <= _FREE_BELOW


def installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no NVIDIA driver
        return []
    try:
        return [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def _gpu(index: int) -> Gpu:
    gpu = Gpu(str(index))
    with suppress(pynvml.NVMLError):  # a GPU that is split by MIG keeps its memory to itself
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = replace(gpu, uuid=pynvml.nvmlDeviceGetUUID(handle))
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        gpu = replace(gpu, memory=memory.total, used=memory.used)
        mode = pynvml.nvmlDeviceGetComputeMode(handle)
        gpu = replace(gpu, exclusive=mode != pynvml.NVML_COMPUTEMODE_DEFAULT)
    return gpu


def visible_gpus(installed: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Those that an outer CUDA_VISIBLE_DEVICES leaves, in its order."""
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return list(installed)
    gpus = []
    for name in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        if not (name.isdigit() or name.startswith(("GPU-", "MIG-"))):
            break  # as CUDA does, which is why "" and "-1" hide them all
        known = [gpu for gpu in installed if gpu.id == name or gpu.uuid.startswith(name)]
        if installed and not known and not name.startswith("MIG-"):
            raise InvalidRequest(f"CUDA_VISIBLE_DEVICES names GPU {name}, which this machine does not have")
        gpus.append(known[0] if known else Gpu(name, uuid="" if name.isdigit() else name))
    return list(dict.fromkeys(gpus))
