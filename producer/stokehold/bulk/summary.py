"""What a run has done."""

from collections.abc import Callable
from typing import Any

from pydantic import Field

from stokehold_core.jobs.results import Record


class Preview(Record):
    """A sample of a run, and a forecast of the whole."""

    sample: list[dict[str, Any]]  # rows of the output, each with its prompts as the models got them
    rows: int
    prompt_tokens: int
    completion_tokens: int
    seconds: tuple[float, float]  # if the workers' slots are full, and at the sample's own pace


class RunSummary(Record):
    """Counts of the whole output, earlier runs included. Once the run has ended, rows = ok + failed."""

    rows: int = 0  # read from the input
    ok: int = 0
    failed: int = 0
    truncated: int = 0  # rows that were cut to fit the model
    cut: int = 0  # answers that `max_tokens` or the model's length cut short
    resumed: int = 0  # rows that were in the output already, or that an update carried over
    complete: bool = False  # the run has ended, and no limit has left rows to do
    # Of this run alone:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # the prompt tokens that came from an engine's prefix cache
    completion_tokens: int = 0
    seconds: float = 0
    first_error: str | None = None
    # At its end:
    removed: int = 0  # rows that an update took out, since they have changed or gone
    left_out: dict[str, str] = Field(default_factory=dict)  # the files that were not read, with the reasons
    notes: list[str] = Field(default_factory=list)  # what else was skipped or changed, in sentences
    preview: Preview | None = None
    # While it runs:
    total: int | None = None  # the rows expected; an estimate until the input has been read
    waiting: str | None = None  # why nothing moves


OnProgress = Callable[[RunSummary], object] | None
