"""Embed and pool jobs on the model's own library: tokenise, cut or refuse, batch, and apply the last step."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_worker.engine.interface import Pooling
from stokehold_worker.engine.library.batcher import Batcher
from stokehold_worker.engine.library.network import EXAMPLE, Form, Network, Tokens
from stokehold_worker.engine.pooling.pipeline import Pipeline
from stokehold_worker.engine.pooling.pooler import Array, Pooler, Work
from stokehold_worker.engine.pooling.spans import LONGEST_TEXT
from stokehold_worker.engine.vllm.tokens import too_long

T = TypeVar("T")

_MOST_TOKENS = 2**17  # for a model that has no limit of its own
_CHUNK_INPUTS = 128  # are tokenised at a time; an urgent request may wait for them


class LibraryPooler(Pooler):
    def __init__(
        self, name: str, pipeline: Pipeline, network: Network, batcher: Batcher, most: int | None
    ) -> None:
        super().__init__(name, pipeline, network.tokenizer, getattr(network.config, "id2label", None) or {})
        self._network, self._batcher = network, batcher
        self.chunks_done = 0
        self.own_task = str(pipeline.task)
        self.tasks = [self.own_task]
        self.width: int = self._check_padding().shape[-1]
        if self.own_task == "embed" and any(module.name == "Pooling" for module in pipeline.modules):
            self.tasks += ["token_embed"]
        if self.own_task == "embed" or (self.own_task, self.width) == ("classify", 1):
            self.tasks += ["score", "rerank"]
        # Wherever the model's files state a limit, it shows in what the library keeps of a long text.
        self._limits: dict[str | None, int] = {}
        for role in (None, "query", "document") if self.own_task == "embed" else (None,):
            [kept] = network.tokenize(Form(self.own_task, role=role), ["a " * _MOST_TOKENS])
            self._limits[role] = min(kept.shape[1], most or _MOST_TOKENS)
        self.limit = self._limits[None]
        self._thread = ThreadPoolExecutor(1, "tokenise")  # a tokenizer holds the options of its last call
        self._turns: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def _check_padding(self) -> Array:
        """Compares a batch of ours with what the library makes of a text alone. Returns that output."""
        network, form = self._network, Form(self.own_task)
        tokens = network.tokenize(form, [EXAMPLE, "The stokers kept the boilers fed, day and night."])
        [alone] = network.forward(form, {})  # of the form's example
        is_unpadded = self.own_task == "classify" and getattr(network.config, "pad_token_id", 0) is None
        together = network.run(form, tokens[:1] if is_unpadded else tokens)[0]
        if not np.linalg.norm(together - alone) <= 0.05 * max(float(np.linalg.norm(alone)), 1):
            raise ValueError("its answer to a text changes in a batch")
        return together

    async def on_tokenizers_thread(self, priority: int, work: Callable[..., T], *args: Any) -> T:
        """The thread works in order of arrival, so each priority has one piece of work there at a time."""
        async with self._turns[priority]:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    async def run(self, work: Work) -> Pooling:
        params, priority = work.params, work.context.priority
        if params.lora or params.extra:
            raise InvalidRequest(f"model {self._name!r} runs on sentence-transformers, with no lora or extra")
        if params.dimensions and (work.task != "embed" or params.dimensions > self.width):
            raise InvalidRequest(f"dimensions is for embedding, and at most this model's {self.width}")
        form = Form(work.task, bool(work.queries), work.prompt, work.role)
        found = Pooling(work.task, None, [0] * len(work.texts))
        fitted: dict[int, Tokens] = {}
        for first in range(0, len(work.texts), _CHUNK_INPUTS):
            fitted |= await self.on_tokenizers_thread(priority, self._fit, work, form, first, found)
        rows = [np.zeros(0 if work.task.startswith("token_") else self.width, np.float32)] * len(work.texts)
        batched = await self._batcher.run(form, [*fitted.values()], priority)
        for index, output in zip(fitted, batched, strict=True):
            if isinstance(output, Exception):
                found.errors[index] = f"the model cannot run it: {output!r:.500}"
            else:
                rows[index], found.prompt_tokens[index] = output, fitted[index].shape[1]
        if work.task.startswith("token_"):
            found.data = [self._last_step(matrix, work) for matrix in rows]
        else:
            outputs = self._last_step(np.stack(rows)[:, : params.dimensions], work)
            found.data = outputs[:, 0].tolist() if work.task == "score" else outputs
        return found

    def _last_step(self, outputs: Array, work: Work) -> Array:
        is_usual = work.task != "embed" or self._pipeline.normalizes
        if not (is_usual if work.use_activation is None else work.use_activation):
            return np.ascontiguousarray(outputs)
        if work.task.endswith("embed"):
            step = torch.nn.functional.normalize(torch.from_numpy(outputs), dim=-1)
        elif self._pipeline.activation == "Softmax":
            step = torch.from_numpy(outputs).softmax(-1)
        else:
            step = getattr(torch.nn, self._pipeline.activation)()(torch.from_numpy(outputs))
        return np.ascontiguousarray(step)

    def _fit(self, work: Work, form: Form, first: int, found: Pooling) -> dict[int, Tokens]:
        """The tokens of one chunk's inputs. Those that are cut or refused are noted in `found`."""
        params, limit = work.params, self._limits[work.role]
        keep = limit if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        side = params.truncation_side or self._usual_side
        options = {} if params.add_special_tokens is not False else {"add_special_tokens": False}
        fitted, texts = {}, {}
        for index, text in enumerate(work.texts[first : first + _CHUNK_INPUTS], first):
            if isinstance(text, list):
                fitted[index] = self._network.from_ids(form, text)
                continue
            sides = [work.queries[index % len(work.queries)], text] if work.queries else [text]
            if (size := max(map(len, sides))) > LONGEST_TEXT and not keep:
                found.errors[index] = str(too_long(f"{size} characters", limit))
                continue
            sides = [part[-LONGEST_TEXT:] if side == "left" else part[:LONGEST_TEXT] for part in sides]
            texts[index] = tuple(sides) if work.queries else sides[0]

        def tokenize(indexes: list[int], **cut: Any) -> None:
            if indexes:
                tokens = self._network.tokenize(form, [texts[index] for index in indexes], **options, **cut)
                fitted.update(zip(indexes, tokens, strict=True))

        tokenize([*texts], truncation=True, max_length=2**31)  # with no length, it logs a false alarm
        long = [index for index, tokens in fitted.items() if keep and tokens.shape[1] > keep]
        self._network.cut_at(side)
        tokenize([index for index in long if index in texts], max_length=keep)
        for index in long:  # ids that were given, and what has no special tokens to spare
            fitted[index] = fitted[index][:, slice(-(keep or 0), None) if side == "left" else slice(keep)]
        for index, tokens in fitted.items():
            try:
                self._check(tokens[0], limit)
            except InvalidRequest as error:
                found.errors[index] = str(error)
        self.chunks_done += 1
        found.truncated += [index for index in sorted(long) if index not in found.errors]
        return {index: tokens for index, tokens in fitted.items() if index not in found.errors}

    def _check(self, ids: Tokens, limit: int) -> None:
        if len(ids) > limit:
            raise too_long(f"{len(ids)} tokens", limit)
        if not len(ids):
            raise InvalidRequest("the input has no tokens")
        self._network.check_ids(ids, "the input")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
