"""What a job gives back. The stored JSON has the same field names."""

from functools import cached_property
from operator import not_
from typing import TYPE_CHECKING, Any, Literal, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, model_validator

from stokehold_core.jobs.errors import ErrorCode
from stokehold_core.jobs.vectors import unpack_vectors

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FORMAT_VERSION = 1  # of messages and results


class Record(BaseModel):
    """Frozen, and blind to fields that a newer release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


class Usage(Record):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class Logprob(Record):
    """A token and its log probability. `logprob` is None where it is undefined; -9999 stands for -inf."""

    token: str
    logprob: float | None
    top: list["Logprob"] = Field(default_factory=list)


def _is_none(value: object) -> bool:
    return value is None


class Choice(Record):
    """The last three fields are stored only on request. Those of the prompt are in the first choice alone."""

    index: int = 0
    text: str = ""
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # in OpenAI's shape
    logprobs: list[Logprob] | None = None
    token_ids: list[int] | None = Field(default=None, exclude_if=_is_none)
    prompt_token_ids: list[int] | None = Field(default=None, exclude_if=_is_none)
    prompt_text: str | None = Field(default=None, exclude_if=_is_none)


class Labelled(Record):
    """What a job with `labels` chose. Other jobs have none of these."""

    label: str | None = Field(default=None, exclude_if=_is_none)
    probs: dict[str, float] | None = Field(default=None, exclude_if=_is_none)  # shares of `coverage`
    coverage: float | None = Field(default=None, exclude_if=_is_none)  # what the labels held, from 0 to 1


class StreamEvent(Labelled, Choice):
    """The next piece of choice `index`, or a reset: the job started again, so drop all that came before."""

    id: str
    type: Literal["delta", "reset"] = "delta"


class Result(Record):
    version: int = FORMAT_VERSION
    model: str
    revision: str | None = None
    usage: Usage = Field(default_factory=Usage)
    queue_seconds: float = 0
    engine_seconds: float = 0


class Transcript(Record):
    """What a transcription learns beside its text."""

    language: str | None = None
    duration: float | None = None  # in seconds: rounded up without timestamps, and unknown in a stream
    segments: list[dict[str, Any]] | None = None  # with timestamps; in OpenAI's shape


class GenerateResult(Labelled, Result):
    """`text` is the first choice's."""

    text: str
    choices: list[Choice]
    prompt_logprobs: list[Logprob] | None = None
    transcript: Transcript | None = Field(default=None, exclude_if=_is_none)


class EmbedResult(Result):
    stored_vectors: Any = Field(alias="vectors", repr=False)
    truncated: list[int] = Field(default_factory=list, exclude_if=not_)  # the inputs that were cut to fit

    model_config = ConfigDict(serialize_by_alias=True)

    @cached_property
    def vectors(self) -> "NDArray[np.float32]":
        """One float32 row for each input."""
        return unpack_vectors(self.stored_vectors)


class PoolResult(Result):
    """`data` has one item for each input, in a form that depends on `task`.

    score: a number. rerank: {"index", "score"}, best first. classify: {"label", "probs"}.
    embed: a vector. token_embed and token_classify: a row for each token. plugin: whatever it returns.
    """

    task: str
    data: Any
    # A token classifier's {"label", "text", "start", "end", "score"}: a list for each text, None for ids.
    entities: list[list[dict[str, Any]] | None] | None = Field(default=None, exclude_if=_is_none)


class Failure(Record):
    code: ErrorCode
    message: str


class RowsResult(EmbedResult):
    """A bulk task's outcome. Every row is either in `errors` or has an output.

    embed: `vectors` has a row for each input; those in `errors` hold no meaning.
    generate and pool: `outputs` has the result's own fields (with `usage`) for each input, or None.
    Its `prompt_logprobs` may be JSON text, which a run can store without the cost of parsing it.
    """

    stored_vectors: Any = Field(None, alias="vectors", repr=False)
    widths: list[int] | None = None  # how much of each row counts, where rows differ in `dimensions`
    outputs: list[dict[str, Any] | None] | None = None
    errors: dict[int, Failure] = Field(default_factory=dict)
    prompt_tokens: list[int]
    truncated: list[int] = Field(default_factory=list)  # the rows that were cut to fit
    # Rows that continue one context repeat its logprobs. So each such text travels as its row, how many
    # bytes it has in common with the text before, and the rest.
    logprob_texts: list[tuple[int, int, str]] = Field(default_factory=list, exclude=True, repr=False)

    @model_validator(mode="after")
    def _complete_outputs(self) -> Self:
        text = b""
        for row, common, rest in self.logprob_texts:
            text = text[:common] + rest.encode()
            if self.outputs and (output := self.outputs[row]):
                output["prompt_logprobs"] = text.decode()
        return self


def with_parsed_logprobs(output: dict[str, Any] | None) -> dict[str, Any] | None:
    """One of a bulk task's outputs, as a single job's result has it."""
    if output and isinstance(text := output.get("prompt_logprobs"), str):
        return output | {"prompt_logprobs": orjson.loads(text)}
    return output


def parse_result(stored: dict[str, Any]) -> Result:
    """Whichever kind of result this JSON is."""
    if "choices" in stored:
        return GenerateResult.model_validate(stored)
    if "errors" in stored:
        return RowsResult.model_validate(stored)
    return (EmbedResult if "vectors" in stored else PoolResult).model_validate(stored)
