import os
import signal
from contextlib import contextmanager, suppress

import psutil

from benchmarks.chaos.fleet import is_alive
from stokehold.background import blocking
from stokehold.direct import RedisSession
from stokehold.local import survey
from tests.support import PATIENCE, eventually, runs

LEASE = 3  # seconds: short, but a live worker on a loaded machine still renews it in time


def running_on(run_log, job_id, attempt=1):
    """Wait for this run of the job to start, and return its process."""
    return eventually(lambda: runs(run_log, job_id)[attempt - 1 :])[0].pid


def kill_with_its_workers(supervisor):
    family = psutil.Process(supervisor.process.pid).children(recursive=True)
    supervisor.process.kill()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not any(map(is_alive, family)))


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def read(events):
    """The text that a reader is left with, and the number of resets that it met."""
    text, resets = "", 0
    for event in events:
        text, resets = ("", resets + 1) if event.type == "reset" else (text + event.text, resets)
    return text, resets


def words(result):
    """A signed answer without its signatures."""
    text = result["text"] if isinstance(result, dict) else result.text
    return " ".join(word.partition("~")[0] for word in text.split())


def answer(job):
    return words(job.result(PATIENCE))


def restarts(url, model="chat"):
    return sum(worker.restarts for worker in survey(url)[model].workers)


def in_session(url, call):
    async def run():
        async with RedisSession(url) as session:
            return await call(session)

    return blocking(run)
