"""What a run is asked to do."""

import codecs
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_INPUTS
from stokehold_core.jobs.params import EmbedParams, GenerateParams, Params, PoolParams
from stokehold_core.jobs.requests import Kind, PoolTask
from stokehold_core.jobs.validation import Strict, unknown, validated

Format = Literal["parquet", "jsonl", "json", "csv", "tsv", "text", "excel", "arrow"]

PARAMS: dict[Kind, type[Params]] = {"generate": GenerateParams, "embed": EmbedParams, "pool": PoolParams}

_MAX_QUESTIONS = 100  # or steps
_MAX_SAMPLES = 10_000  # of one input row, over all steps
_MEDIA = ("images", "image_column", "audio")
_IMPLY_GENERATE = ("ask", "chat", "system", "labels", "json_schema", "samples")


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


def _check_names(names: Iterable[str], what: str) -> None:
    for number, name in enumerate(names):
        if number == _MAX_QUESTIONS:
            raise ValueError(f"give {_MAX_QUESTIONS} {what} at most")
        if not re.fullmatch(r"\w[\w -]{0,99}", name):
            raise ValueError(f"{name!r:.100} is not a name: use up to 100 letters, digits, _, - or spaces")


class Step(dict[str, Any]):
    """One of a run's `steps`, with the options about a model and its prompt, as `run` takes them.

    Or else a `function` from an Arrow table to the columns that it adds, with a `version`.
    """

    def __init__(self, function: Callable[[Any], Any] | None = None, **options: Any) -> None:
        super().__init__(options if function is None else options | {"function": function})


class FunctionOptions(Strict):
    function: Callable[[Any], Any]
    version: str | int
    when: str | None = None
    reads: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    adds: dict[str, Any] | None = None


class ModelOptions(Strict):
    """`stokehold run --help` describes each."""

    model: str | None = None
    task: Kind | None = None
    pool_task: PoolTask | None = None
    params: tuple[Any, ...] = ()  # routes to join, each as a job's `params`
    column: str | None = None
    template: str | None = None
    ask: Annotated[dict[str, str], BeforeValidator(_questions)] = Field(default_factory=dict)
    chat: bool | None = None
    system: str | None = None
    dtype: Literal["float32", "float16"] = "float32"
    json_schema: Any = None  # users call it `schema`, a name that pydantic has taken
    labels: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    when: str | None = None
    samples: PositiveInt | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], *, has_media: bool, others: Iterable[str] = ()) -> Self:
        """Keywords that are parameters of a job join `params`, and win. `others` are names to suggest."""
        names = {name for params in PARAMS.values() for name in (*params.model_fields, *params.synonyms)}
        names.remove("labels")  # which also gives the output its columns
        fields = {name: value for name, value in given.items() if name in names}
        own = {name: value for name, value in given.items() if name not in names and value is not None}
        if "schema" in own:
            own["json_schema"] = own.pop("schema")
        for name in own.keys() - cls.model_fields.keys():
            raise InvalidRequest(unknown("option", name, ["schema", *cls.model_fields, *others, *names]))
        if isinstance(own.get("model"), os.PathLike):
            own["model"] = os.fspath(own["model"])
        if own.get("task") in get_args(PoolTask) and own["task"] != "embed":  # as `Client.pool` spells it
            own |= {"task": "pool", "pool_task": own["task"]}
        if has_media or any(map(own.get, _IMPLY_GENERATE)):
            own.setdefault("task", "generate")
        elif own.get("dtype") == "float16":
            own.setdefault("task", "embed")
        routes = own["params"] if isinstance(own.get("params"), tuple) else (own.get("params"),)
        return validated(cls, own | {"params": tuple(filter(None, (*routes, fields)))})

    @field_validator("ask")
    @classmethod
    def _named_questions(cls, questions: dict[str, str]) -> dict[str, str]:
        _check_names(questions, "questions")
        for name in (name for name, template in questions.items() if not template):
            raise ValueError(f"{name} has no template")
        return questions

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.column and self.template:
            raise ValueError("give column or template, not both: a template names its own columns")
        if self.ask and (self.column or self.template):
            raise ValueError("ask excludes column and template: each question is a whole template")
        for name in filter(lambda name: getattr(self, name), _IMPLY_GENERATE):
            if self.task != "generate":
                raise ValueError(f"{name.removeprefix('json_')} needs task generate")
        if self.pool_task and self.task != "pool":
            raise ValueError("pool_task needs task pool")
        if self.chat is False and self.system:
            raise ValueError("a system message needs a chat, so leave out no-chat")
        if self.labels and self.json_schema is not None:
            raise ValueError("give schema or labels, not both: a schema's property can have an enum")
        if self.dtype != "float32" and self.task != "embed":
            raise ValueError("dtype needs task embed")
        return self


