"""Embed and pool jobs, from a request to a back end's `run`, and from its outputs to the answer."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import EmbedParams, PoolParams
from stokehold_core.jobs.requests import EmbedRequest, PoolRequest, Prompt
from stokehold_worker.engine.interface import Context, Embeddings, Pooling
from stokehold_worker.engine.pooling.pipeline import Pipeline
from stokehold_worker.engine.pooling.prompts import ROLES, Prompts
from stokehold_worker.engine.pooling.spans import Spans

Array = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Work:
    """Texts, or pairs if there are `queries`: one, or one for each text."""

    task: str  # embed, classify, score, token_embed or token_classify
    texts: list[Any]
    params: EmbedParams | PoolParams
    use_activation: bool | None
    context: Context
    queries: list[str] | None = None
    prompt: str = ""  # before each text, or each query of a pair
    role: str | None = None  # query or document


class Pooler(ABC):
    tasks: list[str]
    own_task: str
    limit: int  # the most tokens in an input

    def __init__(self, name: str, pipeline: Pipeline, tokenizer: Any, labels: dict[int, str]) -> None:
        self.prompts = Prompts(pipeline.settings)
        self._name, self._pipeline, self._labels = name, pipeline, labels
        self._backend_tokenizer = getattr(tokenizer, "backend_tokenizer", None)
        self._usual_side: str = getattr(tokenizer, "truncation_side", "right")

    @abstractmethod
    async def run(self, work: Work) -> Pooling:
        """Its `data` has an output for each input: a matrix's row, a score, or for a token task a matrix."""

    async def embed(self, request: EmbedRequest, context: Context) -> Embeddings:
        params = request.params
        work = Work("embed", request.input, params, params.normalize, context)
        if params.input_type:
            work = self._for_use(work, params.input_type)
        else:
            work = replace(work, prompt=self.prompts.named(params.prompt_name))
        if work.prompt and (params.prompt_name or params.input_type) and not _are_texts(work.texts):
            raise InvalidRequest("prompt_name needs texts, not token ids")
        found = await self._run_texts(work)
        return Embeddings(found.data, found.prompt_tokens, found.errors, found.truncated)

    async def pool(self, request: PoolRequest, context: Context) -> Pooling:
        task, params = request.task or self.own_task, request.params
        if task not in self.tasks:
            tasks = ", ".join(self.tasks)
            raise InvalidRequest(f"model {self._name!r} cannot run the task {task!r}; its tasks are: {tasks}")
        work = Work(task, request.input, params, params.use_activation, context, prompt=self.prompts.default)
        if task in ("score", "rerank"):
            return replace(await self._run_pairs(replace(work, task="score"), request), task=task)
        if task == "classify" and isinstance(request.input, dict) and "score" not in self.tasks:
            found = await self._run_pairs(work, request)
        else:
            request.refuse_pairs()
            if params.max_tokens_per_doc or params.unit_scores:
                raise InvalidRequest(f"max_tokens_per_doc and unit_scores are for pairs, and {task} has none")
            found = await self._run_texts(work)
        if task == "classify":
            rows = zip(found.data.argmax(axis=1).tolist(), found.data.tolist(), strict=True)
            found.data = [{"label": self._labels.get(best), "probs": probs} for best, probs in rows]
        elif task == "embed":
            found.data = list(found.data)
        elif task == self._pipeline.task == "token_classify" and self._backend_tokenizer:
            found.entities = await asyncio.to_thread(self._entities, work, found)
        return found

    def _for_use(self, work: Work, input_type: str) -> Work:
        return replace(work, prompt=self.prompts.for_use(input_type), role=ROLES.get(input_type))

    async def _run_texts(self, work: Work) -> Pooling:
        params, keep = work.params, work.params.truncate_prompt_tokens
        if not (work.prompt and keep and params.truncation_side == "left" and _are_texts(work.texts)):
            return await self.run(work)

        def cut_behind_the_prompt() -> list[str]:
            room = (self.limit if keep == -1 else keep) - self._spans.count(work.prompt)
            return [self._spans.end_of(text, room) for text in work.texts]

        params = params.model_copy(update={"truncation_side": "right"})
        texts = await asyncio.to_thread(cut_behind_the_prompt)
        return _noting_cuts(await self.run(replace(work, texts=texts, params=params)), work.texts, texts)

    async def _run_pairs(self, work: Work, request: PoolRequest) -> Pooling:
        params, whole = request.params, request.input["documents"]
        if params.dimensions or params.add_special_tokens is False:
            raise InvalidRequest("pairs take neither dimensions nor add_special_tokens")
        work = replace(work, texts=whole, queries=request.input["queries"])
        if most := params.max_tokens_per_doc:
            texts = await asyncio.to_thread(lambda: [self._spans.start_of(text, most) for text in whole])
            work = replace(work, texts=texts)
        is_unit = params.unit_scores and work.task == "score"
        if self.own_task == "embed":
            found = await self._compare(work)
        else:
            needs_logits = is_unit and self.own_task == "classify"
            found = await self.run(replace(work, use_activation=False) if needs_logits else work)
        if is_unit:
            found.data = self._between_0_and_1(torch.tensor([score or 0.0 for score in found.data])).tolist()
        return _noting_cuts(found, whole, work.texts)

    async def _compare(self, pairs: Work) -> Pooling:
        """An embedder's score is the similarity of its two vectors."""
        assert pairs.queries
        work = replace(pairs, task="embed", queries=None, use_activation=None)
        own_id = replace(work.context, id=f"{work.context.id}-query")
        asked, found = await asyncio.gather(
            self._run_texts(
                self._for_use(replace(work, texts=pairs.queries, context=own_id), "search_query")
            ),
            self._run_texts(self._for_use(work, "search_document")),
        )
        scores = _similarity(
            self._pipeline.similarity, torch.from_numpy(asked.data), torch.from_numpy(found.data)
        )
        # Whatever concerns a query is told of the first pair that holds it.
        for index, tokens in enumerate(asked.prompt_tokens):
            found.prompt_tokens[index] += tokens
        errors = found.errors | {index: f"its query: {error}" for index, error in asked.errors.items()}
        truncated = sorted({*found.truncated, *asked.truncated})
        return Pooling("score", scores.tolist(), found.prompt_tokens, errors, truncated)

    def _between_0_and_1(self, scores: Any) -> Any:
        """In the same order. Other scores than logits and cosines are large, so a sigmoid would make ties."""
        if self.own_task == "classify":
            return scores.double().sigmoid()
        is_cosine = self.own_task == "embed" and self._pipeline.similarity == "cosine"
        return (1 + (scores.clamp(-1, 1) if is_cosine else torch.nn.functional.softsign(scores.double()))) / 2

    def _entities(self, work: Work, found: Pooling) -> list[list[dict[str, Any]] | None]:
        special, side = work.params.add_special_tokens is not False, work.params.truncation_side
        entities: list[list[dict[str, Any]] | None] = [None] * len(work.texts)
        for index, (text, rows) in enumerate(zip(work.texts, found.data, strict=True)):
            if isinstance(text, str) and index not in found.errors:
                probs = torch.from_numpy(rows).softmax(-1).numpy() if work.use_activation is False else rows
                entities[index] = self._spans.entities(
                    text, probs, self._labels, special, side or self._usual_side
                )
        return entities

    def tokenizer_json(self) -> str:
        if self._backend_tokenizer is None:
            raise InvalidRequest("this model has no Hugging Face tokenizer")
        return str(self._backend_tokenizer.to_str())

    @cached_property
    def _spans(self) -> Spans:
        return Spans(self.tokenizer_json())


def _are_texts(inputs: list[Prompt]) -> bool:
    return all(isinstance(text, str) for text in inputs)


def _noting_cuts(found: Pooling, whole: list[str], kept: list[str]) -> Pooling:
    if kept is not whole:
        cut = (index for index, text in enumerate(kept) if len(text) < len(whole[index]))
        found.truncated = sorted({*found.truncated, *cut} - found.errors.keys())
    return found


def _similarity(name: str, queries: Any, documents: Any) -> Any:
    """As sentence-transformers defines each."""
    if name == "dot":
        return (queries * documents).sum(1)
    if name in ("euclidean", "manhattan"):
        return -(queries - documents).norm(p=2 if name == "euclidean" else 1, dim=1)
    return torch.cosine_similarity(queries, documents)
