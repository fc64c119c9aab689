"""A vLLM worker extension whose engine is killed just after its load, if the file in DEATH_TICKET exists."""

import os
import signal
from pathlib import Path

from vllm.v1.engine.core import EngineCore


class Extension:
    pass


if (ticket := Path(os.environ["DEATH_TICKET"])).exists():
    ticket.unlink()
    EngineCore.get_supported_tasks = lambda _: os.kill(os.getpid(), signal.SIGKILL)
