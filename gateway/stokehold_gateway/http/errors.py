"""Turns every failure into a reply in OpenAI's shape, or in that of the API whose route was called."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stokehold.openai_format import error_body, error_reply
from stokehold_core.jobs.errors import StokeholdError

TRITON_PREFIXES = ("/v2/models", "/v2/health")
ANTHROPIC_PREFIX = "/v1/messages"
EXPECTED_ERRORS = (StokeholdError, HTTPException, RequestValidationError, ClientDisconnect)

_RETRY_SOON = {"Retry-After": "1"}
# OpenAI's SDKs obey this. The fleet has retried already, and a poison message must not be sent again.
_DO_NOT_RETRY = {"X-Should-Retry": "false"}
_HEADERS = {409: _DO_NOT_RETRY, 429: _RETRY_SOON, 500: _DO_NOT_RETRY, 503: _RETRY_SOON, 504: _DO_NOT_RETRY}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class HttpError(HTTPException):
    """A refusal that only HTTP has. Elsewhere, raise a StokeholdError."""

    def __init__(
        self, status: int, message: str, code: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.code = code


def error_for_route(path: str, error: Exception) -> tuple[dict[str, Any], int, Mapping[str, str] | None]:
    """The body, status and headers."""
    status, body = status_and_body(error)
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    if path.startswith(TRITON_PREFIXES):
        status = 400 if body["error"]["code"] == "model_not_found" else status
        body = {"error": body["error"]["message"]}
    elif path.startswith(ANTHROPIC_PREFIX):
        body = anthropic_error(status, body)
    elif path in ("/v2/embed", "/v2/rerank"):  # where Cohere's clients look
        body["message"] = body["error"]["message"]
    return body, status, headers


def anthropic_error(status: int, body: dict[str, Any]) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": body["error"] | {"type": kind}}


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, StokeholdError):
        return error_reply(error)
    if isinstance(error, HTTPException):
        return error.status_code, error_body(error.status_code, error.detail, getattr(error, "code", None))
    if isinstance(error, RequestValidationError):
        problems = (
            f"{'.'.join(map(str, problem['loc'][1:] or problem['loc'])):.100}: {problem['msg']}"
            for problem in error.errors()[:5]
        )
        return 400, error_body(400, "; ".join(problems), "invalid_request")
    if isinstance(error, ClientDisconnect):  # nobody reads this
        return 400, error_body(400, "the connection closed", "invalid_request")
    return 500, error_body(500, "the gateway failed; its log has the cause", "internal_error")
