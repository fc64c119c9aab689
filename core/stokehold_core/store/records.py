"""The shapes that the store reads and writes."""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

from stokehold_core.jobs.errors import ErrorCode
from stokehold_core.jobs.results import Record
from stokehold_core.jobs.status import State

Blame = Literal["engine", "worker"]

REVOKE_SECONDS = 3 * 3600  # how long a revoke waits for its task, as in Celery's own workers


class JobRecord(TypedDict):
    """All that the scripts keep of a job. Times are Unix seconds on Redis's clock."""

    model: str
    task: str
    tenant: str
    step: int  # the priority
    state: State
    at: float  # when it was submitted
    attempts: int
    ttl: int  # seconds to keep its outcome
    size: NotRequired[int]  # how many requests it holds
    bytes: NotRequired[int]  # that its message takes, for as long as that is kept
    plain: NotRequired[bool]  # sent by a plain Celery producer
    in_inbox: NotRequired[bool]  # a plain job that was listed or cancelled before a worker took it
    run: NotRequired[str]  # the id of the bulk run that sent it
    has_body: NotRequired[bool]  # its body is stored apart from its message
    once: NotRequired[str]  # the digest of its idempotency key
    deadline: NotRequired[float]
    webhook: NotRequired[str]
    metadata: NotRequired[str]  # as JSON text, since Lua would round its numbers and turn [] into {}
    watchers: NotRequired[list[str]]  # the clients to notify
    message_waits: NotRequired[Literal["lane", "delayed", "suspects"]]  # "lane" is a tenant queue
    ticket: NotRequired[int]  # its message's number in that queue
    due: NotRequired[float]  # when a delayed message may run
    lease: NotRequired[str]  # the one that holds it now
    attempt: NotRequired[str]  # names the latest attempt
    started: NotRequired[float]
    worker: NotRequired[str]
    streams: NotRequired[bool]  # it has stored deltas
    deaths: NotRequired[int]  # of engines and workers that were running it
    deaths_alone: NotRequired[int]  # those at which no other job was running
    company: NotRequired[int]  # for a suspect: the size of the group that it runs in
    code: NotRequired[ErrorCode]
    canceller: NotRequired[str]  # names the call that cancelled it
    replayable: NotRequired[bool]
    dropped: NotRequired[bool]  # its result had been read, and gave way to others


class Registration(Record):
    """What a client needs to know of a model."""

    name: str
    source: str
    aliases: list[str]
    max_backlog: int
    result_seconds: int
    allow_extra: list[str]
    allow_webhooks: list[str]


@dataclass(frozen=True, slots=True)
class Order:
    """A job ready to be stored: the terms that `submit.lua` reads, and its kombu message."""

    id: str
    terms: bytes  # JSON already, so that terms which cannot be written fail only their own caller
    message: bytes
    body: bytes  # empty unless the message is too large to carry it


@dataclass(frozen=True, slots=True)
class StoredJob:
    """A Snapshot whose large parts are still JSON text."""

    record: JobRecord
    outcome: bytes | None
    deltas: bytes


@dataclass(frozen=True, slots=True)
class Snapshot:
    record: JobRecord
    outcome: dict[str, Any] | None  # Celery's result entry, once the job has ended
    deltas: list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Claim:
    id: str
    record: JobRecord
    message: bytes
    body: bytes


@dataclass(frozen=True, slots=True)
class Outcome:
    text: bytes | str  # Celery's result entry, or an error's message
    code: ErrorCode | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # Of a bulk task: how many "succeeded", and how many have each error code.
    rows: dict[str, int] | None = None


def shown_fields(record: JobRecord) -> dict[str, Any]:
    """Those of `JobFacts`, but for its id."""
    return {
        "state": record["state"],
        "model": record["model"],
        "kind": record["task"].removeprefix("stokehold."),
        "tenant": record["tenant"],
        "submitted_at": record["at"],
        "attempts": record["attempts"],
        "worker": record.get("worker"),
    }
