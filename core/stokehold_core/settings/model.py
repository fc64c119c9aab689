"""One `[models.NAME]` table of the fleet file."""

import json
import re
from collections import Counter
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from stokehold_core.jobs.validation import Strict

NAME_CHARACTERS = "A-Za-z0-9_./-"
_MOST_REPLICAS = 256
_TABLES = ("hf_overrides", "pooler_config")  # the engine's arguments that a worker reads and adds to


def _plain_name(name: str) -> str:
    # A name is part of Redis keys and of a queue name, so it holds no separator of either.
    if not re.fullmatch(f"[{NAME_CHARACTERS}]+", name):
        raise ValueError("use only letters, digits and _ . / - here; an alias may hold anything")
    return name


def _gpu(given: object) -> object:
    if re.fullmatch(r"[0-9]{1,4}", str(given)):
        return int(str(given))
    if not (isinstance(given, str) and re.fullmatch(r"(GPU|MIG)-[\w/-]+", given)):
        raise ValueError(f"{given!r:.50} is neither an index, such as 0, nor a UUID, such as 'GPU-8f6a...'")
    return given


def _all_or_listed(given: object) -> object:
    if isinstance(given, list | tuple):
        return [_gpu(name) for name in given]
    if given != "all":
        raise ValueError('give a list of GPUs, such as [0, 1], or "all"')
    return given


def _auto_or_count(given: object, count: ValidatorFunctionWrapHandler) -> object:
    try:
        return count(given)
    except ValidationError:  # a union's own error names each of its parts
        raise ValueError(f'give a number from 1 to {_MOST_REPLICAS}, or "auto"') from None


Replicas = Annotated[
    Annotated[int, Field(ge=1, le=_MOST_REPLICAS)] | Literal["auto"], WrapValidator(_auto_or_count)
]
ModelName = Annotated[str, Field(max_length=200), AfterValidator(_plain_name)]
Label = Annotated[str, Field(min_length=1, max_length=200)]
Gpus = Annotated[list[int | str] | Literal["all"], BeforeValidator(_all_or_listed)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
VariableValue = Annotated[str, Field(pattern=r"^[^\x00]*$", coerce_numbers_to_str=True)]


class Workload(Strict):
    """Roughly what a run will ask of a model."""

    prompt_tokens: NonNegativeInt = 0
    answer_tokens: NonNegativeInt = 0  # if the model generates
    is_open_ended: bool = False  # there is more, and nobody knows how much

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            answer_tokens=self.answer_tokens + other.answer_tokens,
            is_open_ended=self.is_open_ended or other.is_open_ended,
        )

    def outgrows(self, other: "Workload") -> bool:
        """Whether it is so much more that it may deserve another kind of start."""
        is_double = (
            self.prompt_tokens > 2 * other.prompt_tokens or self.answer_tokens > 2 * other.answer_tokens
        )
        return is_double or self.is_open_ended > other.is_open_ended


class ModelSettings(Strict):
    name: ModelName  # the table's key
    model: Annotated[str, Field(min_length=1)]  # a model id or folder
    model_json: str | None = None  # Triton's file, which `load_fleet` has joined into `model` and `engine`
    aliases: list[Label] = Field(default_factory=list)
    backend: Literal["vllm", "sentence-transformers", "fake"] = "vllm"  # vllm gives way where it must
    engine: dict[str, Any] = Field(default_factory=dict)  # vLLM's engine and serving arguments
    env: dict[VariableName, VariableValue] = Field(default_factory=dict)
    loras: dict[str, str] = Field(default_factory=dict)  # adapter name: its id or folder
    imports: list[str] = Field(default_factory=list)  # modules that connect to Celery's signals
    packed: bool = True  # embed on the packed path where the model allows it
    fast_decode: bool = True  # generate in bursts, and read shared prefixes once, where the model allows it

    gpus: Gpus | None = None  # None takes a free one for each replica, [] the CPU
    replicas: Replicas = 1
    share: Label | None = None  # models with the same value take turns on the same GPUs
    max_wait_seconds: PositiveFloat = 120  # for such a turn
    max_loaded: PositiveInt | None = None  # models of its share in host memory; by default, as many as fit
    idle_seconds: PositiveFloat | None = None  # load on the first job, and unload after this long with none
    workload: Workload | None = None  # a run with no stack up sets it

    slots: PositiveInt | None = None  # requests that one worker holds; the engine's own figure by default
    max_backlog: PositiveInt = 1_000_000  # waiting tasks
    result_seconds: PositiveInt = 86_400
    lease_seconds: Annotated[float, Field(ge=1)] = 7
    hang_seconds: PositiveFloat = 60  # a busy engine that shows no progress for this long is restarted
    drain_seconds: Annotated[float, Field(ge=0)] = 20
    start_seconds: PositiveFloat = 3600  # a start that takes longer, with its download, is tried again
    retry_seconds: PositiveFloat = 1  # the first pause after a failure; it doubles, up to 64 times this

    # What a request may name. Everything else is refused.
    allow_extra: list[str] = Field(default_factory=list)
    allow_urls: list[str] = Field(default_factory=list)  # URL prefixes
    allow_paths: list[str] = Field(default_factory=list)  # folders on the worker

    @model_validator(mode="before")
    @classmethod
    def _engine_arguments_go_under_engine(cls, table: Any) -> Any:
        """Only a worker knows vLLM's arguments. Any key that is not a typo for one of ours may be one."""
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields and not get_close_matches(
                str(key)[:100], cls.model_fields, cutoff=0.8
            ):
                raise ValueError(f"unknown key {key!r:.100}; an argument of vLLM belongs under `engine`")
        return table

    @field_validator("engine")
    @classmethod
    def _one_spelling(cls, engine: dict[str, Any]) -> dict[str, Any]:
        names = [argument_name(key) for key in engine]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{name} is given twice")
        if "model" in names:
            raise ValueError("`model` belongs in the model's own table, not among the engine's arguments")
        engine = dict(zip(names, engine.values(), strict=True))
        for name in _TABLES:
            if (table := engine.pop(name, None)) is not None:
                engine[name] = _table(name, table)
        return engine

    @field_validator("env")
    @classmethod
    def _no_gpus_by_variable(cls, env: dict[str, str]) -> dict[str, str]:
        if "CUDA_VISIBLE_DEVICES" in env:
            raise ValueError("name the GPUs in `gpus`, not in CUDA_VISIBLE_DEVICES")
        return env


def argument_name(key: str) -> str:
    """`--max-model-len` as `max_model_len`."""
    return key.lstrip("-").replace("-", "_")


def _table(name: str, given: object) -> dict[str, Any]:
    """It may be written as JSON, as on vLLM's command line."""
    with suppress(ValueError):
        if isinstance(table := json.loads(given) if isinstance(given, str) else given, dict):
            return table
    raise ValueError(f"{name} must be a table, or a JSON object as text")
