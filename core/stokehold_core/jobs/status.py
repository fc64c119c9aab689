"""Where a job stands, and what the fleet is doing. Times are Unix seconds on Redis's clock."""

from typing import Any, Literal

from pydantic import Field

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.results import Failure, Record

State = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired"]
FINAL_STATES: frozenset[State] = frozenset({"succeeded", "failed", "cancelled", "expired"})

Priority = Literal["high", "normal", "low", "bulk"]
PRIORITY_STEPS: dict[Priority, int] = {"high": 0, "normal": 3, "low": 6, "bulk": 9}  # kombu's own four

DEFAULT_TENANT = "default"
HISTOGRAM_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

WorkerState = Literal["starting", "ready", "asleep", "paused", "draining", "backoff", "failed"]


class JobFacts(Record):
    """What both a job's status and its line in a listing tell."""

    id: str
    state: State
    model: str
    kind: str
    tenant: str
    submitted_at: float
    attempts: int = 0
    worker: str | None = None


class JobStatus(JobFacts):
    error: Failure | None = None
    metadata: dict[str, Any] | None = None
    # For a queued job:
    position: int | None = None  # how many jobs go first
    estimated_wait: float | None = None  # seconds, at the model's recent pace
    reason: str | None = None


class EngineInfo(Record):
    """What a model turned out to be, once an engine had loaded it."""

    slots: int  # requests to hold at once, so that the engine never runs dry
    kinds: list[str] = Field(default_factory=list)  # of generate, embed and pool
    revision: str | None = None
    max_model_len: int | None = None
    dimensions: int | None = None
    packed: bool = False
    cache_blocks: int | None = None  # the size of its KV cache
    has_chat_template: bool | None = None  # None if the engine generates nothing, or was recorded without it
    backend_reason: str | None = None  # why sentence-transformers runs it, where that does

    @property
    def pools_in_batches(self) -> bool:
        """Whether pool rows are quickest when many share a request."""
        return self.packed or self.backend_reason is not None

    def wrong_kind(self, model: str, kind: str) -> InvalidRequest:
        return InvalidRequest(f"model {model!r} cannot {kind}: it serves {' and '.join(self.kinds)} jobs")


class Death(Record):
    """A worker's end that nobody asked for."""

    worker: str
    time: float
    cause: str
    at_start: bool = False


class WorkerStatus(Record):
    name: str
    model: str
    state: WorkerState
    gpus: list[str] = Field(default_factory=list)
    restarts: int = 0
    detail: str | None = None  # loading progress, or why it is down
    start_failure: str | None = None  # the cause of its latest failed start
    last_death: Death | None = None
    engine: EngineInfo | None = None
    auto_replicas: str | None = None  # what `replicas = "auto"` came to, and why

    @property
    def machine(self) -> str:
        return self.name.rpartition("@")[2]


class Histogram(Record):
    buckets: dict[float, int]  # cumulative, by upper bound in seconds
    count: int
    sum: float


class Sample(Record):
    """A model at one moment. `tasks` and `tokens` are running totals."""

    time: float
    waiting: int
    running: int
    tasks: int
    tokens: int


class Backlog(Record):
    """The tasks that wait at one priority."""

    priority: Priority
    waiting: int
    oldest_seconds: float


class ModelStatus(Record):
    name: str
    source: str  # the model id or folder
    aliases: list[str]
    waiting: int
    running: int
    oldest_seconds: float
    backlog: list[Backlog]
    tasks_per_second: float
    tokens_per_second: float  # output tokens, or input tokens for a model that generates none
    workers: list[WorkerStatus]
    paused: bool = False  # no worker takes its jobs
    last_start_failure: str | None
    last_death: Death | None = None
    engine: EngineInfo | None
    # succeeded, failed, cancelled, expired, redelivered, unreadable, prompt_tokens, completion_tokens,
    # and a bulk task's rows: rows_succeeded, rows_failed, rows_CODE
    totals: dict[str, int]
    queue_seconds: Histogram
    engine_seconds: Histogram


class UnownedQueue(Record):
    """Messages sent to a model that is not registered. No worker will take them."""

    model: str
    waiting: int


class FailedJob(Record):
    """A job that failed or expired."""

    id: str
    model: str
    tenant: str
    failed_at: float
    error: Failure
    replayable: bool


class TenantUsage(Record):
    tenant: str
    model: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
