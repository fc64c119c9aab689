"""This machine's GPUs and its vLLM."""

import os
from collections.abc import Iterator

import pynvml

from stokehold_cli.doctor import Finding
from stokehold_core import extras
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.vllm.releases import TESTED_NAMES, check_release
from stokehold_worker.supervisor.layout.gpus import Gpu


def check_gpus(visible: list[Gpu], installed: list[Gpu]) -> Iterator[Finding]:
    if installed and not visible:
        hidden_by = f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r}"
        yield Finding("warning", "GPUs", f"{hidden_by} hides all {len(installed)}: unset it to use them")
    elif not visible:
        yield Finding("ok", "GPUs", "no NVIDIA GPU is visible, so models would run on the CPU")
    for gpu in visible:
        free = f"{(gpu.memory - gpu.used) / 2**30:.1f} of {gpu.memory / 2**30:.1f} GiB are free"
        if not gpu.is_free:
            advice = "unless this fleet is what uses it, stop that program or lower gpu_memory_utilization"
            yield Finding("warning", f"GPU {gpu.id}", f"only {free}: {advice}")
        else:
            yield Finding("ok", f"GPU {gpu.id}", free if gpu.memory else "its memory is not known")


def check_vllm(gpus: list[Gpu]) -> Finding:
    """It imports vLLM, which takes some seconds, since a broken install shows only then."""
    if hint := extras.missing("vllm"):
        return Finding("problem", "vLLM", hint)
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for the findings
    try:
        import vllm

        name, warning = vllm.__version__, check_release(vllm)
        from torch.version import cuda
        from vllm.platforms import current_platform
    except StartFailure as failure:
        return Finding("problem", "vLLM", str(failure).removeprefix("vLLM "))
    except Exception as error:
        return Finding("problem", "vLLM", f"it cannot be imported ({error}): install {TESTED_NAMES} again")
    if mismatch := _mismatch(current_platform.device_type, cuda, gpus):
        return Finding("problem", "vLLM", f"{name} {mismatch}")
    if warning:
        return Finding("warning", "vLLM", warning.removeprefix("vLLM "))
    return Finding("ok", "vLLM", f"{name}, for {current_platform.device_type}")


def _mismatch(device: str, built_for_cuda: str | None, gpus: list[Gpu]) -> str | None:
    if not device or (device == "cuda" and not gpus):
        return "finds no device that it was built for: install the NVIDIA driver, or vLLM's build for the CPU"
    if device == "cpu" and gpus:
        return "is built for the CPU: install its GPU build, or hide the GPUs with CUDA_VISIBLE_DEVICES=''"
    if device == "cuda" and built_for_cuda:
        needed, offered = int(built_for_cuda.partition(".")[0]), _drivers_cuda()
        if offered < needed:
            return f"needs CUDA {needed}, and the NVIDIA driver runs only CUDA {offered}: upgrade the driver"
    return None


def _drivers_cuda() -> int:
    """The major release. A driver runs the later minor ones too."""
    pynvml.nvmlInit()
    try:
        return int(pynvml.nvmlSystemGetCudaDriverVersion()) // 1000
    finally:
        pynvml.nvmlShutdown()
