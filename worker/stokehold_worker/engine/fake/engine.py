"""The fake engine. A token is a word."""

import asyncio
import itertools
import json
import os
import time
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import Params
from stokehold_core.jobs.requests import EmbedRequest, GenerateRequest, PoolRequest
from stokehold_core.jobs.results import Usage
from stokehold_core.jobs.status import PRIORITY_STEPS, EngineInfo
from stokehold_core.jobs.token_tasks import TOKEN_TASKS
from stokehold_core.jobs.validation import unknown, validated
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.fake.answer import Answer
from stokehold_worker.engine.fake.options import FakeOptions
from stokehold_worker.engine.fake.words import Vocabulary, content_of, text_of
from stokehold_worker.engine.interface import (
    Context,
    Delta,
    Embeddings,
    EngineDead,
    Generation,
    Pooling,
    StartFailure,
    Tokenizing,
)
from stokehold_worker.engine.pooling.prompts import Prompts
from stokehold_worker.engine.vllm.tokens import too_long

_PROMPTS = Prompts({"prompts": {"query": "query: ", "document": "document: "}})
_DISTINCT_VECTORS = 4096
_WORD_TOKENIZER = {
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
}
_PRIORITIES = {step: name for name, step in PRIORITY_STEPS.items()}


class FakeEngine:
    def __init__(self, options: FakeOptions, name: str = "fake", loras: Collection[str] = ()) -> None:
        self.info = EngineInfo(
            slots=256,
            kinds=["generate", "embed", "pool"],
            revision=options.revision,
            max_model_len=options.max_model_len,
            dimensions=options.dimensions,
            cache_blocks=1,
            has_chat_template=options.has_chat_template,
        )
        self._options, self._name, self._loras = options, name, loras
        self._state: Literal["awake", "asleep", "hung", "dead"] = "awake"
        self._steps = 0
        self._busy_until = 0.0
        self._vocabulary = Vocabulary(options.max_model_len)
        self._batch: asyncio.Task[None] | None = None
        shape = (_DISTINCT_VECTORS, options.dimensions)
        self._vectors = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)

    @classmethod
    async def start(cls, model: ModelSettings) -> Self:
        try:
            options = validated(FakeOptions, model.engine)
        except InvalidRequest as error:
            raise StartFailure(f"engine: {error}", fatal=True) from None
        await asyncio.sleep(options.start_seconds)
        for fault in sorted(options.fault_folder.glob("fail-start*")) if options.fault_folder else ():
            fault.unlink(missing_ok=True)
            raise StartFailure("the fake engine was told to fail its start", fatal=False)
        return cls(options, model.name, model.loras)

    async def generate(
        self, request: GenerateRequest, context: Context, on_delta: Callable[[Delta], None] | None = None
    ) -> Generation:
        self._accept(request, context)
        if request.is_chat and not self._options.has_chat_template:
            raise InvalidRequest("this model has no chat template: send a prompt")
        prompt = text_of(request.input)
        words, truncated = self._fit(prompt, request.params, usual_side="left")
        answer = Answer(request, prompt, words, self._options, context.id)
        await self._begin(prompt, context)
        gated = bool(self._options.wait_on and self._options.wait_on in prompt)
        try:
            if on_delta or gated or self._options.token_seconds:
                for delta in answer.deltas():
                    await self._next_token()
                    _send_to_each_choice(delta, request.size, on_delta)
                    while gated and (folder := self._options.fault_folder) and (folder / "gate").exists():
                        await self._step(0.02)
        finally:
            self._log("end", context)
        _send_to_each_choice(answer.ending(), request.size, on_delta)
        earlier_messages: list[Any] = list(request.input[:-1]) if request.is_chat else []
        usage = Usage(
            prompt_tokens=len(words) + sum(len(content_of(message).split()) for message in earlier_messages),
            completion_tokens=answer.length * request.size,
        )
        choices = [answer.choice(index) for index in range(request.size)]
        logprobs = answer.prompt_logprobs()
        return Generation(choices, usage, logprobs, truncated, answer.transcript(), answer.labelled)

    async def embed(self, request: EmbedRequest, context: Context) -> Embeddings:
        self._accept(request, context)
        use = request.params.input_type
        prefix = _PROMPTS.for_use(use) if use else _PROMPTS.named(request.params.prompt_name)
        texts = [prefix + text_of(prompt) for prompt in request.input]
        await self._begin("\n".join(texts), context)
        if pace := self._options.texts_per_second:
            self._busy_until = max(self._busy_until, time.monotonic()) + len(texts) / pace
            await self._step(self._busy_until - time.monotonic())
        embeddings = self._embed(texts, request.params, request.params.normalize is not False)
        self._log("end", context)
        return embeddings

    def _embed(self, texts: list[str], params: Any, normalize: bool) -> Embeddings:
        if (params.dimensions or 0) > self._options.dimensions:
            raise InvalidRequest(f"dimensions must be at most the model's {self._options.dimensions}")
        rows, tokens, errors, cut = [], [], {}, []
        for index, text in enumerate(texts):
            try:
                words, truncated = self._fit(text, params)
            except InvalidRequest as error:
                words, truncated, errors[index] = [], False, str(error)
            rows.append(zlib.crc32(" ".join(words).encode()) % _DISTINCT_VECTORS)
            tokens.append(len(words))
            if truncated:
                cut.append(index)
        vectors: NDArray[np.float32] = self._vectors[rows, : params.dimensions]
        if normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        if self._options.nan_on:
            vectors[[self._options.nan_on in text for text in texts]] = np.nan
        return Embeddings(vectors, tokens, errors, cut)

    async def pool(self, request: PoolRequest, context: Context) -> Pooling:
        self._accept(request, context)
        await self._begin(str(request.input), context)
        self._log("end", context)
        task = request.task or "classify"
        if task in TOKEN_TASKS:
            return Pooling(task, getattr(self._vocabulary, task)(request.input), [0])
        if task == "plugin":
            return Pooling(task, request.input, [0])
        paired = task in ("score", "rerank")
        if paired:
            pairs = list(zip(itertools.cycle(request.input["queries"]), request.input["documents"]))
            texts = [f"{query} {document}" for query, document in pairs]
        else:
            request.refuse_pairs()
            texts = [text_of(prompt) for prompt in request.input]
        pooled = self._embed(texts, request.params, request.params.use_activation is not False)
        data: list[Any] = pooled.vectors.tolist()
        if paired:
            data = [_overlap(query, document) for query, document in pairs]
        elif task == "classify":
            data = [{"label": f"LABEL_{int(row[0] > 0)}", "probs": _two_classes(row[0])} for row in data]
        elif task != "embed":
            data = [[row] * count for row, count in zip(data, pooled.prompt_tokens, strict=True)]
        return Pooling(task, data, pooled.prompt_tokens, pooled.errors, pooled.truncated)

    async def tokenizing(self, prompt_name: str | None) -> Tokenizing:
        return Tokenizing(json.dumps(_WORD_TOKENIZER), prefix=_PROMPTS.named(prompt_name))

    async def set_adapters(self, loras: Mapping[str, str]) -> None:
        await self._step(0)
        for source in loras.values():
            if os.path.isabs(source) and not os.path.exists(source):
                raise ValueError(f"the folder {source} does not exist")
        self._loras = loras

    def death(self) -> str | None:
        if folder := self._options.fault_folder:
            if (folder / f"die-{os.getpid()}").exists():
                self._state = "dead"
            elif (folder / f"hang-{os.getpid()}").exists():
                self._state = "hung"
        return "the fake engine was told to die" if self._state == "dead" else None

    def progress(self) -> int:
        return self._steps

    async def sleep(self) -> None:
        if self._options.switch_seconds is None:
            raise NotImplementedError
        await self._step(self._options.switch_seconds)
        self._state = "asleep"

    async def wake(self) -> None:
        if self._state == "asleep":
            self._state = "awake"
        await self._step(self._options.switch_seconds or 0)

    async def close(self) -> None:
        self._state = "dead"

    def _accept(self, request: GenerateRequest | EmbedRequest | PoolRequest, context: Context) -> None:
        if self._options.request_log:
            sender = {"tenant": context.tenant, "priority": _PRIORITIES[context.priority]}
            arguments = request.arguments()
            arguments["params"].pop("encoding_format", None)  # the client's choice, and not its caller's
            entry = {"model": self._name, "kind": request.kind} | arguments | sender
            with self._options.request_log.open("a") as log:
                log.write(json.dumps(entry) + "\n")
        # A test fleet's models list no adapters, and stand for models that have any.
        if (lora := request.params.lora) and self._loras and lora not in self._loras:
            raise InvalidRequest(unknown("lora", lora, self._loras))

    def _fit(self, text: str, params: Params, usual_side: str = "right") -> tuple[list[str], bool]:
        """The words that are kept, and whether any were cut."""
        words, limit = text.split() or [text], self._options.max_model_len
        keep = limit if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        kept = words
        if keep is not None:
            kept = words[-keep:] if (params.truncation_side or usual_side) == "left" else words[:keep]
        if len(kept) > limit:
            raise too_long(f"{len(kept)} tokens", limit)
        return kept, len(kept) < len(words)

    async def _begin(self, text: str, context: Context) -> None:
        self._log("start", context)
        options = self._options
        if options.die_on and options.die_on in text:
            self._state = "dead"
        elif options.hang_on and options.hang_on in text:
            self._state = "hung"
        await self._step(options.request_seconds)
        if options.fail_on and options.fail_on in text:
            raise RuntimeError("the fake engine was told to fail this request")

    async def _next_token(self) -> None:
        if not self._options.in_step:
            return await self._step(self._options.token_seconds)
        if self._batch is None or self._batch.done():
            self._batch = asyncio.create_task(self._step(self._options.token_seconds))
        return await asyncio.shield(self._batch)

    async def _step(self, seconds: float) -> None:
        if seconds:
            await asyncio.sleep(seconds)
        if self._state == "hung":
            await asyncio.Event().wait()
        if self._state != "awake":
            raise EngineDead(f"the fake engine is {self._state}")
        self._steps += 1

    def _log(self, event: str, context: Context) -> None:
        if self._options.run_log:
            with self._options.run_log.open("a") as log:
                log.write(f"{event} {context.id} {os.getpid()} {time.time()}\n")


def _send_to_each_choice(delta: Delta, choices: int, on_delta: Callable[[Delta], None] | None) -> None:
    if on_delta:
        for index in range(choices):
            on_delta({"index": index} | delta)


def _overlap(query: str, document: str) -> float:
    asked = set(query.lower().split())
    return len(asked & set(document.lower().split())) / max(1, len(asked))


def _two_classes(logit: float) -> list[float]:
    second = float(1 / (1 + np.exp(-logit)))
    return [1 - second, second]
