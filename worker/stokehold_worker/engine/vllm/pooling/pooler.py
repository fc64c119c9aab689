"""Embed and pool jobs on vLLM: tokenise, and run on the packed path or the ordinary one."""

import dataclasses
import logging
from functools import partial
from typing import Any

import msgspec
import numpy as np
import orjson
import torch
from vllm.entrypoints.pooling.pooling.protocol import IOProcessorRequest
from vllm.platforms import current_platform
from vllm.pooling_params import PoolingParams

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import EmbedParams, PoolParams
from stokehold_core.jobs.requests import PoolRequest, Prompt
from stokehold_worker.engine.interface import Context, Pooling
from stokehold_worker.engine.pooling.pooler import Array, Pooler, Work
from stokehold_worker.engine.vllm import packed
from stokehold_worker.engine.vllm.packed.batcher import Head
from stokehold_worker.engine.vllm.packed.check import find_difference
from stokehold_worker.engine.vllm.pooling.pairs import PairTokenizer, score_by_handler
from stokehold_worker.engine.vllm.pooling.plugin import forget, staged
from stokehold_worker.engine.vllm.pooling.pool_call import PoolCall
from stokehold_worker.engine.vllm.serving import Serving
from stokehold_worker.engine.vllm.tokenizing.batch import SAMPLES, BatchTokenizer
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded

logger = logging.getLogger(__name__)

_SEQUENCE_TASKS = ("embed", "classify")  # one output for each input
_TEXT_TASKS = (*_SEQUENCE_TASKS, "token_embed", "token_classify")


