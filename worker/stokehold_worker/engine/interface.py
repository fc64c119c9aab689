"""What the worker needs of an engine.

Coroutines run on the engine's own loop, and cancelling one aborts its work. Each raises
InvalidRequest for bad input and EngineDead when the engine is gone; any other exception
fails that one request as an engine error.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import EmbedRequest, GenerateRequest, PoolRequest
from stokehold_core.jobs.results import Choice, Labelled, Logprob, Transcript, Usage
from stokehold_core.jobs.status import DEFAULT_TENANT, EngineInfo

# A streamed piece of one choice: those fields of `Choice` that it sets, as strict JSON values.
Delta = dict[str, Any]
Fields = dict[str, Any]  # of a result, as JSON values or NumPy arrays


class StartFailure(Exception):
    """The engine did not start. `fatal` when another try cannot help."""

    def __init__(self, cause: str, *, fatal: bool) -> None:
        super().__init__(cause)
        self.fatal = fatal


class EngineDead(Exception):
    """The engine is gone. This says nothing against the request that met it."""


@dataclass(frozen=True, slots=True)
class Context:
    """What the worker, and never the request, decides."""

    id: str  # unique to this request in this attempt
    priority: int = 0  # 0 (first) to 9
    tenant: str = DEFAULT_TENANT
    trace: dict[str, str] | None = None  # W3C trace context headers


@dataclass(slots=True)
class Generation:
    choices: list[Choice]
    usage: Usage
    prompt_logprobs: list[Logprob] | None = None
    truncated: bool = False
    transcript: Transcript | None = None
    labelled: Labelled | None = None


@dataclass(slots=True)
class Embeddings:
    """One row for each input. A refused input is in `errors`, and its row holds no meaning."""

    vectors: NDArray[np.float32]
    prompt_tokens: list[int]
    errors: dict[int, str] = field(default_factory=dict)
    truncated: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Pooling:
    """As `Embeddings`, with one item of `data` for each text or pair. A plugin's `data` is any JSON."""

    task: str
    data: Any  # as `PoolResult` describes; a rerank's are its scores, not yet ranked
    prompt_tokens: list[int]
    errors: dict[int, str] = field(default_factory=dict)
    truncated: list[int] = field(default_factory=list)
    entities: list[list[dict[str, Any]] | None] | None = None  # a token classifier's, for each text


@dataclass(slots=True)
class Tokenizing:
    """What a client needs to count tokens as the engine does."""

    tokenizer: str  # as in tokenizer.json
    lower_case: bool = False
    prefix: str = ""  # the text of the prompt that was named


class Engine(Protocol):
    info: EngineInfo

    async def generate(
        self, request: GenerateRequest, context: Context, on_delta: Callable[[Delta], None] | None = None
    ) -> Generation:
        """With `on_delta`, also report each piece as it comes. The pieces add up to the result."""

    async def embed(self, request: EmbedRequest, context: Context) -> Embeddings: ...

    async def pool(self, request: PoolRequest, context: Context) -> Pooling: ...

    async def tokenizing(self, prompt_name: str | None) -> Tokenizing: ...

    async def set_adapters(self, loras: Mapping[str, str]) -> None:
        """Serve these LoRA adapters from now on, and update `info`. If it raises, nothing has changed."""

    def death(self) -> str | None:
        """Why the engine is dead, or None while it lives. Safe on any thread."""

    def progress(self) -> int:
        """A count that rises with every step of work. Safe on any thread."""

    async def sleep(self) -> None:
        """Give the GPU's memory back. Raises NotImplementedError where the engine cannot."""

    async def wake(self) -> None: ...

    async def close(self) -> None: ...


class OnePassEngine(Engine, Protocol):
    """A generator whose `info` says `packed`."""

    async def in_one_pass(
        self, inputs: list[Any], params: GenerateParams, context: Context
    ) -> Iterator[Fields | None]:
        """For checked inputs whose parameters `may_take_one_pass`. None leaves an input to `generate`."""
