"""Pairs of a query and a document, as vLLM's scoring handler reads them, and as we do more quickly."""

import asyncio
import dataclasses
import logging
from typing import Any, Self

import orjson
from vllm.entrypoints.pooling.scoring.protocol import ScoreQueriesDocumentsRequest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import Params, PoolParams
from stokehold_worker.engine.interface import Context, Pooling
from stokehold_worker.engine.vllm.pooling.pool_call import PoolCall, token_types
from stokehold_worker.engine.vllm.serving import Serving
from stokehold_worker.engine.vllm.tokenizing.batch import SAMPLES, BatchTokenizer
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded
from stokehold_worker.engine.vllm.tokenizing.text import Inputs
from stokehold_worker.engine.vllm.versions import pair_template

logger = logging.getLogger(__name__)

_PLACEHOLDER = "\ue000"  # a private-use character, which no template holds


class PairTokenizer:
    """A cross-encoder's pairs: joined by the tokenizer's special tokens, or written into a template."""

    def __init__(self, serving: Serving, tokenizer: BatchTokenizer) -> None:
        self._tokenizer = tokenizer
        self._has_types = "token_type_ids" in serving.tokens.tokenizer.model_input_names
        self._template: list[str] | None = None  # the text before, between and after the two
        reader = getattr(serving.handlers.serving_scores, "io_processor", None)  # if it has one label
        template = reader and pair_template(reader)
        if reader and (template or reader.supports_score_template or not reader.use_sep_token):
            text, _ = reader.get_score_prompt(_PLACEHOLDER, _PLACEHOLDER, {}, template)
            self._template = text.split(_PLACEHOLDER)

    @classmethod
    async def checked(cls, serving: Serving, tokenizer: BatchTokenizer) -> Self | None:
        """One that gives the same tokens as vLLM's handler, or None, with the reason logged."""
        try:
            pairs = cls(serving, tokenizer)
            if not serving.handlers.serving_scores:
                return pairs
            keeps = [None] if pairs._template else [-1, 16]  # the handler would cut the end off a template
            for keep, query, document in zip(keeps, SAMPLES, SAMPLES[1:], strict=False):
                params = PoolParams(truncate_prompt_tokens=keep)
                call = PoolCall(serving, params, Context("pair-check"))
                await _ask_handler(call, [query], [document], params)
                ours = await pairs.encode([query], [document], params, priority=0)
                if call.handler_inputs != [
                    (ours.ids.tolist(), token_types(len(ours.ids), ours.boundaries[0]))
                ]:
                    raise ValueError(f"their tokens differ with the parameters {params.given()}")
        except Exception as error:
            logger.warning("our reading of %s's pairs is not vLLM's: %r", serving.model.name, error)
            return None
        return pairs

    async def encode(
        self, queries: list[str], documents: list[Any], params: Params, priority: int
    ) -> Encoded:
        if len(queries) == 1:
            queries = queries * len(documents)
        options = self._tokenizer.options(params)._replace(template=self._template)
        encoded = await self._tokenizer.encode_quickly(Inputs(documents, queries), options, priority)
        if not self._has_types:
            encoded.boundaries = encoded.lengths
        return encoded


async def score_by_handler(
    serving: Serving, queries: list[str], documents: list[str], params: Params, context: Context
) -> Pooling:
    """For any model and parameters. One query's documents go together, unless one of them is refused."""
    if len(queries) == 1:
        try:
            return await _ask_handler(PoolCall(serving, params, context), queries, documents, params)
        except InvalidRequest:
            queries = queries * len(documents)

    scores = Pooling("score", [None] * len(documents), [0] * len(documents))

    async def score_alone(index: int) -> None:
        call = PoolCall(serving, params, dataclasses.replace(context, id=f"{context.id}-{index}"))
        try:
            alone = await _ask_handler(call, [queries[index]], [documents[index]], params)
        except InvalidRequest as error:
            scores.errors[index] = str(error)
        else:
            scores.data[index], scores.prompt_tokens[index] = alone.data[0], alone.prompt_tokens[0]
            scores.truncated += [index] if alone.truncated else []

    await asyncio.gather(*map(score_alone, range(len(documents))))
    return scores


async def _ask_handler(call: PoolCall, queries: list[str], documents: list[str], params: Params) -> Pooling:
    tokens = call.serving.tokens
    for text in (*queries, *documents):
        tokens.check_size([text])
    if params.truncation_side not in (None, side := tokens.tokenizer.truncation_side):
        raise InvalidRequest(f"these pairs can be cut only on the {side}")  # or they lose special tokens
    fields = params.model_dump(include={"truncate_prompt_tokens", "use_activation"})
    keep = tokens.limit if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
    if keep and keep > tokens.limit:  # the handler would refuse it; for a text it just cuts nothing that fits
        keep = fields["truncate_prompt_tokens"] = None
    try:
        with call.refusals():
            body = call.body(
                ScoreQueriesDocumentsRequest, {"queries": queries, "documents": documents} | fields
            )
            async with call.tokenizer_slot():
                response = await call.through(call.serving.handlers.serving_scores)(body)
    except InvalidRequest as error:
        if "maximum context length" in str(error):
            raise tokens.too_long("too many tokens") from None
        raise
    scores = [item["score"] for item in orjson.loads(response.body)["data"]]
    lengths = [len(ids) for ids, _ in call.handler_inputs]
    # The handler says neither which tokens were whose, nor whether it cut a pair. So the first pair bears
    # them all, and counts as cut if any fills the allowance.
    counts = [sum(lengths)] + [0] * (len(scores) - 1)
    return Pooling("score", scores, counts, truncated=[0] if keep and max(lengths) >= keep else [])