class RunOptions(Strict):
    """`stokehold run --help` describes each. A plain run has one step, with no name."""

    steps: Mapping[str, ModelOptions | FunctionOptions] = Field(default_factory=lambda: {"": ModelOptions()})
    fleet: Any = None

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
    preview: Annotated[int, Field(ge=1, le=10_000)] | None = None

    batch_size: Annotated[int, Field(ge=1, le=MAX_INPUTS)] | None = None
    group_window: NonNegativeInt | None = None
    tenant: str | None = None
    stop_after_failures: NonNegativeInt = 1000
    retry_failed: bool = False
    overwrite: bool = False
    update: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        own = {name: value for name, value in given.items() if name in cls.model_fields and value is not None}
        rest = {name: value for name, value in given.items() if name not in cls.model_fields}
        has_media = any(map(own.get, _MEDIA))
        plain = ModelOptions.of(rest, has_media=has_media and "steps" not in own, others=cls.model_fields)
        if "steps" not in own:
            if plain.when or plain.samples:
                raise InvalidRequest("when and samples are options of a step: give steps")
            return validated(cls, own | {"steps": {"": plain}})
        for name in plain.model_dump(exclude_defaults=True):
            raise InvalidRequest(f"with steps, {name.removeprefix('json_')} is an option of each step")
        return validated(cls, own | {"steps": _parse_steps(own["steps"], has_media=has_media)})

    @property
    def model_steps(self) -> dict[str, ModelOptions]:
        return {name: step for name, step in self.steps.items() if isinstance(step, ModelOptions)}

    @property
    def copies(self) -> int:
        """The output's rows for each of the input's."""
        return prod(step.samples or 1 for step in self.model_steps.values())

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str) -> str:
        delimiter = "\t" if given in ("\\t", "tab") else given
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise ValueError("give one character, such as ';', or 'tab'; not a quote or a line end")
        return delimiter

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
        if self.update and self.overwrite:
            raise ValueError("update and overwrite exclude each other: only one keeps answers")
        if self.update and self.limit is not None:
            raise ValueError("update and limit exclude each other: the rows past the limit would be removed")
        if sum(map(bool, (self.documents, self.images, self.audio, self.format or self.image_column))) > 1:
            raise ValueError("documents, audio and images exclude each other, and the options for tables")
        if self.chunk_overlap and self.chunk_overlap * 2 > (self.chunk_tokens or 0):
            raise ValueError("chunk_overlap needs chunk_tokens, and may be half of it at most")
        if self.copies > _MAX_SAMPLES:
            raise ValueError(f"the steps' samples may make {_MAX_SAMPLES:,} rows of one at most")
        return self

    @model_validator(mode="after")
    def _fits_its_first_step(self) -> Self:
        first, has_images = next(iter(self.steps.values())), self.images or self.image_column
        if isinstance(first, FunctionOptions):
            if has_images or self.audio or self.chunk_tokens:
                raise ValueError("images, audio and chunks are for the first step, which must have a model")
            return self
        if self.audio and (first.task != "generate" or self.chunk_tokens):
            raise ValueError("audio needs task generate, and no chunk_tokens")
        if has_images and not (first.task == "generate" or (self.images and first.pool_task == "plugin")):
            raise ValueError("images need task generate, and GeoTIFF files need task plugin")
        if self.chunk_tokens and (has_images or first.pool_task in ("score", "rerank", "plugin")):
            raise ValueError("chunk_tokens is for texts, not for images, pairs or a plugin's data")
        return self


def _parse_steps(given: Any, *, has_media: bool) -> dict[str, ModelOptions | FunctionOptions]:
    tables = _read_steps(Path(given)) if isinstance(given, str | os.PathLike) else given
    if not isinstance(tables, Mapping):
        raise InvalidRequest("steps: give a dict, or a file of tables such as [steps.answer]")
    steps: dict[str, ModelOptions | FunctionOptions] = {}
    for name, table in tables.items():
        try:
            _check_names([*steps, name], "steps")
            if not isinstance(table, Mapping):
                raise InvalidRequest('give its options; a function goes in Step(function, version="1")')
            for option in (option for option in ("ask", *RunOptions.model_fields) if option in table):
                raise InvalidRequest(f"{option} is not an option of a step")
            if "function" in table:
                steps[name] = validated(FunctionOptions, dict(table))
            elif table.get("model"):
                steps[name] = ModelOptions.of(table, has_media=has_media and not steps)
            else:
                raise InvalidRequest("name its model")
        except (InvalidRequest, ValueError, TypeError) as error:
            raise InvalidRequest(f"step {name!s:.100}: {error}") from None
    if not any(isinstance(step, ModelOptions) for step in steps.values()):
        raise InvalidRequest("steps: at least one must have a model")
    return steps


def _read_steps(file: Path) -> Any:
    try:
        tables = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file} cannot be read as TOML: {error}") from None
    for name in tables.keys() - {"steps"}:
        raise InvalidRequest(f"{file}: {unknown('key', name, ['steps'])}; a step is [steps.NAME]")
    steps = tables.get("steps")
    for table in steps.values() if isinstance(steps, dict) else ():
        if isinstance(table, dict) and isinstance(table.get("schema"), str):
            table["schema"] = file.parent / table["schema"]
    return steps
