"""The OpenAPI document. Routes read their own bodies, so they name their shapes here and not to FastAPI."""

from functools import lru_cache
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from stokehold_core.jobs.results import Record
from stokehold_gateway.http.errors import TRITON_PREFIXES

# In examples, these stand for a model of this fleet that does each kind of job.
EXAMPLE_MODELS = {kind: f"<a model to {kind}>" for kind in ("generate", "embed", "pool")}

_OPEN_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")
_REFERENCE = "#/components/schemas/{model}"
_ERRORS = {
    400: "The request is wrong. Sending it again cannot help.",
    401: "The API key is missing or not valid.",
    403: "This caller may not do that.",
    404: "There is no such thing, or it is another tenant's.",
    503: "Redis cannot be reached, or takes no writes.",
}
_ERRORS_OF_POST = {
    409: "The job was cancelled, or the thing is in another state.",
    413: "The body is too large.",
    429: "A rate or backlog limit is reached. `Retry-After` says when to try again.",
    500: "The engine failed on this request.",
    504: "The job's deadline passed.",
}


class ErrorDetail(Record):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Record):
    error: ErrorDetail


class TritonError(Record):
    error: str


_shapes: dict[str, type[BaseModel]] = {}


def documented(
    *,
    body: type[BaseModel] | None = None,
    reply: type[BaseModel] | None = None,
    example_reply: dict[str, Any] | None = None,
    events: bool = False,
    status: int = 200,
) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    content = _json(reply) if reply else {}
    if example_reply:
        content["application/json"] = {"schema": {"type": "object"}, "example": example_reply}
    if events:
        content["text/event-stream"] = {}
    extra: dict[str, Any] = {"responses": {str(status): {"content": content}}} if content else {}
    if body:
        extra["requestBody"] = {"required": True, "content": _json(body)}
    return extra


def _json(shape: type[BaseModel]) -> dict[str, Any]:
    _shapes[shape.__name__] = shape
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=shape.__name__)}}}


@lru_cache(maxsize=1)
def describe(app: FastAPI, *, has_keys: bool) -> bytes:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    for path, operations in document["paths"].items():
        error = _json(TritonError if path.startswith(TRITON_PREFIXES) else Error)
        for method, operation in operations.items():
            errors = _ERRORS | _ERRORS_OF_POST if method == "post" else _ERRORS
            if path in _OPEN_PATHS:
                errors = {503: _ERRORS[503]}
            elif has_keys:
                operation["security"] = [{"key": []}]
            for parameter in operation.get("parameters", ()):
                if parameter["name"] == "model":
                    parameter["example"] = EXAMPLE_MODELS["generate"]
            operation["responses"].pop("422", None)
            for status, description in errors.items():
                operation["responses"].setdefault(str(status), {"description": description, "content": error})
    _, shapes = models_json_schema([(s, "validation") for s in _shapes.values()], ref_template=_REFERENCE)
    components = document.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | shapes["$defs"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return orjson.dumps(document)
