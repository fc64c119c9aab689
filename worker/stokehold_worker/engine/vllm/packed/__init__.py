"""Pooling, labels and scoring without vLLM's per-request Python: many inputs in one pass of vLLM's own model.

path ──▶ batcher ──▶ extension ──▶ cpu, cuda ──▶ sharing, forest ──▶ model ──▶ attention
└── the worker ──┘   └──────────────────── vLLM's model process ───────────────────────┘
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.speedups import speedups
from stokehold_worker.engine.vllm.packed.batcher import VALUES_IN_A_BATCH
from stokehold_worker.engine.vllm.packed.path import NotCovered, PackedPath

__all__ = ["EXTENSION", "PackedPath", "attach", "batch_tokens", "engine_arguments"]

logger = logging.getLogger(__name__)

EXTENSION = f"{__name__}.extension.PackedExtension"


def engine_arguments(model: ModelSettings) -> dict[str, Any]:
    """Defaults that the engine must start with."""
    return {"worker_extension_cls": EXTENSION} if model.packed else {}


def batch_tokens(config: Any) -> int:
    """The default `max_num_batched_tokens` on a GPU. vLLM compiles the model for batches up to that size."""
    return min(65_536, max(8192, VALUES_IN_A_BATCH // int(config.get_hidden_size())))


async def attach(
    llm: Any, model: ModelSettings, task: str, find_difference: Callable[[PackedPath], Awaitable[str | None]]
) -> PackedPath | None:
    """The packed path on a started engine, or None, with the reason logged.

    After None, try the ordinary path: if the packed one has broken the device, the start must fail.
    """
    if not (model.packed and speedups.begin("the packed path")):
        return None
    path, name = None, f"{model.name}'s labelling and scoring" if task == "generate" else model.name
    try:
        path = await PackedPath.load(llm, task)
        difference = await find_difference(path)
    except NotCovered as reason:
        logger.info("%s runs on the ordinary path, as %s", name, reason)
    except Exception:
        logger.warning("%s runs on the ordinary path, as the packed one failed", name, exc_info=True)
    else:
        if difference is None:
            logger.info("%s runs on the packed path, %s", name, path.facts.description)
            return path
        logger.warning("%s runs on the ordinary path, as the packed one differs: %s", name, difference)
    if path:
        await path.close()
    return None
