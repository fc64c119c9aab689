"""Has the engine's process import vLLM and open its GPU while the worker imports vLLM too, not after it.

The process is spawned first, and waits. When vLLM comes to spawn its own, this one gets that work instead.
"""

import gc
import importlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from types import SimpleNamespace
from typing import Any

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.speedups import speedups

logger = logging.getLogger(__name__)

_SWITCH = "STOKEHOLD_EARLY_IMPORT"
_NAME = "the early import"
_NEEDING_A_LATER_SPAWN = ("numa_bind", "mm_tensor_ipc")
_READ_ON_IMPORT = "VLLM_USE_BREAKABLE_CUDAGRAPH"  # which vLLM sets for a few models
_LOADED_BY_AN_ENGINE = (
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.model_loader",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.attention.backends.flash_attn",
)


def is_wanted(model: ModelSettings) -> bool:
    """By default, for an engine on one GPU."""
    if _NAME in speedups.withheld or any(map(model.engine.get, _NEEDING_A_LATER_SPAWN)):
        return False
    if chosen := os.environ.get(_SWITCH):
        return chosen == "1"
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return bool(gpus) and "," not in gpus


@contextmanager
def waiting_process(model: ModelSettings, architecture: str) -> Iterator[Callable[[], None]]:
    """Enter it before vLLM is imported here, and call what it gives after that."""
    theirs, ours = Pipe(duplex=False)
    process: Any = SpawnProcess(target=_prepare_and_work, args=(theirs, architecture), name="EngineCore")
    with theirs:
        process.start()
    if not model.drain_seconds:
        process.terminate = process.kill  # vLLM takes seconds to tidy up what the process's end frees anyway
    try:
        yield partial(_hand_to_vllm, process, ours, os.environ.get(_READ_ON_IMPORT))
    finally:
        process.kill()
        process.join()
        ours.close()


def _hand_to_vllm(process: Any, work: Connection, variable_at_spawn: str | None) -> None:
    from vllm.platforms import current_platform
    from vllm.v1.engine import utils

    module: Any = utils
    usual_context = module.get_mp_context

    def adopt(**arguments: Any) -> Any:
        module.get_mp_context = usual_context
        # A CPU build on a machine with a GPU needs libraries that only a new process can preload.
        is_fit = current_platform.is_cuda() or os.environ.get(_SWITCH)
        if not is_fit or os.environ.get(_READ_ON_IMPORT) != variable_at_spawn:
            process.kill()
            return usual_context().Process(**arguments)
        speedups.begin(_NAME)
        logger.info("the engine runs in the process that imported vLLM early")
        process.start = lambda: work.send((dict(os.environ), arguments["target"], arguments["kwargs"]))
        return process

    module.get_mp_context = lambda: SimpleNamespace(Process=adopt)


def _prepare_and_work(work: Connection, architecture: str) -> None:
    gc.disable()  # imports make millions of lasting objects, and hardly any garbage
    for _ in _prepare(architecture):
        if work.poll():
            break
    gc.freeze()  # vLLM collects many times while it loads a model, and would walk them all each time
    gc.enable()
    variables, target, arguments = work.recv()
    os.environ.update(variables)
    target(**arguments)


def _prepare(architecture: str) -> Iterator[object]:
    """A step at a time, the surest to be needed first."""
    importlib.import_module("vllm.v1.engine.core")  # before torch, for which it sets variables
    import torch
    from vllm.model_executor.models import ModelRegistry
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if current_platform.is_cuda():
        with suppress(RuntimeError):  # vLLM meets the fault again, and says what it is
            yield torch.cuda.mem_get_info()
    for module in _LOADED_BY_AN_ENGINE:
        with suppress(ImportError):
            yield importlib.import_module(module)
    with suppress(ImportError, KeyError):
        yield ModelRegistry.models[architecture].load_model_cls()
