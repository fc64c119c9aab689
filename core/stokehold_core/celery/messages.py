"""A job as a Celery message: protocol 2, in kombu's envelope for Redis.

It is written here, not by a kombu producer, so that admitting, recording and publishing a job is one
atomic step that an async client can take too.
"""

import hashlib
import sys
import uuid
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import orjson

from stokehold_core.allowlist import url_is_listed
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import (
    MAX_DEADLINE_SECONDS,
    MAX_JOB_BYTES,
    MAX_METADATA_BYTES,
    MAX_NAME_LENGTH,
    MAX_URL_LENGTH,
)
from stokehold_core.jobs.params import Params
from stokehold_core.jobs.requests import Request
from stokehold_core.jobs.results import FORMAT_VERSION
from stokehold_core.jobs.status import DEFAULT_TENANT, PRIORITY_STEPS, Priority
from stokehold_core.jobs.validation import check_json
from stokehold_core.json_codec import dump_given
from stokehold_core.store.keys import queue_name
from stokehold_core.store.records import Order, Registration

TRACE_HEADERS = ("traceparent", "tracestate")

_INLINE_BYTES = 4096  # a larger body gets its own key, so that moving the message stays cheap
_NO_CANVAS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}


def _current_trace() -> dict[str, str]:
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:  # else the caller cannot be in a span
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier


@dataclass(frozen=True, slots=True)
class JobOptions:
    priority: Priority = "normal"
    deadline: float | None = None
    tenant: str | None = None
    idempotency_key: str | None = None
    webhook: str | None = None
    metadata: dict[str, Any] | None = None
    retry_failed: bool = False  # the idempotency key of a job that did not succeed starts a new one
    trace: dict[str, str] = field(default_factory=_current_trace)
    max_tenant_backlog: int | None = None
    result_seconds: int | None = None  # the model's setting by default
    run: str | None = None  # the id of the bulk run that sends it
    nonce: str | None = None  # decides the job's id, so that a submit can be sent again
    watcher: str | None = None  # the client to notify, if not the one that submits

    def __post_init__(self) -> None:
        if not isinstance(self.priority, str) or self.priority not in PRIORITY_STEPS:
            raise InvalidRequest(
                f"priority must be one of {', '.join(PRIORITY_STEPS)}, not {self.priority!r:.50}"
            )
        is_number = isinstance(self.deadline, Real) and not isinstance(self.deadline, bool)  # numpy's too
        if self.deadline is not None and not (is_number and 0 < self.deadline <= MAX_DEADLINE_SECONDS):
            raise InvalidRequest(
                f"deadline must be seconds from now, above 0 and up to {MAX_DEADLINE_SECONDS}"
            )
        _check_name("tenant", self.tenant, MAX_NAME_LENGTH)
        _check_name("idempotency_key", self.idempotency_key, MAX_NAME_LENGTH)
        _check_name("webhook", self.webhook, MAX_URL_LENGTH)
        if self.metadata is not None:
            _check_metadata(self.metadata)
        if not isinstance(self.retry_failed, bool):
            raise InvalidRequest("retry_failed must be true or false")
        if self.retry_failed and not self.idempotency_key:
            raise InvalidRequest("retry_failed needs an idempotency_key")


def _check_metadata(metadata: object) -> None:
    if not isinstance(metadata, dict):
        raise InvalidRequest(f"metadata must be a JSON object, not {type(metadata).__name__}")
    check_json(metadata, "metadata")
    try:
        size = len(orjson.dumps(metadata))
    except orjson.JSONEncodeError as error:
        raise InvalidRequest(f"metadata cannot be written as JSON: {error}") from None
    if size > MAX_METADATA_BYTES:
        raise InvalidRequest(f"metadata is {size} bytes as JSON, over the limit of {MAX_METADATA_BYTES}")


def _check_name(name: str, value: object, limit: int) -> None:
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= limit and value.isprintable()):
        raise InvalidRequest(f"{name} must be printable text of 1 to {limit} characters")


def check_extra(params: Params, allowed: list[str]) -> None:
    for name in params.extra or ():
        if name not in allowed:
            raise InvalidRequest(f"extra: {name!r:.100} is not in this model's allow_extra setting")


def check_size(body: bytes | str) -> None:
    if len(body) > MAX_JOB_BYTES:
        raise InvalidRequest(f"the job is {len(body)} bytes, over the limit of {MAX_JOB_BYTES}")


def encode_body(arguments: dict[str, Any]) -> bytes:
    body = dump_given([[], arguments, _NO_CANVAS])
    check_size(body)
    return body


def job_id_of(tenant: str, nonce: str) -> str:
    """A digest, so that no caller of a gateway can choose an id, or arrive at another tenant's."""
    return str(uuid.UUID(_digest([tenant, nonce]), version=4))


def make_order(model: Registration, request: Request, options: JobOptions) -> Order:
    if isinstance(request.params, Params):
        check_extra(request.params, model.allow_extra)
    if options.webhook and not url_is_listed(options.webhook, model.allow_webhooks):
        raise InvalidRequest("webhook: the fleet file does not list this destination under [webhooks] allow")
    tenant, step = options.tenant or DEFAULT_TENANT, PRIORITY_STEPS[options.priority]
    job_id = job_id_of(tenant, options.nonce) if options.nonce else str(uuid.uuid4())
    task = f"stokehold.{request.kind}"
    arguments = request.arguments()
    body = encode_body(arguments)
    job = {"model": model.name, "task": task, "tenant": tenant, "step": step, "size": request.size}
    job["ttl"] = int(options.result_seconds or model.result_seconds)
    terms: dict[str, Any] = {"id": job_id, "job": job, "max_backlog": model.max_backlog}
    if options.webhook:
        job["webhook"] = options.webhook
    if options.metadata is not None:
        job["metadata"] = orjson.dumps(options.metadata).decode()
    if options.watcher:
        terms["watcher"] = options.watcher
    if options.idempotency_key:
        terms["retry_failed"] = options.retry_failed
        job["once"] = _digest([tenant, options.idempotency_key])
        terms["fingerprint"] = _digest([model.name, task, arguments])
    if options.run:
        job["run"] = options.run
    if options.deadline:
        terms["deadline"] = float(options.deadline)
    if options.max_tenant_backlog:
        terms["max_tenant_backlog"] = int(options.max_tenant_backlog)
    inline = len(body) <= _INLINE_BYTES
    # queues.lua knows our messages by how they begin, which saves it parsing them.
    message = {
        "stokehold": FORMAT_VERSION,
        "headers": {"id": job_id, "task": task, "lang": "py", **options.trace},
        "properties": {
            "delivery_tag": job_id,
            "priority": step,
            "delivery_info": {"exchange": "", "routing_key": queue_name(model.name)},
        },
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "body": body.decode() if inline else "",
    }
    return Order(job_id, orjson.dumps(terms), orjson.dumps(message), b"" if inline else body)


def _digest(value: object) -> str:
    canonical = orjson.dumps(value, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    return hashlib.blake2b(canonical, digest_size=16).hexdigest()
