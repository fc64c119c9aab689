"""The engine interface over a model that runs in the worker's own process, on one GPU or the CPU."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal

import pydantic
import torch

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import EmbedRequest, GenerateRequest, PoolRequest
from stokehold_core.jobs.status import EngineInfo
from stokehold_core.jobs.token_tasks import TOKEN_TASKS
from stokehold_core.jobs.validation import describe
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import (
    Context,
    Delta,
    Embeddings,
    Generation,
    Pooling,
    StartFailure,
    Tokenizing,
)
from stokehold_worker.engine.library.batcher import Batcher
from stokehold_worker.engine.library.network import Network
from stokehold_worker.engine.library.pooling import LibraryPooler
from stokehold_worker.engine.pooling.pipeline import Pipeline
from stokehold_worker.engine.pooling.spans import LONGEST_TEXT
from stokehold_worker.engine.vllm.source import hub_access

logger = logging.getLogger(__name__)

# The tokens in a batch, which an urgent input may wait for, and the inputs to hold. Fewer are slower.
_ON_GPU, _ON_CPU = (16_384, 4096), (1024, 512)
_TAKEN_ELSEWHERE = {"gpu_memory_utilization", "hf_overrides", "hf_token", "revision", "tokenizer_revision"}


class Arguments(pydantic.BaseModel):
    """Those of vLLM's arguments that mean something here."""

    dtype: Literal["auto", "float32", "float", "float16", "half", "bfloat16"] = "auto"
    max_model_len: pydantic.PositiveInt | None = None
    max_num_batched_tokens: pydantic.PositiveInt | None = None
    trust_remote_code: bool = False


class LibraryEngine:
    def __init__(self, model: ModelSettings, pipeline: Pipeline, revision: str | None, reason: str) -> None:
        try:
            arguments = Arguments.model_validate(model.engine)
        except pydantic.ValidationError as error:
            raise StartFailure(f"engine: {describe(error)}", fatal=True) from None
        if ignored := model.engine.keys() - Arguments.model_fields.keys() - _TAKEN_ELSEWHERE:
            logger.warning("sentence-transformers has no use for %s", ", ".join(sorted(ignored)))
        access = {key: hub_access(model)[key] for key in ("revision", "token")}
        overrides, trust = model.engine.get("hf_overrides", {}), arguments.trust_remote_code
        self._network = Network(
            model.model, pipeline, arguments.dtype, overrides, trust_remote_code=trust, **access
        )
        budget, slots = _ON_CPU if self._network.device.type == "cpu" else _ON_GPU
        self._batcher = Batcher(
            self._network.run, arguments.max_num_batched_tokens or budget, window=slots // 2
        )
        self._pooler = LibraryPooler(
            model.name, pipeline, self._network, self._batcher, arguments.max_model_len
        )
        embeds = pipeline.task == "embed"
        self.info = EngineInfo(
            slots=slots,
            kinds=["embed", "pool"] if embeds else ["pool"],
            revision=revision,
            max_model_len=self._pooler.limit,
            dimensions=self._pooler.width if embeds else None,
            backend_reason=reason,
        )
        self._name = model.name

    async def generate(
        self, request: GenerateRequest, context: Context, on_delta: Callable[[Delta], None] | None = None
    ) -> Generation:
        raise self.info.wrong_kind(self._name, "generate")

    async def embed(self, request: EmbedRequest, context: Context) -> Embeddings:
        if "embed" not in self.info.kinds:
            raise self.info.wrong_kind(self._name, "embed")
        return await self._pooler.embed(request, context)

    async def pool(self, request: PoolRequest, context: Context) -> Pooling:
        if request.task not in TOKEN_TASKS:
            return await self._pooler.pool(request, context)
        data = await self._pooler.on_tokenizers_thread(context.priority, self._run_token_task, request)
        return Pooling(str(request.task), data, prompt_tokens=[0])

    def _run_token_task(self, request: PoolRequest) -> dict[str, Any]:
        tokenizer, fields = self._network.tokenizer, request.input
        if "messages" in fields:
            raise InvalidRequest("this model takes no conversation: give a prompt")
        if (size := len(fields.get("prompt", fields.get("tokens")))) > LONGEST_TEXT:
            raise InvalidRequest(f"the input is {size} long, over the limit of {LONGEST_TEXT}")
        if request.task == "detokenize":
            self._network.check_ids(fields["tokens"], "tokens")
            return {"prompt": tokenizer.decode(fields["tokens"])}
        special = request.params.add_special_tokens is not False
        ids = tokenizer.encode(fields["prompt"], add_special_tokens=special, verbose=False)
        words = tokenizer.convert_ids_to_tokens(ids) if fields.get("return_token_strs") else None
        return {"count": len(ids), "max_model_len": self._pooler.limit, "tokens": ids, "token_strs": words}

    async def tokenizing(self, prompt_name: str | None) -> Tokenizing:
        tokenizer = await self._pooler.on_tokenizers_thread(0, self._pooler.tokenizer_json)
        return Tokenizing(tokenizer, prefix=self._pooler.prompts.named(prompt_name))

    async def set_adapters(self, loras: Mapping[str, str]) -> None:
        if loras:
            raise ValueError("sentence-transformers runs this model, and takes no LoRA adapters")

    def death(self) -> str | None:
        return self._batcher.death

    def progress(self) -> int:
        return self._batcher.batches + self._pooler.chunks_done

    async def sleep(self) -> None:
        if self._network.device.type != "cuda":
            raise NotImplementedError("only a GPU has memory to give back")
        await asyncio.to_thread(self._network.model.cpu)
        torch.cuda.empty_cache()

    async def wake(self) -> None:
        await asyncio.to_thread(self._network.model.to, self._network.device)

    async def close(self) -> None:
        await self._batcher.close()
        self._pooler.close()
