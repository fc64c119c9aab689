"""What a run is asked to do."""

import codecs
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_INPUTS
from stokehold_core.jobs.params import EmbedParams, GenerateParams, Params, PoolParams
from stokehold_core.jobs.requests import Kind, PoolTask
from stokehold_core.jobs.validation import Strict, unknown, validated

Format = Literal["parquet", "jsonl", "json", "csv", "tsv", "text", "excel", "arrow"]

PARAMS: dict[Kind, type[Params]] = {"generate": GenerateParams, "embed": EmbedParams, "pool": PoolParams}

_MAX_QUESTIONS = 100

# A resumed run must agree on these, since they decide what the output holds.
_DECISIVE = (
    "task",
    "pool_task",
    "column",
    "template",
    "system",
    "keep",
    "dtype",
    "format",
    "delimiter",
    "encoding",
)


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _questions(value: Any) -> Any:
    """From texts of the form NAME=TEMPLATE, or else as given."""
    if not isinstance(value, str | list | tuple):
        return value
    questions: dict[str, str] = {}
    for text in [value] if isinstance(value, str) else value:
        name, equals, template = str(text).partition("=")
        if not equals:
            raise ValueError(f"write {text!r:.100} as NAME=TEMPLATE")
        if name.strip() in questions:
            raise ValueError(f"two questions are called {name!r:.100}")
        questions[name.strip()] = template
    return questions


class RunOptions(Strict):
    """docs/bulk.md describes each."""

    model: str | None = None
    task: Kind | None = None
    pool_task: PoolTask | None = None
    params: tuple[Any, ...] = ()  # routes to join, each as a job's `params`

    column: str | None = None
    template: str | None = None
    ask: Annotated[dict[str, str], BeforeValidator(_questions)] = Field(default_factory=dict)
    chat: bool | None = None
    chat_by_default: bool = False  # what the run finds out for itself, where `chat` is not given
    system: str | None = None
    keep: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    format: Format | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    documents: bool = False
    images: bool = False
    audio: bool = False
    image_column: str | None = None
    chunk_tokens: PositiveInt | None = None
    chunk_overlap: NonNegativeInt = 0
    limit: NonNegativeInt | None = None
    dtype: Literal["float32", "float16"] = "float32"
    json_schema: Any = None  # users call it `schema`, a name that pydantic has taken
    labels: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()

    batch_size: Annotated[int, Field(ge=1, le=MAX_INPUTS)] | None = None
    group_window: NonNegativeInt = 10_000  # unless it is given, only for inputs that are read once
    tenant: str | None = None
    stop_after_failures: NonNegativeInt = 1000
    retry_failed: bool = False
    overwrite: bool = False
    update: bool = False

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Keywords that are parameters of a job join `params`, and win."""
        names = {name for params in PARAMS.values() for name in (*params.model_fields, *params.synonyms)}
        names.remove("labels")  # which also gives the output its columns
        fields = {name: value for name, value in given.items() if name in names}
        own = {name: value for name, value in given.items() if name not in names and value is not None}
        if "schema" in own:
            own["json_schema"] = own.pop("schema")
        options = cls.model_fields.keys() - {"chat_by_default"}
        for name in own.keys() - options:
            raise InvalidRequest(unknown("option", name, ["schema", *options, *names]))
        if own.get("task") in get_args(PoolTask) and own["task"] != "embed":  # as `Client.pool` spells it
            own |= {"task": "pool", "pool_task": own["task"]}
        routes = own["params"] if isinstance(own.get("params"), tuple) else (own.get("params"),)
        return validated(cls, own | {"params": (*routes, fields)})

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str) -> str:
        delimiter = "\t" if given in ("\\t", "tab") else given
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise ValueError("give one character, such as ';', or 'tab'; not a quote or a line end")
        return delimiter

    @field_validator("ask")
    @classmethod
    def _named_questions(cls, questions: dict[str, str]) -> dict[str, str]:
        if len(questions) > _MAX_QUESTIONS:
            raise ValueError(f"give {_MAX_QUESTIONS} questions at most")
        for name, template in questions.items():
            if not re.fullmatch(r"\w[\w -]{0,99}", name):
                raise ValueError(
                    f"{name!r:.100} is not a name: use up to 100 letters, digits, _, - or spaces"
                )
            if not template:
                raise ValueError(f"{name} has no template")
        return questions

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name.removesuffix("-sig")
        except LookupError as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.column and self.template:
            raise ValueError("give column or template, not both: a template names its own columns")
        if self.ask and (self.column or self.template):
            raise ValueError("ask excludes column and template: each question is a whole template")
        if self.ask and self.task != "generate":
            raise ValueError("ask needs task generate")
        if self.pool_task and self.task != "pool":
            raise ValueError("pool_task needs task pool")
        if (self.chat or self.system) and self.task != "generate":
            raise ValueError("chat and system need task generate")
        if self.chat is False and self.system:
            raise ValueError("a system message needs a chat, so leave out no-chat")
        if (self.labels or self.json_schema is not None) and self.task != "generate":
            raise ValueError("schema and labels need task generate")
        if self.labels and self.json_schema is not None:
            raise ValueError("give schema or labels, not both: a schema's property can have an enum")
        if self.update and self.overwrite:
            raise ValueError(
                "update and overwrite exclude each other: one keeps answers, the other drops them"
            )
        if self.update and self.limit is not None:
            raise ValueError("update and limit exclude each other: the rows past the limit would be removed")
        if self.dtype != "float32" and self.task != "embed":
            raise ValueError("dtype needs task embed")
        return self

    @model_validator(mode="after")
    def _consistent_reading(self) -> Self:
        has_images = self.images or self.image_column
        if sum(map(bool, (self.documents, self.images, self.audio, self.format or self.image_column))) > 1:
            raise ValueError("documents, audio and images exclude each other, and the options for tables")
        if self.audio and (self.task != "generate" or self.chunk_tokens):
            raise ValueError("audio needs task generate, and no chunk_tokens")
        if has_images and not (self.task == "generate" or (self.images and self.pool_task == "plugin")):
            raise ValueError("images need task generate, and GeoTIFF files need task plugin")
        if self.chunk_tokens and (has_images or self.pool_task in ("score", "rerank", "plugin")):
            raise ValueError("chunk_tokens is for texts, not for images, pairs or a plugin's data")
        if self.chunk_overlap and self.chunk_overlap * 2 > (self.chunk_tokens or 0):
            raise ValueError("chunk_overlap needs chunk_tokens, and may be half of it at most")
        return self

    @property
    def reads_whole_files(self) -> bool:
        """Whether its input is documents, images or recordings, and not tables."""
        return self.documents or self.images or self.audio

    @property
    def leaves_chat_open(self) -> bool:
        """Media are always in a message, and only a plain text can be echoed."""
        if self.task != "generate" or self.chat is not None or self.system:
            return False
        return not (
            self.images or self.image_column or self.audio or GenerateParams.join(*self.params).echoes
        )

    @property
    def wraps_texts(self) -> bool:
        """Whether each text is sent as a user's message."""
        return bool(self.system or self.chat or self.chat_by_default)

    def changed(self, **fields: Any) -> Self:
        """Checked again, unlike a copy."""
        return validated(type(self), {name: getattr(self, name) for name in self.model_fields_set} | fields)

    def decisive(self) -> dict[str, Any]:
        given = self.model_dump(mode="json", include={*_DECISIVE, *(["ask"] if self.ask else [])})
        return given | {"chat": self.chat or self.chat_by_default}
