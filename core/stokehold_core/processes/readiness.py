"""How a parent tells that the supervisor or server that it started is ready."""

import socket
from collections.abc import Iterable
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from stokehold_core.jobs.status import ModelStatus, WorkerStatus


def worker_name(model: str, replica: int, supervisor_pid: int) -> str:
    return f"{model}.{replica}{_name_suffix(supervisor_pid)}"


def workers_of(supervisor_pid: int, models: Iterable[ModelStatus]) -> list[WorkerStatus]:
    suffix = _name_suffix(supervisor_pid)
    return [worker for model in models for worker in model.workers if worker.name.endswith(suffix)]


def _name_suffix(supervisor_pid: int) -> str:
    return f".{supervisor_pid}@{socket.gethostname()}"


def answers_http(host: str, port: int) -> bool:
    """Any answer will do. An open port would not: it is bound before the server has started."""
    try:
        with closing(HTTPConnection(host, port, timeout=1)) as connection:
            connection.request("OPTIONS", "/")
            connection.getresponse()
    except (OSError, HTTPException):
        return False
    return True
