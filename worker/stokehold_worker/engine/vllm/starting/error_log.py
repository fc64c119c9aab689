"""Carries exceptions out of vLLM's child processes, which log their cause and then only exit.

Each of them configures its logging from the file that VLLM_LOGGING_CONFIG_PATH names. Ours adds
a handler that appends to a file which the worker reads.
"""

import json
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from stokehold_core.logs import configure_logging
from stokehold_worker.engine.vllm.starting.failures import describe

_CONFIG_VARIABLE = "VLLM_LOGGING_CONFIG_PATH"
_FATAL = ("failed to start", "fatal error", "hit an exception", "output_handler failed")
_WRAPPERS = ("See root cause", "See stack trace", "EngineDeadError")


class FatalErrors(logging.Handler):
    def __init__(self, filename: str) -> None:
        super().__init__()
        self._filename = filename

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error and any(phrase in str(record.msg) for phrase in _FATAL):
            with suppress(OSError), open(self._filename, "a", errors="replace") as file:
                file.write(f"{describe(error)}\n")


class ErrorLog:
    """Processes that import vLLM while this is open report to it."""

    def __enter__(self) -> Self:
        self._own = os.environ.get(_CONFIG_VARIABLE, "")
        config = json.loads(Path(self._own).read_bytes()) if self._own else _default_config()
        self._folder = tempfile.TemporaryDirectory(prefix="stokehold-")
        self._errors = Path(self._folder.name, "errors")
        config.setdefault("handlers", {})["fatal"] = {
            "class": f"{__name__}.{FatalErrors.__name__}",
            "filename": str(self._errors),
            "level": "ERROR",
        }
        config.setdefault("loggers", {}).setdefault("vllm", {}).setdefault("handlers", []).append("fatal")
        file = Path(self._folder.name, "logging.json")
        file.write_text(json.dumps(config))
        os.environ.update({_CONFIG_VARIABLE: str(file), "VLLM_CONFIGURE_LOGGING": "1"})
        return self

    def __exit__(self, *_: object) -> None:
        os.environ[_CONFIG_VARIABLE] = self._own
        self._folder.cleanup()

    def first(self) -> str | None:
        """The first real cause. Those after it are its echoes in the other processes."""
        try:
            lines = self._errors.read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return None
        return next((line for line in lines if not any(wrapper in line for wrapper in _WRAPPERS)), None)


def console() -> logging.Handler:
    """Writes in the worker's own format, and past the prefix that vLLM adds to a child's stderr."""
    if not logging.root.handlers:  # a child, in which only vLLM has something to say
        configure_logging()
        logging.root.setLevel(max(logging.root.level, logging.WARNING))
    handler = logging.StreamHandler(open(2, "w", closefd=False, errors="replace"))  # noqa: SIM115
    handler.setFormatter(logging.root.handlers[0].formatter)
    return handler


def _default_config() -> dict[str, Any]:
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").upper() or max(logging.root.level, logging.INFO)
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"console": {"()": f"{__name__}.{console.__name__}"}},
        "loggers": {"vllm": {"handlers": ["console"], "level": level, "propagate": False}},
    }
