"""Carries exceptions out of vLLM's child processes, which log their cause and then only exit.

Each of them configures its logging from the file that VLLM_LOGGING_CONFIG_PATH names. Ours adds
a handler that appends to a file which the worker holds open.
"""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from stokehold_worker.engine.vllm.failures import describe

_CONFIG_VARIABLE = "VLLM_LOGGING_CONFIG_PATH"
_FATAL = ("failed to start", "fatal error", "hit an exception", "output_handler failed")
_WRAPPERS = ("See root cause", "See stack trace", "EngineDeadError")


class FatalErrors(logging.Handler):
    def __init__(self, filename: str) -> None:
        super().__init__()
        self._descriptor = os.open(filename, os.O_WRONLY | os.O_APPEND)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error and any(phrase in str(record.msg) for phrase in _FATAL):
            os.write(self._descriptor, f"{describe(error)}\n".encode(errors="replace"))


class ErrorLog:
    def __enter__(self) -> Self:
        self._descriptor, self._path = tempfile.mkstemp(prefix="stokehold-errors-")
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False
        os.close(self._descriptor)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Processes that import vLLM inside this block report here. No file outlasts it."""
        own = os.environ.get(_CONFIG_VARIABLE)
        try:
            config = json.loads(Path(own).read_bytes()) if own else _console()
            config.setdefault("handlers", {})["fatal"] = {
                "class": f"{__name__}.{FatalErrors.__name__}",
                "filename": self._path,
                "level": "ERROR",
            }
            config.setdefault("loggers", {}).setdefault("vllm", {}).setdefault("handlers", []).append("fatal")
            with tempfile.NamedTemporaryFile("w", prefix="stokehold-logging-", suffix=".json") as file:
                json.dump(config, file)
                file.flush()
                os.environ.update({_CONFIG_VARIABLE: file.name, "VLLM_CONFIGURE_LOGGING": "1"})
                yield
        finally:
            os.environ[_CONFIG_VARIABLE] = own or ""
            os.unlink(self._path)

    def first(self) -> str | None:
        """The first real cause. Those after it are its echoes in the other processes."""
        text = os.pread(self._descriptor, 2**16, 0).decode(errors="replace") if self._open else ""
        return next((line for line in text.splitlines() if not any(w in line for w in _WRAPPERS)), None)


def _console() -> dict[str, Any]:
    """vLLM's own default, which cannot be imported without being applied."""
    level = os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()
    stream = os.environ.get("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"vllm": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
        "handlers": {"vllm": {"class": "logging.StreamHandler", "formatter": "vllm", "stream": stream}},
        "loggers": {"vllm": {"handlers": ["vllm"], "level": level, "propagate": False}},
    }