class VllmPooler(Pooler):
    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._config = serving.llm.model_config
        labels = getattr(self._config.hf_config, "id2label", None) or {}
        super().__init__(serving.model.name, serving.pipeline, serving.tokens.tokenizer, labels)
        self.limit = serving.tokens.limit
        self._plugin = serving.handlers.serving_pooling.io_processors.get("plugin")
        self.own_task = self._config.get_pooling_task(serving.tasks)
        self.tasks = [task for task in _TEXT_TASKS if task in serving.tasks]
        self.tasks += ["score", "rerank"] if serving.handlers.serving_scores else []
        self.tasks += ["plugin"] if hasattr(self._plugin, "io_processor") else []
        self.widths: dict[str, int] = {}  # of an output, for each of the model's sequence tasks
        self.packed: packed.PackedPath | None = None
        self._packed_task = "embed" if "embed" in self.tasks else self.own_task
        self._tokenizer = BatchTokenizer(serving.tokens, on_gpu=not current_platform.is_cpu())
        self._pairs: PairTokenizer | None = None

    async def start(self) -> None:
        """Warms the engine up, and takes the quicker ways that give the same answers."""
        if self.own_task not in _TEXT_TASKS:
            return
        params = PoolParams(truncate_prompt_tokens=-1)
        texts: list[Prompt] = [*SAMPLES] if self._serving.tokens.tokenizer else [[0]]
        samples = [await self._tokenizer.encode(texts, params, priority=0)]
        for task in {self.own_task, *_SEQUENCE_TASKS}.intersection(self.tasks):
            call = PoolCall(self._serving, params, Context("warm-up"))
            self.widths[task] = (await call.pool_each(samples[0], PoolingParams(task=task)))[0].shape[-1]
        if self.own_task == "classify" and self._tokenizer.is_quick_for(texts):
            self._pairs = await PairTokenizer.checked(self._serving, self._tokenizer)
        if self._pairs:
            samples.append(await self._pairs.encode(SAMPLES[:1], SAMPLES, params, priority=0))
        elif self.own_task == "classify" and "score" in self.tasks:
            logger.info("%s runs on the ordinary path, as only vLLM's handler can read its pairs", self._name)
            return
        llm, model = self._serving.llm, self._serving.model
        check = partial(find_difference, self._ordinary_outputs, samples, self._config)
        self.packed = await packed.attach(llm, model, self._packed_task, check)
        if self.packed is None and self._packed_task in _SEQUENCE_TASKS:
            await self._ordinary_outputs(samples[0], Head(True))

    async def _ordinary_outputs(self, encoded: Encoded, head: Head) -> Array:
        """What the engine itself gives, with no activation of ours."""
        serving = dataclasses.replace(self._serving, activation=None)
        call = PoolCall(serving, PoolParams(), Context("packed-check"))
        asked = {"use_activation": head.use_activation, "dimensions": head.dimensions}
        return np.stack(await call.pool_each(encoded, PoolingParams(task=self._packed_task, **asked)))

    def progress(self) -> int:
        return self._tokenizer.chunks_done + (self.packed.batcher.batches if self.packed else 0)

    async def close(self) -> None:
        if self.packed:
            await self.packed.close()
        await self._tokenizer.close()

    async def pool(self, request: PoolRequest, context: Context) -> Pooling:
        if (request.task or self.own_task) == "plugin" and "plugin" in self.tasks:
            return await self._run_plugin(PoolCall(self._serving, request.params, context), request)
        return await super().pool(request, context)

    async def run(self, work: Work) -> Pooling:
        params, priority = work.params, work.context.priority
        queries = [work.prompt + query for query in work.queries or ()]
        reads_pairs = queries and self._pairs and self._tokenizer.is_quick_for(queries + work.texts)
        if queries and (params.extra or not reads_pairs):
            if work.task != "score":
                raise InvalidRequest("these pairs cannot be classified: they are too long, or have `extra`")
            params = params.model_copy(update={"use_activation": work.use_activation})
            return await score_by_handler(self._serving, queries, work.texts, params, work.context)
        call = PoolCall(self._serving, params, work.context)
        pooling = self._pooling_params(
            call, "classify" if queries else work.task, params, work.use_activation
        )
        if self._pairs and queries:
            encoded = await self._pairs.encode(queries, work.texts, params, priority)
        else:
            texts = [work.prompt + text if isinstance(text, str) else text for text in work.texts]
            encoded = await self._tokenizer.encode(texts, params, priority)
        data: Any
        if pooling.task in _SEQUENCE_TASKS:
            data = await self._outputs(call, encoded, params, pooling)
            data = data[:, 0].tolist() if work.task == "score" else data
        else:
            with call.refusals():
                data = await call.pool_each(encoded, pooling)
        return Pooling(work.task, data, encoded.lengths.tolist(), encoded.errors, encoded.truncated)

    async def _run_plugin(self, call: PoolCall, request: PoolRequest) -> Pooling:
        with call.refusals():
            async with staged(request.input, self._serving.access, self._config) as data:
                try:
                    body = call.body(IOProcessorRequest, {"data": data})
                    async with call.tokenizer_slot():
                        response = await call.through(self._serving.handlers.serving_pooling)(body)
                finally:
                    forget(self._plugin.io_processor, call.handler_id)
        tokens = sum(len(ids) for ids, _ in call.handler_inputs)
        return Pooling("plugin", orjson.loads(response.body)["data"], [tokens])

    async def _outputs(
        self, call: PoolCall, encoded: Encoded, params: EmbedParams | PoolParams, pooling: Any
    ) -> Array:
        """A row for each input, from the packed path where it can be. A refused input's row is zeros."""
        outputs = np.zeros(
            (len(encoded.lengths), pooling.dimensions or self.widths[pooling.task]), np.float32
        )
        left = encoded.lengths > 0
        if self.packed and pooling.task == self._packed_task and not params.extra:
            fitting = left & (encoded.lengths <= self.packed.facts.max_tokens)
            for_engine, activation = call.split_activation(pooling)
            head = Head(for_engine.use_activation, for_engine.dimensions, call.salt or "")
            rows = await self.packed.run(encoded.only(fitting), head, call.context.priority)
            if rows is not None:
                outputs[fitting] = activation(torch.from_numpy(rows)).numpy() if activation else rows
                # Attention over shared prefixes spreads one input's NaN to others, which then go alone.
                shares = self.packed.facts.shares_up_to > 0
                left[fitting] = shares and ~np.isfinite(rows).all(axis=1)
        if left.any():
            with call.refusals():
                outputs[left] = await call.pool_each(encoded.only(left), pooling)
        return outputs

    def _pooling_params(
        self, call: PoolCall, task: str, params: EmbedParams | PoolParams, use_activation: bool | None
    ) -> Any:
        with call.refusals():
            pooling = PoolingParams(**call.extra(PoolingParams.__struct_fields__))
            if params.extra:  # a value of the wrong type would otherwise fail where the engine decodes it
                pooling = msgspec.convert(msgspec.to_builtins(pooling), PoolingParams)
            pooling.task, pooling.use_activation = task, use_activation
            if task == "embed" and (params.dimensions or 0) > self.widths[task]:
                raise InvalidRequest(f"dimensions can be at most this model's {self.widths[task]}")
            # Some clients always send `dimensions`, and the full width needs no support from the model.
            is_whole = task == "embed" and params.dimensions == self.widths[task]
            pooling.dimensions = None if is_whole and not self._config.is_matryoshka else params.dimensions
            pooling.verify(self._config)
        return pooling
