"""Files and batches in OpenAI's shapes."""

from collections.abc import Sequence
from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field, field_validator

from stokehold.bulk.batch_api import LineError
from stokehold.openai_format import ROUTES
from stokehold_core.jobs.validation import Strict, unknown
from stokehold_gateway.batches.records import BatchFields, StoredBatch, StoredFile

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_MAX_WINDOW_DAYS = 30


class ExpiresAfter(Strict):
    """Cut to the operator's retention where that is shorter."""

    anchor: Literal["created_at"]
    seconds: Annotated[int, Field(ge=1)]


class NewFile(Strict):
    filename: Annotated[str, Field(max_length=1024)]
    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None


class NewBatch(Strict):
    input_file_id: Annotated[str, Field(max_length=100)]
    endpoint: Annotated[str, Field(json_schema_extra={"enum": [*ROUTES]})]
    completion_window: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,6}[smhd]$")] = "24h"
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
            Field(max_length=16, fail_fast=True),
        ]
        | None
    ) = None
    output_expires_after: ExpiresAfter | None = None

    @field_validator("endpoint")
    @classmethod
    def _served(cls, endpoint: str) -> str:
        if endpoint not in ROUTES:
            raise ValueError(f"{unknown('endpoint', endpoint, ROUTES)} (endpoints: {', '.join(ROUTES)})")
        return endpoint

    @field_validator("completion_window")
    @classmethod
    def _not_too_long(cls, window: str) -> str:
        if seconds_in(window) > _MAX_WINDOW_DAYS * 86_400:
            raise ValueError(f"the longest is {_MAX_WINDOW_DAYS}d")
        return window


def seconds_in(window: str) -> int:
    return int(window[:-1]) * _UNITS[window[-1]]


class FileObject(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"

    @classmethod
    def of(cls, file: StoredFile) -> Self:
        return cls.model_validate(file.model_dump())


class DeletedFile(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class InputTokensDetails(BaseModel):
    cached_tokens: int


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int = 0  # they are counted in `output_tokens`, and not apart


class BatchUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails = OutputTokensDetails()
    total_tokens: int


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[LineError]


class BatchObject(BatchFields):
    id: str
    object: Literal["batch"] = "batch"
    errors: BatchErrors | None
    created_at: int
    expires_at: int
    request_counts: RequestCounts
    usage: BatchUsage

    @classmethod
    def of(cls, batch: StoredBatch) -> Self:
        fields = batch.model_dump()
        usage = BatchUsage(
            input_tokens=batch.input_tokens,
            input_tokens_details=InputTokensDetails(cached_tokens=batch.cached_tokens),
            output_tokens=batch.output_tokens,
            total_tokens=batch.input_tokens + batch.output_tokens,
        )
        errors = {"data": batch.errors} if batch.errors else None
        return cls.model_validate(fields | {"request_counts": fields, "usage": usage, "errors": errors})


Item = TypeVar("Item", FileObject, BatchObject)


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, items: Sequence[Item], limit: int) -> Self:
        """`items` runs past `limit` if there are more."""
        shown = list(items[:limit])
        first, last = (shown[0].id, shown[-1].id) if shown else (None, None)
        return cls(data=shown, first_id=first, last_id=last, has_more=len(items) > limit)
