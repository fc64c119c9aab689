"""One worker's process: the engine's loop on a thread, and Celery's consumer on the main thread."""

import asyncio
import importlib
import json
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop

from stokehold_core.jobs.status import EngineInfo
from stokehold_core.logs import configure_logging
from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import Engine, StartFailure
from stokehold_worker.engine.speedups import speedups
from stokehold_worker.supervisor.protocol import (
    CLOSE_SECONDS,
    REPORT_SECONDS,
    SEND_METRICS,
    Assignment,
    Report,
)

if TYPE_CHECKING:
    from stokehold_worker.celery.app import Worker

T = TypeVar("T")

logger = logging.getLogger("stokehold_worker.supervisor.child")


class Child:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._lines = channel, channel.makefile("r", encoding="utf-8")
        self._assignment = Assignment.model_validate_json(self._lines.readline())
        self._report, self._sending = Report(), threading.Lock()
        self._loop = uvloop.new_event_loop()
        self._worker: Worker | None = None

    def run(self) -> int:
        assignment = self._assignment
        configure_logging(worker=assignment.name)
        _in_thread(self._loop.run_forever)
        _in_thread(self._send_heartbeats)
        speedups.withheld = assignment.withheld
        speedups.on_begin = self._on_speedup
        try:
            for module in assignment.model.imports:
                importlib.import_module(module)
            engine = self._on_loop(start_engine(assignment.model))
        except StartFailure as failure:
            if failure.fatal and failure.__cause__ is None:  # a check of ours has refused the settings
                self._report.speedups = ()
            self._send_report(failure=str(failure), fatal=failure.fatal)
            return 1
        except Exception as error:
            logger.exception("the engine did not start")
            self._send_report(
                failure=f"{type(error).__name__}: {error}", fatal=isinstance(error, ImportError)
            )
            return 1
        configure_logging(worker=assignment.name)  # vLLM's imports change the root logger
        from stokehold_worker.celery.app import Worker  # here, since the engine's process imports this module

        worker = Worker(
            assignment.name,
            assignment.redis_url,
            assignment.model,
            engine,
            self._loop,
            paused=assignment.paused,
        )
        self._worker = worker
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: worker.drain())
        self._send_report(engine=self._info_of(engine))
        _in_thread(self._listen, worker, engine)
        _in_thread(self._announce_connection, worker)
        if death := worker.run():
            self._send_report(failure=death)
            return 1
        self._worker = None
        self._send_report(draining=True)
        with suppress(TimeoutError):
            self._on_loop(engine.close(), CLOSE_SECONDS)
        return 0

    def _on_speedup(self, name: str) -> None:
        """By now vLLM is imported, and this process is about to wait for the engine's."""
        self._send_report(speedups=(*self._report.speedups, name))
        _in_thread(importlib.import_module, "stokehold_worker.celery.app")

    def _listen(self, worker: "Worker", engine: Engine) -> None:
        for command in map(str.strip, self._lines):
            if command == SEND_METRICS:
                _in_thread(self._send_metrics)
            else:
                _in_thread(self._carry_out, command, worker, engine)

    def _carry_out(self, line: str, worker: "Worker", engine: Engine) -> None:
        command, _, argument = line.partition(":")
        try:
            match command:
                case "pause":
                    worker.pause()
                    worker.idle.wait()
                case "resume":
                    worker.resume()
                case "sleep":
                    self._on_loop(engine.sleep())
                case "wake":
                    self._on_loop(engine.wake())
                case "load adapters":
                    self._load_adapters(engine, json.loads(argument))
        except NotImplementedError:
            self._report.can_sleep = False
        except Exception as error:
            self._send_report(failure=f"the engine failed to {command}: {error}")
            os._exit(1)  # it holds no job, and only an exit is sure to free its GPU memory
        self._send_report(obeyed=self._report.obeyed + 1)

    def _load_adapters(self, engine: Engine, loras: dict[str, str]) -> None:
        try:
            self._on_loop(asyncio.wait_for(engine.set_adapters(loras), self._assignment.model.start_seconds))
        except Exception as error:
            self._send_report(refusal=str(error) or type(error).__name__)
        else:
            self._send_report(refusal=None, engine=self._info_of(engine))

    def _info_of(self, engine: Engine) -> EngineInfo:
        return engine.info.model_copy(update={"slots": self._assignment.model.slots or engine.info.slots})

    def _send_metrics(self) -> None:
        import prometheus_client  # imported after vLLM, which may put it in multiprocess mode

        self._send_report(metrics=prometheus_client.generate_latest().decode())

    def _announce_connection(self, worker: "Worker") -> None:
        while not math.isfinite(worker.last_cycle):
            time.sleep(0.02)
        self._send_report(connected=True)

    def _send_heartbeats(self) -> None:
        while True:
            self._send_report()
            time.sleep(REPORT_SECONDS)

    def _send_report(self, **changes: Any) -> None:
        with self._sending:
            if worker := self._worker:
                self._report.stuck_seconds = time.monotonic() - worker.last_tick
                self._report.running = worker.running
                self._report.draining, self._report.consuming = worker.draining, worker.consuming
            for name, value in changes.items():
                setattr(self._report, name, value)
            self._channel.sendall(self._report.model_dump_json().encode() + b"\n")
            self._report.metrics = None

    def _on_loop(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(timeout)


def _in_thread(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    code = 1
    try:
        code = Child(channel).run()
    except Exception:
        logger.exception("the worker stopped on an error")
    finally:
        os._exit(code)  # a dead engine's threads would hold up an ordinary exit


if __name__ == "__main__":
    main()
