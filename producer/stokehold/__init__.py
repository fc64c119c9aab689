"""Submit generate, embed and pool jobs to a Stokehold fleet.

The names here and in `stokehold.testing` are public. Every other module is private.
"""

from stokehold.bulk.options import Step
from stokehold.bulk.summary import RunSummary
from stokehold.client import AsyncClient, Client
from stokehold.job import AsyncJob, Job
from stokehold.signatures import embed_signature, generate_signature, pool_signature
from stokehold_core.jobs.errors import (
    AccessDenied,
    InvalidRequest,
    JobCancelled,
    JobExpired,
    JobFailed,
    QueueFull,
    ResultDropped,
    ResultTimeout,
    StokeholdError,
    Unavailable,
    UnknownJob,
    UnknownModel,
)
from stokehold_core.jobs.listing import Cancellation, JobPage, ListedJob
from stokehold_core.jobs.params import EmbedParams, GenerateParams, PoolParams
from stokehold_core.jobs.results import EmbedResult, GenerateResult, PoolResult, StreamEvent
from stokehold_core.jobs.status import JobStatus

__all__ = [
    "AccessDenied",
    "AsyncClient",
    "AsyncJob",
    "Cancellation",
    "Client",
    "EmbedParams",
    "EmbedResult",
    "GenerateParams",
    "GenerateResult",
    "InvalidRequest",
    "Job",
    "JobCancelled",
    "JobExpired",
    "JobFailed",
    "JobPage",
    "JobStatus",
    "ListedJob",
    "PoolParams",
    "PoolResult",
    "QueueFull",
    "ResultDropped",
    "ResultTimeout",
    "RunSummary",
    "Step",
    "StokeholdError",
    "StreamEvent",
    "Unavailable",
    "UnknownJob",
    "UnknownModel",
    "embed_signature",
    "generate_signature",
    "pool_signature",
]
