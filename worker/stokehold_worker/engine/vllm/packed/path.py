"""The packed path's side in the worker: it loads the path, and gives it up if a batch fails."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stokehold_worker.engine.interface import EngineDead
from stokehold_worker.engine.vllm.packed.batcher import CPU_PACE, GPU_PACE, Batcher, Finished, Head, Step
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2
_TASKS = ("embed", "classify", "generate")


class NotCovered(Exception):
    """Why this model or setting stays on the ordinary path."""


@dataclass(frozen=True, slots=True)
class Facts:
    """What the model's process says of the model."""

    width: int  # of one output
    on_gpu: bool
    max_tokens: int  # in one batch; a longer input takes the ordinary path
    window: int = 0  # the widest sliding window, if there is one
    shares_up_to: int = 0  # the longest input that can share a prefix
    description: str = ""


class PackedPath:
    def __init__(self, facts: Facts, step: Step, is_dead: Callable[[], bool]) -> None:
        self.facts = facts
        # A narrow model ends a task in less time than the next needs to arrive and be tokenised.
        self.slots = (16_384 if facts.width < 768 else 8192) if facts.on_gpu else 512
        self.pace = (GPU_PACE if facts.on_gpu else CPU_PACE).within(facts.max_tokens)
        self.batcher = Batcher(step, facts.width, self.pace, shares=facts.shares_up_to > 0)
        self._is_dead = is_dead
        self._has_reported = False
        self._watcher = asyncio.create_task(self._watch())

    @classmethod
    async def load(cls, llm: Any, task: str) -> Self:
        config = llm.vllm_config
        for reason, holds in {
            f"its task is {task}, which has no single output for an input": task not in _TASKS,
            "it runs on several GPUs": config.parallel_config.world_size_across_dp > 1,
            "it has LoRA adapters": config.lora_config is not None,
            "it takes more than text": config.model_config.is_multimodal_model,
            "it decodes speculatively": config.speculative_config is not None,
            "its logprobs_mode is not raw_logprobs": config.model_config.logprobs_mode != "raw_logprobs",
        }.items():
            if holds:
                raise NotCovered(reason)
        (loaded,) = await llm.collective_rpc("packed_load", args=(task,))
        if "refusal" in loaded:
            raise NotCovered(loaded["refusal"])

        async def step(*batch: Any) -> Finished:
            (finished,) = await llm.collective_rpc("packed_step", args=batch)
            return Finished(*finished)

        return cls(Facts(**loaded), step, is_dead=lambda: bool(llm.errored))

    async def run(self, encoded: Encoded, head: Head, priority: int) -> NDArray[np.float32] | None:
        """The outputs, or None once a batch has failed: the ordinary path then takes over."""
        try:
            return await self.batcher.run(encoded, head, priority)
        except Exception as error:
            if isinstance(error, EngineDead) or self._is_dead():
                raise EngineDead("vLLM's engine is gone") from error
            if error is not self.batcher.failure:
                raise
            # vLLM outlives an error in our code. If the device is broken, its own next step shows that.
            if not self._has_reported:
                self._has_reported = True
                logger.error("The packed path failed, so work goes on by the ordinary path: %s", error)
            return None

    async def close(self) -> None:
        self._watcher.cancel()
        self.batcher.fail(EngineDead("the engine is closed"))
        figures = self.batcher.tokens, self.batcher.batches, self.batcher.device_seconds
        logger.info("The packed path ran %d tokens in %d batches, in %.1f s of device time", *figures)

    async def _watch(self) -> None:
        # vLLM never answers a call that was under way when its engine died.
        while not self._is_dead():
            await asyncio.sleep(_WATCH_SECONDS)
        self.batcher.fail(EngineDead("vLLM's engine is gone"))
