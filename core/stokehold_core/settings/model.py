"""One `[models.NAME]` table of the fleet file."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from stokehold_core.validation import Strict

# A name is part of Redis keys and of a queue name, so it holds no separator of either.
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]+$", max_length=200)]


class ModelSettings(Strict):
    name: ModelName  # the table's key
    model: str  # a model id or folder
    aliases: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field(default_factory=list)
    backend: Literal["vllm", "fake"] = "vllm"
    engine: dict[str, Any] = Field(default_factory=dict)  # vLLM's engine and serving arguments
    env: dict[str, str] = Field(default_factory=dict)
    loras: dict[str, str] = Field(default_factory=dict)  # adapter name: its id or folder
    packed: bool = True  # embed on the packed path where the model allows it

    gpus: list[int | str] | None = None  # indices or UUIDs; None takes free ones, [] the CPU
    replicas: PositiveInt = 1
    share: str | None = None  # models with the same value take turns on the same cards

    slots: PositiveInt | None = None  # requests that one worker holds; the engine's own figure by default
    max_backlog: PositiveInt = 1_000_000  # waiting tasks
    result_seconds: PositiveInt = 86_400
    lease_seconds: Annotated[float, Field(ge=1)] = 15
    hang_seconds: PositiveFloat = 60  # a busy engine that shows no progress for this long is restarted
    drain_seconds: Annotated[float, Field(ge=0)] = 20

    # What a request may name. Everything else is refused.
    allow_extra: list[str] = Field(default_factory=list)
    allow_urls: list[str] = Field(default_factory=list)  # URL prefixes
    allow_paths: list[str] = Field(default_factory=list)  # folders on the worker
