"""Choosing jobs by what they have in common, and the answers to that."""

from typing import Annotated

from pydantic import Field, field_validator

from stokehold_core.jobs.errors import ErrorCode
from stokehold_core.jobs.limits import MAX_NAME_LENGTH
from stokehold_core.jobs.results import Record
from stokehold_core.jobs.status import JobFacts, Priority, State
from stokehold_core.jobs.validation import Strict

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
MAX_ENDED_LISTED = 10_000  # of the fleet's failed jobs, and of each model's others
BATCH_RUN = "batch"  # stands for the run of any task of the Batch API

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class JobFilter(Strict):
    """A job is chosen if it meets every field that is given."""

    model: Name | None = Field(None, description="A name or an alias.")
    tenant: Name | None = None
    state: State | None = None
    priority: Priority | None = None
    run: Name | None = Field(None, description="A bulk run's id, or the last part of its output's path.")
    older_than: float | None = Field(None, ge=0, description="Seconds since it was submitted.")
    newer_than: float | None = Field(None, ge=0, description="Seconds since it was submitted.")
    as_of: float | None = Field(None, ge=0, description="A dry run's, to leave out the jobs that came later.")

    @field_validator("model", "tenant", "run")
    @classmethod
    def _printable(cls, name: str | None) -> str | None:
        if name and not name.isprintable():
            raise ValueError("must be printable text")
        return name


class ListedJob(JobFacts):
    priority: Priority
    run: str | None = None  # the id of the bulk run that sent it, or "batch"
    error_code: ErrorCode | None = None


class JobPage(Record):
    """There are more jobs to look through for as long as `next` is set. Pass it as `after`."""

    jobs: list[ListedJob]
    next: str | None = None
    notes: list[str] = Field(default_factory=list)  # what is left out


class Cancellation(Record):
    """What a cancel by filter did or, after a dry run, would do."""

    cancelled: int
    as_of: float  # when the jobs were chosen, on Redis's clock
    runs: list[str] = Field(default_factory=list)  # the ids of the bulk runs that this stops
    notes: list[str] = Field(default_factory=list)  # what is left alone


class TenantBacklog(Record):
    tenant: str
    model: str
    waiting: int
    oldest_seconds: float
