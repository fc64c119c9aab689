"""A request's texts or pairs to token ids that are known to fit the model. Each input fails alone."""

import asyncio
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import Params
from stokehold_core.jobs.requests import Prompt
from stokehold_worker.engine.vllm import tokens
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded
from stokehold_worker.engine.vllm.tokenizing.processes import TokenizerPool
from stokehold_worker.engine.vllm.tokenizing.text import (
    WORD_GAP,
    Inputs,
    Options,
    TextRules,
    TextTokenizer,
    Tokens,
)

logger = logging.getLogger(__name__)

SAMPLES = [
    "Bees make honey.",
    "  Ça coûte 12,50 €\u00a0à Zürich?\n東京の天気 ",
    "It's 2 o'clock,  they said.\r\n\tA 1234567 b_c, é e\u0301 Привет мир. 🐝 x",
    "The stokers kept the boilers fed. " * 4,
]
_SAMPLE_PARAMS = [
    Params(truncate_prompt_tokens=-1),
    Params(truncate_prompt_tokens=8),
    Params(truncate_prompt_tokens=8, truncation_side="left"),
    Params(truncate_prompt_tokens=8, truncation_side="right", add_special_tokens=False),
]
_INLINE_CHARACTERS = 2048  # so little is tokenised sooner than another process can be asked
_CHUNK_CHARACTERS = 100_000  # an urgent request may wait for one chunk; smaller ones cost the loop more
LONGEST_TEXT = 1_000_000  # characters; `Tokens.fit` cuts or refuses a longer one unread
_MESSAGE_CHARACTERS = 256  # so many take about as long to tokenise as a message does to render
_MOST_PROCESSES, _MOST_FOR_A_GENERATOR = 12, 6


class BatchTokenizer:
    """Uses our own processes if they give vLLM's ids at start, and otherwise vLLM's tokenizer on threads."""

    def __init__(self, reference: tokens.Tokens, on_gpu: bool, for_generator: bool = False) -> None:
        self.chunks_done = 0
        self._reference = reference
        self._own: tuple[TextTokenizer, TokenizerPool] | None = None
        spare_cores = len(os.sched_getaffinity(0)) * 3 // 4 if on_gpu else 1
        size = min(max(spare_cores, 1), _MOST_FOR_A_GENERATOR if for_generator else _MOST_PROCESSES)
        for rules in _rules_to_try(reference.tokenizer, for_generator):
            if tokenizer := self._checked(rules):
                pool = TokenizerPool(rules, size)
                if on_gpu and for_generator:  # or the first long prompt would wait seconds for it
                    pool.start_one()
                self._own = tokenizer, pool
                logger.info("texts are tokenised in processes%s", ", word by word" if rules.by_word else "")
                break
        else:
            logger.info("texts are tokenised on threads, by vLLM's tokenizer")

    @property
    def is_quick(self) -> bool:
        return self._own is not None

    def is_quick_for(self, texts: list[Any]) -> bool:
        return self.is_quick and max(map(len, texts)) <= LONGEST_TEXT

    async def encode(self, texts: list[Prompt], params: Params, priority: int) -> Encoded:
        if self.is_quick_for(texts):
            return await self.encode_quickly(Inputs(texts), self.options(params), priority)
        return await self._reference.run(priority, sum(map(len, texts)), self._one_by_one, texts, params)

    def options(self, params: Params) -> Options:
        keep = self._reference.limit if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        special_tokens = params.add_special_tokens is not False
        return Options(keep, params.truncation_side, special_tokens, self._reference.lower_case)

    async def encode_quickly(self, inputs: Inputs, options: Options, priority: int) -> Encoded:
        assert self._own
        in_place, processes = self._own
        sizes = np.array(list(map(_characters_of_chat if options.chat else len, inputs.texts)))
        if inputs.queries:
            sizes += [len(query) for query in inputs.queries]

        async def encode_elsewhere(chunk: Inputs) -> Tokens:
            part = await processes.encode(chunk, options, priority)
            self.chunks_done += 1
            return part

        if sizes.sum() <= _INLINE_CHARACTERS:
            parts = [in_place.encode(inputs, options)]
        else:
            parts = await asyncio.gather(*map(encode_elsewhere, _chunks(inputs, sizes)))
        encoded = Encoded.join(parts)
        self._refuse_misfits(encoded)
        return encoded

    async def close(self) -> None:
        if self._own:
            await self._own[1].close()

    def _refuse_misfits(self, encoded: Encoded) -> None:
        reference, lengths = self._reference, encoded.lengths
        if (
            lengths.min() > 0
            and lengths.max() <= reference.limit
            and encoded.ids.max() < reference.vocabulary
        ):
            return
        errors = {}
        for index, ids in enumerate(encoded.rows()):
            try:
                reference.check_fit(ids.tolist())
            except InvalidRequest as error:
                errors[index] = str(error)
        encoded.refuse(errors)

    def _one_by_one(self, texts: list[Prompt], params: Params) -> Encoded:
        parts, errors = [], {}
        for index, text in enumerate(texts):
            try:
                ids, is_cut = self._reference.fit(text, params)
            except InvalidRequest as error:
                ids, is_cut, errors[index] = [], False, str(error)
            parts.append(
                Tokens(np.array(ids, np.int32).tobytes(), [len(ids)], [len(ids)], [0] if is_cut else [])
            )
        encoded = Encoded.join(parts)
        encoded.errors = errors
        return encoded

    def _checked(self, rules: TextRules) -> TextTokenizer | None:
        """A tokenizer of ours, if it gives the same ids as vLLM's."""
        specials = " a ".join(self._reference.tokenizer.all_special_tokens[:8])
        texts: list[Prompt] = [*SAMPLES, f"a {specials} a"]
        try:
            tokenizer = TextTokenizer(rules)
            for params in _SAMPLE_PARAMS:
                ours = Encoded.join([tokenizer.encode(Inputs(texts), self.options(params))])
                self._refuse_misfits(ours)
                theirs = self._one_by_one(texts, params)
                if not (np.array_equal(ours.ids, theirs.ids) and ours.truncated == theirs.truncated):
                    return None
        except Exception:
            logger.warning("our tokeniser cannot use this model's tokenizer", exc_info=True)
            return None
        return tokenizer


def _rules_to_try(tokenizer: Any, generates: bool) -> Iterator[TextRules]:
    """The quickest first."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or getattr(tokenizer, "split_special_tokens", False):
        return
    if not has_token_across_words(backend):
        yield TextRules(backend.to_str(), tokenizer.truncation_side, by_word=True, generates=generates)
    yield TextRules(backend.to_str(), tokenizer.truncation_side, generates=generates)


def has_token_across_words(backend: Any) -> bool:
    """Such a token may be too rare for any sample to show, so the whole vocabulary is searched."""
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    if backend.normalizer:
        added += [backend.normalizer.normalize_str(content) for content in added]
    decoded = backend.decode_batch([[token] for token in backend.get_vocab().values()])
    return any(map(WORD_GAP.search, added + decoded))


def _characters_of_chat(chat: Any) -> int:
    return sum(_MESSAGE_CHARACTERS + len(message["content"]) for message in chat)


def _chunks(inputs: Inputs, sizes: Any) -> Iterator[Inputs]:
    first = size = 0
    for end, length in enumerate(sizes.tolist(), 1):
        size += length
        if size >= _CHUNK_CHARACTERS or end == len(sizes):
            yield Inputs(inputs.texts[first:end], inputs.queries and inputs.queries[first:end])
            first, size = end, 0
