"""Slow or risky work on many cores: a thread for each core, and a child process for each thread.

This file is also the children's program. To start quickly, it imports nothing of Stokehold's.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import orjson

_T = TypeVar("_T")
_U = TypeVar("_U")

_MOST_THREADS = 16
_AHEAD_PER_THREAD = 4  # so that one slow item does not leave the other threads idle


def map_ahead(work: Callable[[_T], _U], items: Iterable[_T]) -> Iterator[_U]:
    """As `map`, with a bounded number of results made ahead."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, "stokehold-read-ahead")
    pending: deque[Future[_U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads * _AHEAD_PER_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class ChildEnded(Exception):
    """Its argument is the exit code, which is -SIGALRM if the call ran out of time."""


class Children(threading.local):
    """Calls `function(content, **settings, **arguments)` in a process that ends with the calling thread.

    The process loads only the function's own module. A limit of 0 is no limit.
    """

    def __init__(
        self, function: Callable[..., Any], seconds: int = 0, memory_bytes: int = 0, **settings: Any
    ) -> None:
        self.seconds, self.memory_bytes = seconds, memory_bytes
        path, name = function.__code__.co_filename, function.__name__
        self._greeting = orjson.dumps([path, name, seconds, memory_bytes, settings])
        self._child: _Child | None = None

    def call(self, content: bytes, **arguments: Any) -> Any:
        messages = [orjson.dumps(arguments), content]
        if self._child is None or self._child.process.poll() is not None:
            self._child, messages = _Child(), [self._greeting, *messages]
        try:
            for message in messages:
                self._child.connection.send_bytes(message)
            return orjson.loads(self._child.connection.recv_bytes())
        except (EOFError, OSError):
            raise ChildEnded(self._child.process.wait()) from None


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # the Ctrl-C that stops a run must not pass for a file's fault
            )
        weakref.finalize(self, _end, self.process)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _serve(connection: Connection) -> None:
    path, name, seconds, memory_bytes, settings = json.loads(connection.recv_bytes())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory_bytes and sys.platform == "linux":
        with suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    # With no handler, the alarm ends the process even inside native code, and even if the run has gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    spec = spec_from_file_location("served", path)
    assert spec and spec.loader
    module = sys.modules["served"] = module_from_spec(spec)
    spec.loader.exec_module(module)
    while True:  # until the run closes its end
        arguments, content = json.loads(connection.recv_bytes()), connection.recv_bytes()
        signal.alarm(seconds)
        reply = getattr(module, name)(content, **settings, **arguments)
        signal.alarm(0)
        connection.send_bytes(json.dumps(reply, ensure_ascii=False).encode(errors="replace"))
        del content, reply


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
