"""Why a start failed, and whether another try can help."""

import os
import re
import time
from collections.abc import Iterator

import pydantic
import pynvml

from stokehold_core.jobs import validation
from stokehold_worker.engine.interface import StartFailure

_PASSING = re.compile(
    r"address already in use|EADDRINUSE|Available memory on node|memory profiling|busy or unavailable"
    r"|No space left|Connect(ion)?\w*Error|ReadError|(Read|Connect)Timeout|TimeoutError|timed out"
    r"|couldn't connect|RemoteProtocolError|LocalEntryNotFound|Server error|Too Many Requests",
    re.IGNORECASE,
)
_FREE_MEMORY = re.compile(r"Free memory on device.*?\(([\d.]+)/([\d.]+) GiB\)")
_TOO_BIG = re.compile(
    r"out of memory|OutOfMemory|No available memory for the cache|KV cache is needed|Cannot auto-fit",
    re.IGNORECASE,
)
_LASTING = re.compile(
    r"^(Value|Type|Key|Attribute|Validation|NotImplemented|FileNotFound|Import|ModuleNotFound|Safetensor"
    r"|VLLMValidation|LoRAAdapterNotFound)Error|Cannot find any model weights|does not appear to have"
)
_GPU_IS_HELD = "another process holds the GPU's memory"
_BUSY_SHARE = 0.1  # of a GPU's memory: above an idle driver or a sleeping engine
_RELEASE_SECONDS = 5  # for our own dead processes to give their memory back


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def describe(error: BaseException) -> str:
    """One line for an exception and the one at the root of it."""
    *wrappers, root = causes(error)
    return " <- ".join(map(_line, [*wrappers[:1], root]))


def _line(error: BaseException) -> str:
    text = validation.describe(error) if isinstance(error, pydantic.ValidationError) else str(error)
    return f"{type(error).__name__}: {' '.join(text.split())[:700]}"


def explain(error: Exception, reported: str | None, gpus_were_busy: bool) -> StartFailure:
    """`reported` is what a child process logged, in which case `error` is only vLLM's wrapper."""
    cause = reported or describe(error)
    if "Failed to infer device type" in cause and not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return StartFailure("this build of vLLM needs a GPU, and the worker has none", fatal=True)
    if "NVIDIA driver on your system is too old" in cause:
        return StartFailure(f"vLLM's usual GPU build needs NVIDIA driver 580 or later: {cause}", fatal=True)
    if free := _FREE_MEMORY.search(cause):  # fatal where even an empty GPU has less than was asked for
        return StartFailure(cause, fatal=float(free[1]) > 0.98 * float(free[2]))
    if _PASSING.search(cause):
        return StartFailure(cause, fatal=False)
    if _TOO_BIG.search(cause):
        if gpus_were_busy or gpus_are_busy(wait=_RELEASE_SECONDS):
            return StartFailure(f"{_GPU_IS_HELD}: {cause}", fatal=False)
        return StartFailure(f"the model does not fit: {cause}", fatal=True)
    return StartFailure(cause, fatal=bool(_LASTING.search(cause)))


def is_from_outside(cause: str) -> bool:
    """Whether the network or another process made a start fail, and nothing that the worker did."""
    return bool(_PASSING.search(cause) or _FREE_MEMORY.search(cause)) or _GPU_IS_HELD in cause


def gpus_are_busy(wait: float = 0) -> bool:
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    deadline = time.monotonic() + wait
    try:
        while any(_used_share(gpu) > _BUSY_SHARE for gpu in gpus):
            if time.monotonic() >= deadline:
                return True
            time.sleep(0.25)
    except pynvml.NVMLError:
        return True  # unknown, and trying again is the cheaper mistake
    return False


def _used_share(gpu: str) -> float:
    pynvml.nvmlInit()
    if gpu.isdigit():
        handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
    else:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return float(memory.used / memory.total)
