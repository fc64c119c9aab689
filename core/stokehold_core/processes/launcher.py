"""Starts child processes that never outlive their parent, even when it ends by kill -9."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Self

from stokehold_core.jobs.errors import Unavailable

POLL_SECONDS = 0.03  # while a process starts

# The read returns when the pipe's other end closes, which the kernel does for a dead process.
_GUARD = "trap '' HUP INT TERM; read -r _; kill -s {signal} 0"
_STDERR = 2
_LOG_LINES_SHOWN = 30


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def python_module(module: str, *arguments: str) -> list[str]:
    """-P keeps files in the working folder from being imported in place of libraries."""
    return [sys.executable, "-P", "-m", module, *arguments]


class ProcessGroup:
    """A new process group, whose members all get `orphan_signal` if this process dies.

    A small shell leads the group and sends the signal, so it is sent even if the members are frozen.
    """

    def __init__(self, orphan_signal: signal.Signals) -> None:
        command = ["/bin/sh", "-c", _GUARD.format(signal=orphan_signal.name.removeprefix("SIG"))]
        read_end, self._write_end = os.pipe()
        with open(read_end) as pipe:
            self._guard = subprocess.Popen(
                command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
            )
        self.id = self._guard.pid

    def close(self) -> None:
        """Kill all that is left in the group."""
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, signal.SIGKILL)
            self._guard.wait()
            os.close(self._write_end)


class ChildProcess:
    """A command in a process group of its own. Ctrl-C does not reach it, so its parent can stop it in order.

    `env` is added to this process's environment. Its output goes to `log_file`, or else to our stderr.
    """

    process: subprocess.Popen[bytes]  # the latest one
    orphan_signal = signal.SIGTERM
    stop_seconds: float | None = None  # how long `stop` waits before it kills; by default, for ever

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        log_file: Path | None = None,
    ) -> None:
        self.name, self.log_file = name, log_file
        self._command, self._env, self._cwd = command, env or {}, cwd
        self.group: ProcessGroup | None = None  # once it has been started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def spawn(self, *, stdin: bytes = b"", pass_fds: Sequence[int] = ()) -> None:
        """Start it, or start it again after it has ended."""
        if self.group:
            self.group.close()
        elif self.log_file and self.log_file.exists():
            self.log_file.replace(self.log_file.with_suffix(".previous.log"))
        group = ProcessGroup(self.orphan_signal)
        try:
            with self.log_file.open("ab") if self.log_file else nullcontext(_STDERR) as log:
                self.process = subprocess.Popen(
                    self._command,
                    env={**os.environ, **self._env},
                    cwd=self._cwd,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=pass_fds,
                    process_group=group.id,
                )
        except BaseException:
            group.close()
            raise
        self.group = group
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(stdin)

    def is_running(self) -> bool:
        return self.group is not None and self.process.poll() is None

    def is_ready(self) -> bool:
        return self.is_running()

    def wait_until_ready(self, timeout: float = 600) -> Self:
        give_up = time.monotonic() + timeout
        while not self.is_ready():
            if not self.is_running() or time.monotonic() > give_up:
                self.stop()
                raise Unavailable(f"the {self.name} did not start: {self.last_words()}")
            time.sleep(POLL_SECONDS)
        return self

    def stop(self) -> None:
        """Ask it to end, wait until it has, and kill whatever it left behind."""
        if self.group:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(self.stop_seconds)
            self.group.close()
            self.process.wait()

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file else ""

    def last_words(self) -> str:
        """The error that a Stokehold command ended with, or else the end of the log."""
        if not self.log_file:
            return "its log is above"
        lines = self.log().splitlines()[-_LOG_LINES_SHOWN:]
        if lines and lines[-1].startswith("stokehold: "):
            return lines[-1].removeprefix("stokehold: ")
        return "\n".join([f"{self.log_file} ends with", *lines])
