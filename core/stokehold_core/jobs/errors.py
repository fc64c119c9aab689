"""Every error that a user can meet.

StokeholdError
├── InvalidRequest   the input, a parameter or a setting is wrong
├── UnknownModel
├── UnknownJob       never submitted, or its result has expired
├── QueueFull        not accepted; try later
├── AccessDenied     a gateway refuses this key, or this use of it
├── Unavailable      Redis or the gateway cannot be reached
├── StoreError       Redis answers, but a script or a command failed
├── JobFailed        also an InvalidRequest when the worker refused the input
├── JobCancelled
├── JobExpired       its deadline passed
├── ResultDropped    it was read once, and then Redis needed the room
└── ResultTimeout    the wait ended; the job goes on
"""

from typing import Literal

ErrorCode = Literal[
    "invalid_request", "engine_error", "engine_killer", "cancelled", "expired", "result_dropped"
]


class StokeholdError(Exception):
    """The base of every error that Stokehold raises."""


class InvalidRequest(StokeholdError, ValueError):
    """The input, a parameter or a setting is wrong. Trying again cannot help."""


class UnknownModel(StokeholdError):
    """No model of the fleet has this name or alias."""


class UnknownJob(StokeholdError):
    """The job was never submitted, or its result has expired."""


class QueueFull(StokeholdError):
    """The job was not accepted, because a backlog, rate or memory limit is reached."""

    retry_after: float = 0  # seconds, where a gateway's rate limit says


class AccessDenied(StokeholdError):
    """A gateway refuses this key, or this use of it."""


class Unavailable(StokeholdError):
    """Redis or the gateway cannot be reached, or refuses to serve."""


class StoreError(StokeholdError):
    """Redis answers, but a script or a command failed. This is no outage, and waiting will not help."""


class JobFailed(StokeholdError):
    """The job ended in an error. `code` names its kind."""

    def __init__(self, message: str, code: ErrorCode = "engine_error") -> None:
        super().__init__(message)
        self.code = code


class JobRefused(JobFailed, InvalidRequest):
    """Bad input that only the worker could see, such as a prompt longer than the model's context."""


class JobCancelled(StokeholdError):
    """The job was cancelled or revoked before it finished."""


class JobExpired(StokeholdError):
    """The job's deadline passed before it finished."""


class ResultDropped(StokeholdError):
    """The job succeeded. Its result had been read, and was dropped when Redis ran short of memory."""


class ResultTimeout(StokeholdError, TimeoutError):
    """The wait for a result ended. The job is not cancelled."""


JOB_ERRORS = (JobFailed, JobCancelled, JobExpired, ResultDropped)  # for a job that ended, and has no result


def error_for(code: ErrorCode, message: str) -> StokeholdError:
    """The exception that stands for a stored failure."""
    match code:
        case "cancelled":
            return JobCancelled(message)
        case "expired":
            return JobExpired(message)
        case "result_dropped":
            return ResultDropped(message)
        case "invalid_request":
            return JobRefused(message, code)
        case _:
            return JobFailed(message, code)
