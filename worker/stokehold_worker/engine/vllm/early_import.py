"""Has the engine's process import vLLM while the worker does, and not after it.

Python's fork server imports vLLM and touches no GPU. The engine's process is then forked from that server,
which is safe where a fork of the worker, with its threads, is not.
"""

import os
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import Any


class _Process(ForkServerProcess):
    """It gets the worker's variables as they are at its start, as a spawned process would."""

    def start(self) -> None:
        self._variables = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.update(self._variables)
        super().run()


class _Context(ForkServerContext):
    Process = _Process


def is_wanted() -> bool:
    return os.environ.get("STOKEHOLD_EARLY_IMPORT") == "1"


def begin() -> None:
    """Returns at once. Call it before vLLM is imported here."""
    main = sys.modules["__main__"].__spec__  # a forked process imports it again
    forkserver.set_forkserver_preload([*([main.name] if main else []), f"{__package__}.fork_server"])
    forkserver.ensure_running()


def hand_to_vllm() -> None:
    from vllm.v1.engine import utils

    module: Any = utils
    module.get_mp_context = _Context
