"""Embedding without vLLM's per-request Python: many texts, unpadded, in one pass of the loaded encoder.

embedder ──▶ tokenizer_pool (tokens) ──▶ batcher ──▶ internals ──▶ encoder, cuda (kernels)
└───────────────── the worker ─────────────────────┘└──── vLLM's model process ────┘
"""

import logging
from typing import Any

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.packed.check import find_difference
from stokehold_worker.engine.vllm.packed.embedder import Embed, PackedEmbedder

__all__ = ["PackedEmbedder", "attach", "engine_arguments"]

logger = logging.getLogger(__name__)

_EXTENSION = f"{__name__}.internals.PackedExtension"


def engine_arguments(model: ModelSettings) -> dict[str, Any]:
    """Defaults that the engine must start with."""
    return {"worker_extension_cls": _EXTENSION} if model.packed else {}


async def attach(engine_client: Any, model: ModelSettings, ordinary_embed: Embed) -> PackedEmbedder | None:
    """The packed path on a started engine, or None, with the reason logged."""
    if not model.packed:
        return None

    from stokehold_worker.engine.vllm.packed.internals import NotCovered, describe

    packed = None
    try:
        loaded, notes = await describe(engine_client)
        packed = PackedEmbedder(loaded, ordinary_embed)
        difference = await find_difference(packed, ordinary_embed, loaded)
    except NotCovered as reason:
        logger.info("%s embeds by the ordinary path, as %s", model.name, reason)
    except Exception:
        logger.warning("%s embeds by the ordinary path, as the packed one failed", model.name, exc_info=True)
    else:
        if difference is None:
            logger.info("%s embeds by the packed path%s", model.name, "".join(f", {note}" for note in notes))
            return packed
        logger.warning(
            "%s embeds by the ordinary path, as the packed one differs: %s", model.name, difference
        )
    if packed:
        await packed.close()
    return None
