"""Our errors in OpenAI's shape."""

import re
from typing import Any

from stokehold_core.jobs import errors

_KINDS: tuple[tuple[type[Exception], int, str], ...] = (
    (errors.InvalidRequest, 400, "invalid_request"),
    (errors.UnknownModel, 404, "model_not_found"),
    (errors.UnknownJob, 404, "job_not_found"),
    (errors.JobCancelled, 409, "cancelled"),
    (errors.ResultDropped, 410, "result_dropped"),
    (errors.QueueFull, 429, "queue_full"),
    (errors.Unavailable, 503, "unavailable"),
    (errors.JobExpired, 504, "expired"),
    (errors.ResultTimeout, 504, "timeout"),
)
# A stored failure has no code for an over-long input, so it is known by our engines' words, or by vLLM's.
_OVER_CONTEXT = re.compile(r"the model's limit|the model takes \d+ tokens|maximum (context|model) length")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_reply(error: errors.StokeholdError) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body. For a stored failure, pass `error_for(code, message)`."""
    if isinstance(error, errors.JobRefused) and _OVER_CONTEXT.search(str(error)):
        return 400, error_body(400, str(error), "context_length_exceeded")
    for kind, status, code in _KINDS:
        if isinstance(error, kind):
            return status, error_body(status, str(error), code)
    return 500, error_body(500, str(error), getattr(error, "code", None))
