"""A request's parameters. A field left at None takes the model's own default."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self
from unicodedata import category

import orjson
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import (
    MAX_CHOICES,
    MAX_LABEL_LENGTH,
    MAX_LABELS,
    MAX_NAME_LENGTH,
    MAX_PARAMS_VALUES,
    MAX_STOP_STRINGS,
    MAX_TOOLS,
)
from stokehold_core.jobs.validation import Strict, check_json, validated

ParamsLike = Mapping[str, Any] | str | BaseModel | None


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("must be -1 (the model's limit) or at least 1")
    return value


def _flag_as_count(value: Any) -> Any:
    """Chat APIs spell `logprobs` as a flag, completion APIs as a count."""
    if isinstance(value, bool) or value in ("true", "false"):
        return 0 if value in (True, "true") else None
    return value


def _check_labels(labels: list[str]) -> list[str]:
    if not 2 <= len(labels) <= MAX_LABELS or len(set(labels)) < len(labels):
        raise ValueError(f"give 2 to {MAX_LABELS} labels, each once")
    for label in labels:
        if len(label) > MAX_LABEL_LENGTH:
            raise ValueError(f"{label!r:.100} is over the limit of {MAX_LABEL_LENGTH} characters")
        # Not `isprintable`, which refuses the joiners that Persian and emoji are written with.
        if not label or label != label.strip() or any(category(letter) in ("Cc", "Cs") for letter in label):
            raise ValueError(f"{label!r:.100} must be printable text, with no space at its ends")
    return labels


_INT32 = 2**31 - 1
Count = Annotated[int, Field(ge=0, le=_INT32)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
InputType = Literal["search_query", "search_document", "classification", "clustering"]  # Cohere's names
Text = Annotated[str, Field(min_length=1)]
# Without pydantic builds an error for every wrong item, each hundreds of times the item's size.
TokenIds = Annotated[list[Count], Field(fail_fast=True)]
Texts = Annotated[list[Text], Field(fail_fast=True)]
Biases = Annotated[dict[Count, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]
Labels = Annotated[list[str], Field(fail_fast=True), AfterValidator(_check_labels)]

# They give the answer another form, or describe tokens that were sampled.
_NOT_WITH_LABELS = (
    "response_format", "structured_outputs", "tools", "transcription", "echo",
    "logprobs", "prompt_logprobs", "logprob_token_ids", "return_token_ids", "return_prompt_text",
)  # fmt: skip
# All that a request may set if it only scores its prompt, as evaluation harnesses do.
_FOR_SCORING = frozenset({
    "echo", "exclude_input_in_output", "logprobs", "top_logprobs", "prompt_logprobs", "max_tokens", "n",
    "temperature", "seed", "stream", "return_tokens_as_token_ids",
    "truncate_prompt_tokens", "truncation_side", "add_special_tokens", "cache_salt",
})  # fmt: skip


class Params(Strict):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=_INT32), AfterValidator(_not_zero)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    lora: Text | None = None
    cache_salt: Annotated[Text, Field(max_length=MAX_NAME_LENGTH)] | None = None
    extra: dict[str, Any] | None = None

    # Other spellings, each with the field that it stands for.
    synonyms: ClassVar[dict[str, str]] = {}

    @classmethod
    def join(cls, *sources: ParamsLike) -> Self:
        """Parameters from dicts, JSON strings and models. A later source wins over an earlier one."""
        joined: dict[str, Any] = {}
        for source in sources:
            joined |= cls._by_field_name(_as_mapping(source))
        check_json(joined, "params", MAX_PARAMS_VALUES)
        return validated(cls, joined)

    @classmethod
    def _by_field_name(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in given.items():
            field = cls.synonyms.get(key, key)
            if value is None and field in cls.__pydantic_fields__:
                continue
            if field in fields and fields[field] != value:
                spellings = [name for name in given if cls.synonyms.get(name, name) == field]
                raise InvalidRequest(f"{' and '.join(spellings)} mean the same, and disagree")
            fields[field] = value
        return fields

    def given(self) -> dict[str, Any]:
        """The fields that are set, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)


class Transcription(Strict):
    """How the recording in a conversation is written down."""

    language: Annotated[Text, Field(max_length=MAX_NAME_LENGTH)] | None = None  # else the model detects it
    timestamps: bool = False
    translate: bool = False  # into English


