"""Has the engine's process import vLLM while the worker does, and not after it.

Python's fork server imports vLLM and touches no GPU. The engine's process is then forked from that server,
which is safe where a fork of the worker, with its threads, is not.
"""

import os
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import Any

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.speedups import speedups

_SWITCH = "STOKEHOLD_EARLY_IMPORT"
_NAME = "the early import"


class _Process(ForkServerProcess):
    """It gets the worker's variables as they are at its start, as a spawned process would."""

    def start(self) -> None:
        speedups.begin(_NAME)
        self._variables = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.update(self._variables)
        super().run()


class _Context(ForkServerContext):
    Process = _Process


def is_wanted(model: ModelSettings) -> bool:
    """By default, for an engine on one GPU. vLLM can bind only a spawned process to a NUMA node."""
    if _NAME in speedups.withheld:
        return False
    if chosen := os.environ.get(_SWITCH):
        return chosen == "1"
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return bool(gpus) and "," not in gpus and not model.engine.get("numa_bind")


def begin() -> None:
    """Returns at once. Call it before vLLM is imported here."""
    main = sys.modules["__main__"].__spec__  # a forked process imports it again
    forkserver.set_forkserver_preload([*([main.name] if main else []), f"{__package__}.fork_server"])
    forkserver.ensure_running()


def hand_to_vllm() -> None:
    from vllm.platforms import current_platform
    from vllm.utils.platform_utils import cuda_is_initialized
    from vllm.v1.engine import utils

    if cuda_is_initialized():  # by an import, so in the server too, and a fork could not use the GPU
        return
    if not (current_platform.is_cuda() or os.environ.get(_SWITCH)):  # a CPU build, on a machine with a GPU
        return
    module: Any = utils
    module.get_mp_context = _Context
