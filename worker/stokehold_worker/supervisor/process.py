"""The supervisor's handle on one child process and all that it starts."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

import psutil

from stokehold_worker.supervisor.protocol import Assignment, Command, Report

_MAX_REPORT_BYTES = 2**26
_GONE_SECONDS = 30  # a killed process can sit in a GPU driver's call for a while


class ChildProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        lifeline: int,
        on_report: Callable[[], None],
    ) -> None:
        self.pid = process.pid
        self.report = Report()
        self.reports = 0
        self._process, self._lifeline, self._on_report = process, lifeline, on_report
        self._reader, self._writer = streams
        self._commands = 0
        self._listening = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls, task: Assignment, env: Mapping[str, str], on_report: Callable[[], None]) -> Self:
        ours, theirs = socket.socketpair()
        watched, lifeline = os.pipe()
        with theirs, open(watched) as stdin:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "stokehold_worker.supervisor.child", str(theirs.fileno()), task.name),
                stdin=stdin,
                pass_fds=[theirs.fileno()],
                env=env,
                process_group=0,
            )
        streams = await asyncio.open_connection(sock=ours, limit=_MAX_REPORT_BYTES)
        streams[1].write(task.model_dump_json().encode() + b"\n")  # not in `ps`, for it holds a password
        return cls(process, streams, lifeline, on_report)

    @property
    def obeyed(self) -> bool:
        return self.report.obeyed == self._commands

    def send(self, command: Command) -> None:
        self._commands += 1
        self._writer.write(f"{command}\n".encode())

    def terminate(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def ended(self) -> int:
        """Its exit code, once none of its process group is left."""
        code = await self._process.wait()
        self.kill()
        os.close(self._lifeline)
        with suppress(TimeoutError):
            async with asyncio.timeout(_GONE_SECONDS):
                await self._listening
                while _group_lives(self.pid):
                    await asyncio.sleep(0.02)
        self._writer.close()
        return code

    async def _listen(self) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                self.report = Report.model_validate_json(await self._reader.readuntil())
                self.reports += 1
                self._on_report()


def _group_lives(group: int) -> bool:
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.Error):
            if os.getpgid(pid) == group:
                process = psutil.Process(pid)
                # A process shows as a zombie while its other threads still free its memory.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    return True
    return False