class GenerateParams(Params):
    """Sampling, chat and output options of a generate job."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=_INT32)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: Biases | None = None
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    bad_words: Texts | None = None

    stop: Annotated[Texts, Field(max_length=MAX_STOP_STRINGS), BeforeValidator(_as_list)] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None

    stream: bool | None = None
    echo: bool | None = None
    exclude_input_in_output: bool | None = None
    logprobs: Annotated[Count | None, BeforeValidator(_flag_as_count)] = None
    top_logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    logprob_token_ids: TokenIds | None = None
    return_tokens_as_token_ids: bool | None = None
    return_token_ids: bool | None = None
    return_prompt_text: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None

    labels: Labels | None = None  # the answer is the likeliest of these
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Text | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1, le=_INT32)] | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    transcription: Transcription | None = None

    synonyms: ClassVar[dict[str, str]] = {"max_completion_tokens": "max_tokens"}

    @classmethod
    def _by_field_name(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        fields = super()._by_field_name(given)
        # The echo switch has two opposite names. Either must override both of an earlier source.
        if "echo" in fields or "exclude_input_in_output" in fields:
            return {"echo": None, "exclude_input_in_output": None} | fields
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.echo is not None and self.echo == self.exclude_input_in_output:
            raise ValueError("echo and exclude_input_in_output contradict each other")
        if self.max_tokens == 0 and not self.echoes:
            raise ValueError("max_tokens must be at least 1, or 0 with echo")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens")
        if self.labels:
            self._only_chooses()
        return self

    def _only_chooses(self) -> None:
        if (self.n or 1) > 1:
            raise ValueError("n cannot be combined with labels: nothing is sampled, so there is one answer")
        for name in _NOT_WITH_LABELS:
            value = self.echoes or None if name == "echo" else getattr(self, name)
            if value is not False and value not in (None, [], {"type": "text"}):
                raise ValueError(f"{name} cannot be combined with labels, which set the answer's form")

    @property
    def echoes(self) -> bool:
        return bool(self.echo) or self.exclude_input_in_output is False

    @property
    def logprob_count(self) -> int | None:
        """How many alternatives to report beside each chosen token, or None for no logprobs."""
        return self.logprobs if self.top_logprobs is None else self.top_logprobs

    @property
    def prompt_logprob_count(self) -> int | None:
        """The same for the prompt's tokens."""
        return self.logprob_count if self.echoes and self.prompt_logprobs is None else self.prompt_logprobs

    @property
    def may_take_one_pass(self) -> bool:
        """Whether it only chooses a label or scores its prompt, and so needs no decoding and no sampler."""
        if self.stream or self.lora or self.extra or (self.n or 1) > 1:
            return False
        return bool(self.labels) or (
            self.prompt_logprob_count is not None
            and (self.max_tokens == 0 or (self.max_tokens, self.temperature) == (1, 0))
            and self.given().keys() <= _FOR_SCORING
        )


class EmbedParams(Params):
    """Pooling options of an embed job."""

    normalize: bool | None = None
    dimensions: Annotated[int, Field(ge=1, le=_INT32)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    prompt_name: str | None = None  # one of the model's own prompts, such as "query"; "" for none at all
    input_type: InputType | None = None  # picks the model's prompt for that use, if it has one

    synonyms: ClassVar[dict[str, str]] = {"use_activation": "normalize"}

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if self.prompt_name and self.input_type:
            raise ValueError("give prompt_name or input_type, not both")
        return self


class PoolParams(Params):
    """Pooling options of a pool job."""

    use_activation: bool | None = None
    dimensions: Annotated[int, Field(ge=1, le=_INT32)] | None = None
    top_n: Count | None = None
    max_tokens_per_doc: Count | None = None  # of each document to score or rerank; 0 keeps them all
    unit_scores: bool | None = None  # bring any model's scores between 0 and 1

    synonyms: ClassVar[dict[str, str]] = {"normalize": "use_activation"}


def _as_mapping(source: object) -> Mapping[str, Any]:
    if isinstance(source, BaseModel):
        return source.model_dump(exclude_unset=True)
    if isinstance(source, str):
        try:
            source = orjson.loads(source.strip() or "null")
        except orjson.JSONDecodeError as error:
            raise InvalidRequest(f"params is not valid JSON: {error}") from None
    if source is None:
        return {}
    if not isinstance(source, Mapping):
        raise InvalidRequest(f"params must be an object, not {type(source).__name__}")
    return source
