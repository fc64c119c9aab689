"""The ordinary path of embed and pool jobs: one request to vLLM's scheduler for each input."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import numpy as np
from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids
from vllm.inputs import tokens_input

from stokehold_core.coroutines import together
from stokehold_core.jobs.params import Params
from stokehold_worker.engine.interface import Context
from stokehold_worker.engine.pooling.pooler import Array
from stokehold_worker.engine.vllm import versions
from stokehold_worker.engine.vllm.call import Call
from stokehold_worker.engine.vllm.serving import Serving
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded

_TOKEN_TYPES = "compressed_token_type_ids"  # vLLM's name for where the second token type lies


def token_types(length: int, boundary: int) -> Any:
    """In the form of this release of vLLM: where the second type starts, or where it starts and ends."""
    return compress_token_type_ids([0] * boundary + [1] * (length - boundary))


class PoolCall(Call):
    def __init__(self, serving: Serving, params: Params, context: Context) -> None:
        super().__init__(serving, params, context)
        self.handler_id: str | None = None
        self.handler_inputs: list[tuple[list[int], Any]] = []  # each with its token types

    async def pool_each(self, encoded: Encoded, pooling: Any) -> list[Array]:
        """An output for each input. A refused input has an empty one."""
        arrays = [np.empty(0, np.float32)] * len(encoded.lengths)
        waiting = ((index, ids) for index, ids in enumerate(encoded.rows()) if len(ids))

        async def feed() -> None:
            for index, ids in waiting:
                own = pooling
                if (boundary := int(encoded.boundaries[index])) < len(ids):
                    own = pooling.clone()
                    own.extra_kwargs = {_TOKEN_TYPES: token_types(len(ids), boundary)}
                prompt = tokens_input(ids.tolist(), cache_salt=self.salt)
                async for output in self._encode(prompt, own, f"{self.context.id}-{index}", {}):
                    arrays[index] = output.outputs.data.float().numpy()

        # Two batches keep the engine full. More would only stand in the way of other jobs.
        feeders = min(len(arrays), 2 * self.vllm_config.scheduler_config.max_num_seqs)
        if feeders == 1:
            await feed()
        else:
            await together(feed() for _ in range(feeders))
        return arrays

    async def encode(
        self, prompt: Any, pooling_params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        """What a handler calls, in place of the engine's own."""
        self.handler_id = request_id.rpartition("-")[0]
        ids = prompt.get("prompt_token_ids", [])
        types = (pooling_params.extra_kwargs or {}).get(_TOKEN_TYPES)
        self.handler_inputs.append((ids, token_types(len(ids), len(ids)) if types is None else types))
        async with aclosing(self._encode(prompt, pooling_params, request_id, options)) as outputs:
            async for output in outputs:
                if not output.outputs.data.isfinite().all():  # the handler's JSON would hide it
                    raise RuntimeError("the model's output holds NaN or infinity")
                yield output

    def split_activation(self, pooling: Any) -> tuple[Any, Callable[[Any], Any] | None]:
        """The parameters for the engine, and the activation that is then left for us to apply."""
        if self.serving.activation is None or pooling.task not in ("classify", "token_classify"):
            return pooling, None
        pooling = pooling.clone()
        pooling.verify(self.model_config)
        activation = self.serving.activation if pooling.use_activation else None
        pooling.use_activation = True
        return pooling, activation

    async def _encode(
        self, prompt: Any, pooling: Any, request_id: str, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        pooling, activation = self.split_activation(pooling)
        outputs = self.serving.llm.encode(prompt, pooling, request_id, **self.options(options))
        async with aclosing(outputs):
            async for output in outputs:
                data = versions.pooled(output)
                output.outputs.data = activation(data) if activation else data
                yield output
