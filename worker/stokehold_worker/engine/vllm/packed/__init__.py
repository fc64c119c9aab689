"""Embedding without vLLM's per-request Python: many texts, unpadded, in one pass of the loaded encoder."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from stokehold_core.requests import EmbedRequest
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import Context, Embeddings

Embed = Callable[[EmbedRequest, Context], Awaitable[Embeddings]]


class PackedEmbedder(Protocol):
    slots: int

    def covers(self, request: EmbedRequest) -> bool: ...

    async def embed(self, request: EmbedRequest, context: Context) -> Embeddings: ...

    def progress(self) -> int: ...

    async def close(self) -> None: ...


def engine_arguments(model: ModelSettings) -> dict[str, Any]:
    return {}


async def attach(engine_client: Any, model: ModelSettings, ordinary_embed: Embed) -> PackedEmbedder | None:
    return None
