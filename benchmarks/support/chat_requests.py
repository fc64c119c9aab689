"""Prompts of a given length in a model's own tokens."""

import random
from functools import cache
from typing import Any

from benchmarks.support.common import chat_lengths

Work = list[tuple[str, int]]  # a prompt, and the number of tokens to answer with


@cache
def single_token_words(model: str) -> list[str]:
    tokenizer = _tokenizer(model)
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [piece for piece in pieces if piece.startswith(" ") and piece.isascii() and piece[1:].isalpha()]


def chat_work(model: str, count: int, seed: int, longest: int = 1024) -> Work:
    """Random words of one token each, so that no two prompts share a prefix."""
    draw, words = random.Random(seed), single_token_words(model)
    lengths = chat_lengths(count, seed, longest)
    return [("".join(draw.choices(words, k=prompt)), answer) for prompt, answer in lengths]


def ending_at_a_stop(model: str, longest: int) -> dict[str, Any]:
    """An answer then ends with its stop token as soon as `min_tokens` allows, which no scheduler foresees."""
    return {"logit_bias": {_tokenizer(model).eos_token_id: 100}, "max_tokens": 2 * longest}


@cache
def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)
