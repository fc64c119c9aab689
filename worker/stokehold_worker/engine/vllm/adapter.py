"""The engine interface over one vLLM engine, which runs in a child process."""

import asyncio
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import EmbedRequest, GenerateRequest, PoolRequest
from stokehold_core.jobs.status import EngineInfo
from stokehold_core.jobs.token_tasks import TOKEN_TASKS
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import (
    Context,
    Delta,
    Embeddings,
    EngineDead,
    Fields,
    Generation,
    Pooling,
    StartFailure,
    Tokenizing,
)
from stokehold_worker.engine.pooling.pipeline import Pipeline
from stokehold_worker.engine.vllm.source import Source
from stokehold_worker.engine.vllm.starting import early_import, environment, failures
from stokehold_worker.engine.vllm.starting.error_log import ErrorLog

if TYPE_CHECKING:
    from stokehold_worker.engine.vllm.generating.generation import Generator
    from stokehold_worker.engine.vllm.generating.one_pass import OnePass
    from stokehold_worker.engine.vllm.loras import Loras
    from stokehold_worker.engine.vllm.pooling.pooler import VllmPooler

# Python's default of a few hundred has it collect many times in each engine step.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


class VllmEngine:
    info: EngineInfo
    _loras: "Loras"

    def __init__(self, model: ModelSettings) -> None:
        self._model = model
        self._resources = AsyncExitStack()
        self._errors = ErrorLog()
        self._llm: Any = None
        self._generator: Generator | None = None
        self._one_pass: OnePass | None = None
        self._pooler: VllmPooler | None = None
        self._steps = 0

    @classmethod
    async def start(cls, model: ModelSettings, source: Source, pipeline: Pipeline) -> Self:
        environment.before_import(model, source)
        gpus_were_busy = failures.gpus_are_busy()
        engine = cls(model)
        gc.disable()  # a start makes millions of lasting objects, and hardly any garbage
        try:
            engine._resources.enter_context(engine._errors)
            await engine._load(source, pipeline)
            await engine._warm_up()
        except BaseException as error:
            reported = engine._errors.first()
            await engine.close()
            if isinstance(error, StartFailure) or not isinstance(error, Exception):
                raise
            raise failures.explain(error, reported, gpus_were_busy) from error
        finally:
            gc.enable()
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        return engine

    async def _load(self, source: Source, pipeline: Pipeline) -> None:
        hand_to_vllm = None
        if early_import.is_wanted(self._model):
            waiting = early_import.waiting_process(self._model, pipeline.architecture)
            hand_to_vllm = self._resources.enter_context(waiting)
        with environment.log_levels_kept():
            from stokehold_worker.engine.vllm.versions import check_release

            check_release()  # before the imports that a wrong release may break
            from stokehold_worker.engine.vllm.generating.generation import Generator
            from stokehold_worker.engine.vllm.generating.one_pass import OnePass
            from stokehold_worker.engine.vllm.loras import Loras
            from stokehold_worker.engine.vllm.pooling.pooler import VllmPooler
            from stokehold_worker.engine.vllm.serving import GENERATING_TASKS, serve
            from stokehold_worker.engine.vllm.token_tasks import run_token_task

            if hand_to_vllm:
                hand_to_vllm()
        with environment.log_levels_kept():  # apart from the imports, so that what the start logs is shown
            serving = await self._resources.enter_async_context(serve(self._model, source, pipeline))
        self._llm, self._tokens = serving.llm, serving.tokens
        self._loras = Loras(serving, source)
        self._run_token_task = partial(run_token_task, serving)
        self._count_steps()
        batch = self._llm.vllm_config.scheduler_config.max_num_seqs
        if GENERATING_TASKS.intersection(serving.tasks):
            self._generator = Generator(serving)
            if one_pass := await OnePass.start(serving):
                self._one_pass = one_pass
                self._resources.push_async_callback(one_pass.path.close)
            # A few requests end in each step, and their successors must already wait in the engine.
            slots, kinds, dimensions = batch + max(4, batch // 8), ["generate"], None
        else:
            self._pooler = VllmPooler(serving)
            self._resources.push_async_callback(self._pooler.close)
            await self._pooler.start()
            packed, dimensions = self._pooler.packed, self._pooler.widths.get("embed")
            slots = packed.slots if packed else 2 * batch  # the whole batch ends in each step
            kinds = ["embed", "pool"] if dimensions else ["pool"]
        self.info = EngineInfo(
            slots=slots,
            kinds=kinds,
            revision=source.revision,
            max_model_len=self._llm.model_config.max_model_len,
            dimensions=dimensions,
            packed=bool(self._one_pass or (self._pooler and self._pooler.packed)),
            cache_blocks=self._cache_blocks(),
            has_chat_template=await self._generator.has_chat_template() if self._generator else None,
        )

    def _cache_blocks(self) -> int | None:
        config = self._llm.vllm_config
        is_one_engine = config.parallel_config.data_parallel_size == 1  # or vLLM gives the sum of them all
        return config.cache_config.num_gpu_blocks if is_one_engine else None

    def _count_steps(self) -> None:
        # An unstreamed request yields nothing until it ends, and vLLM's statistics may be switched off.
        receive = self._llm.engine_core.get_output_async

        async def receive_and_count() -> Any:
            outputs = await receive()
            self._steps += 1
            return outputs

        self._llm.engine_core.get_output_async = receive_and_count

    async def _warm_up(self) -> None:
        if self._generator:
            await self._generator.warm_up()
        if self._model.share and self._llm.model_config.enable_sleep_mode:
            # The first sleep pins host memory and takes many times longer than the later ones.
            await self.sleep()
            await self.wake()

    async def generate(
        self, request: GenerateRequest, context: Context, on_delta: Callable[[Delta], None] | None = None
    ) -> Generation:
        if self._generator is None:
            raise self.info.wrong_kind(self._model.name, "generate")
        with self._blaming_death(), self._loras.in_use(request.params.lora):
            return await self._generator.generate(request, context, on_delta)

    async def in_one_pass(
        self, inputs: list[Any], params: GenerateParams, context: Context
    ) -> Iterator[Fields | None]:
        assert self._one_pass
        with self._blaming_death():
            return await self._one_pass.answer(inputs, params, context)

    async def embed(self, request: EmbedRequest, context: Context) -> Embeddings:
        if self._pooler is None or "embed" not in self._pooler.tasks:
            raise self.info.wrong_kind(self._model.name, "embed")
        with self._blaming_death(), self._loras.in_use(request.params.lora):
            return await self._pooler.embed(request, context)

    async def pool(self, request: PoolRequest, context: Context) -> Pooling:
        if request.task in TOKEN_TASKS:
            return await self._run_token_task(request, context)
        if self._pooler is None:
            raise self.info.wrong_kind(self._model.name, "pool")
        with self._blaming_death(), self._loras.in_use(request.params.lora):
            return await self._pooler.pool(request, context)

    async def tokenizing(self, prompt_name: str | None) -> Tokenizing:
        backend = getattr(self._tokens.tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise InvalidRequest("this model has no Hugging Face tokenizer")
        prefix = self._pooler.prompts.named(prompt_name) if self._pooler else ""
        return Tokenizing(await asyncio.to_thread(backend.to_str), self._tokens.lower_case, prefix)

    async def set_adapters(self, loras: Mapping[str, str]) -> None:
        await self._loras.change_to(loras)
        self.info = self.info.model_copy(update={"revision": self._loras.source.revision})

    def death(self) -> str | None:
        if self._llm is not None and not self._llm.errored:
            return None
        return self._errors.first() or "vLLM's engine process ended"

    @contextmanager
    def _blaming_death(self) -> Iterator[None]:
        """A dying engine raises all sorts of errors. None may count against the request that met it."""
        try:
            yield
        except Exception as error:
            if cause := self.death():
                raise EngineDead(cause) from error
            raise

    def progress(self) -> int:
        batches = self._one_pass.path.batcher.batches if self._one_pass else 0
        return self._steps + batches + (self._pooler.progress() if self._pooler else 0)

    async def sleep(self) -> None:
        if not self._llm.model_config.enable_sleep_mode:
            raise NotImplementedError("vLLM's sleep mode is off, or this platform has none")
        with self._blaming_death():
            await self._llm.sleep(level=1)

    async def wake(self) -> None:
        if self._llm.model_config.enable_sleep_mode:
            with self._blaming_death():
                await self._llm.wake_up()

    async def close(self) -> None:
        self._llm = None
        await self._resources.aclose()
