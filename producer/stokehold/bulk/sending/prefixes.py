"""Compares the starts of prompts by their hashes, in blocks of bytes. It needs no tokenizer."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from stokehold.bulk.sending.rows import Rows

BLOCK_BYTES = 256  # a shorter prefix is not worth a reordering

_MAX_BLOCKS = 512  # prompts that agree this far count as equal, which bounds a key's size
_SAMPLE_SIZE = 2**17  # prefixes remembered, at about 100 bytes each
_WORTH_SORTING = 0.01  # the share of all prompts' bytes that it must save


def prompts(rows: Rows) -> Iterator[bytes]:
    """Where a row is asked several questions, the first that is asked stands for all."""
    for asks in rows.asks:
        yield orjson.dumps(next((prompt for prompt, _ in asks if prompt), ""), option=orjson.OPT_NON_STR_KEYS)


def prefix_hashes(prompt: bytes) -> list[int]:
    """For each whole block, a hash of the prompt up to that block's end."""
    hashes, latest = [], 0
    for end in range(BLOCK_BYTES, min(len(prompt), _MAX_BLOCKS * BLOCK_BYTES) + 1, BLOCK_BYTES):
        latest = xxh3_64_intdigest(prompt[end - BLOCK_BYTES : end], latest)
        hashes.append(latest)
    return hashes


def sort_keys(rows: Rows) -> list[bytes]:
    """In the order of these, the prompts with any one prefix are neighbours."""
    return [
        np.array(prefix_hashes(prompt), np.uint64).astype(np.uint32).tobytes() for prompt in prompts(rows)
    ]


def shared_blocks(one: list[int], other: list[int]) -> int:
    return sum(map(int.__eq__, one, other))


class Repeats:
    """Estimates what sorting would save: the blocks that an earlier row had, but not the row just before.

    So a system message on every row counts for nothing, and nor do groups that are together already.
    """

    def __init__(self) -> None:
        self.are_worth_sorting = False
        self._bytes = 0
        self._previous: list[int] = []
        # Only hashes below the bound are counted. It halves as they grow in number.
        self._bound = 2**64
        self._sample: Counter[int] = Counter()

    def add(self, rows: Rows) -> None:
        for prompt in prompts(rows):
            hashes = prefix_hashes(prompt)
            unshared = hashes[shared_blocks(hashes, self._previous) :]
            self._sample.update(filter(self._bound.__gt__, unshared))
            self._previous = hashes
            self._bytes += len(prompt)
        while len(self._sample) > _SAMPLE_SIZE:
            self._bound //= 2
            self._sample = Counter({key: count for key, count in self._sample.items() if key < self._bound})
        repeats = (self._sample.total() - len(self._sample)) * 2**64 / self._bound
        self.are_worth_sorting |= repeats * BLOCK_BYTES > _WORTH_SORTING * self._bytes
