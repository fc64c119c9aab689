"""One worker's process: the engine's loop on a thread, and Celery's consumer on the main thread."""

import asyncio
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import Engine, StartFailure
from stokehold_worker.intake import Worker
from stokehold_worker.supervisor.protocol import REPORT_SECONDS, Assignment, Report

T = TypeVar("T")

logger = logging.getLogger("stokehold_worker.supervisor.child")

_CLOSE_SECONDS = 5
_WATCH_SECONDS = 0.01
# Standard input is a pipe that closes when the supervisor dies. A process apart from this one waits for
# that and kills the whole group, so it happens even if this one is frozen or was killed first.
_GUARD = "trap '' HUP INT TERM; read -r _; kill -s KILL 0"


class Child:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._lines = channel, channel.makefile("r", encoding="utf-8")
        self._assignment = Assignment.model_validate_json(self._lines.readline())
        self._report, self._sending = Report(), threading.Lock()
        self._loop = uvloop.new_event_loop()
        self._engine: Engine
        self._worker: Worker | None = None
        self._expecting = threading.Event()  # a change is near that no thread announces

    def run(self) -> int:
        task = self._assignment
        logging.basicConfig(level=logging.INFO)
        for target in (self._loop.run_forever, self._beat):
            threading.Thread(target=target, daemon=True).start()
        try:
            self._engine = self._on_loop(start_engine(task.model))
        except StartFailure as failure:
            self._say(failure=str(failure), fatal=failure.fatal)
            return 1
        except Exception as error:
            logger.exception("the engine did not start")
            self._say(failure=f"{type(error).__name__}: {error}", fatal=isinstance(error, ImportError))
            return 1
        worker = Worker(task.name, task.redis_url, task.model, self._engine, self._loop, paused=task.paused)
        self._worker = worker
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: self._drain(worker))
        threading.Thread(target=self._obey, args=[worker], daemon=True).start()
        self._say(engine=self._engine.info, progress=None)
        self._expecting.set()
        if death := worker.run():
            self._say(failure=death)
            return 1
        with suppress(TimeoutError):
            self._on_loop(self._engine.close(), _CLOSE_SECONDS)
        return 0

    def _drain(self, worker: Worker) -> None:
        self._report.draining = True
        worker.drain()

    def _obey(self, worker: Worker) -> None:
        for line in self._lines:
            try:
                match line.strip():
                    case "pause":
                        worker.pause()
                    case "resume":
                        worker.resume()
                    case "sleep":
                        self._on_loop(self._engine.sleep())
                    case "wake":
                        self._on_loop(self._engine.wake())
            except NotImplementedError:
                self._report.can_sleep = False
            except Exception as error:
                self._say(failure=f"the engine failed to {line.strip()}: {error}")
                os._exit(1)  # it holds no job, and nobody knows how much memory
            self._say(obeyed=self._report.obeyed + 1)
            self._expecting.set()

    def _beat(self) -> None:
        while True:
            self._say()
            self._expecting.wait(REPORT_SECONDS)
            self._expecting.clear()
            if self._worker and not self._report.connected:
                time.sleep(_WATCH_SECONDS * 5)
                self._expecting.set()

    def _say(self, **changes: Any) -> None:
        with self._sending:
            if worker := self._worker:
                changes |= {
                    "connected": math.isfinite(worker.last_cycle),
                    "stuck_seconds": time.monotonic() - worker.last_tick,
                    "idle": worker.idle.is_set(),
                }
            for name, value in changes.items():
                setattr(self._report, name, value)
            self._channel.sendall(self._report.model_dump_json().encode() + b"\n")

    def _on_loop(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(timeout)


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    subprocess.Popen(["/bin/sh", "-c", _GUARD])
    code = 1
    try:
        code = Child(channel).run()
    except Exception:
        logger.exception("the worker stopped on an error")
    os._exit(code)  # a dead engine's threads would hold up an ordinary exit


if __name__ == "__main__":
    main()
