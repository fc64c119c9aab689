"""Ctrl-C and `sys.exit` in the blocking client. Most cases are processes, since a failure is often a hang."""

import asyncio
import signal
import subprocess
import sys
import threading

import pytest

from stokehold.bulk.interrupts import blocking_to_the_end
from tests.queue import interrupted_app
from tests.support import PATIENCE


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("call", ["submit", "result", "stream", "map"])
def test_ctrl_c_at_any_point_of_a_call_prints_nothing_and_leaves_the_client_working(fleet, call):
    ran = python(interrupted_app.__file__, fleet.redis_url, call)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert int(ran.stdout) > 10


def test_ctrl_c_at_any_point_of_the_first_call_leaves_the_client_working(fleet):
    ran = python(interrupted_app.__file__, fleet.redis_url, "first")
    assert ran.returncode == 0, ran.stderr  # asyncio itself complains of a loop that it half made
    assert int(ran.stdout) > 10


def test_ctrl_c_cancels_a_run_and_waits_for_it_to_clean_up():
    cleaned = []

    async def run():
        try:
            await asyncio.sleep(0.1)  # until the caller waits
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            await asyncio.sleep(0.1)
            cleaned.append(True)

    with pytest.raises(KeyboardInterrupt):
        blocking_to_the_end(run)
    assert cleaned


def test_sys_exit_in_on_progress_ends_the_program(fleet, tmp_path):
    program = """
import sys
from stokehold import Client

with Client(sys.argv[1]) as client:
    client.run(["one"], sys.argv[2], model="slow", task="generate", on_progress=lambda _: sys.exit(7))
"""
    ran = python("-c", program, fleet.redis_url, tmp_path / "out")
    assert (ran.returncode, ran.stderr) == (7, "")
