"""Finding a supervisor's processes and statuses from outside."""

from contextlib import suppress

import psutil

from stokehold.local import survey
from tests.support import eventually


def worker_process(supervisor, model, replica=0, other_than=None):
    def find():
        for child in psutil.Process(supervisor.process.pid).children():
            with suppress(psutil.Error, IndexError):
                if child != other_than and child.cmdline()[-1].startswith(f"{model}.{replica}."):
                    return child
        return None

    return eventually(find)


def descendants(supervisor):
    return psutil.Process(supervisor.process.pid).children(recursive=True)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def workers(supervisor, model):
    status = survey(supervisor.redis_url).get(model)
    return status.workers if status else []


def worker_when(supervisor, model, condition):
    return eventually(lambda: next(filter(condition, workers(supervisor, model)), None))


def running(job):
    eventually(lambda: job.status().state == "running")
    return job
