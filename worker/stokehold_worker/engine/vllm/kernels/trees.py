"""Attention over trees of tokens, in which each token sees those on the path from its root.

Tokens lie in depth-first order, so a key is seen by the tokens from itself to its last descendant. A tile of
queries reads only the tiles of keys that it has an ancestor in, however small the branches are. Where two
heads share their keys, a tile is both heads of half as many tokens, and so spans fewer branches.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from vllm.platforms import current_platform

from stokehold_worker.engine.vllm.kernels.softmax import add_tile, begin, finish
from stokehold_worker.engine.vllm.packed.forest import KEY_TILE, QUERIES, Reach

_WIDEST_PREFETCHED = 128  # of a head; several tiles of a wider one overfill a small GPU's shared memory
_HOPPER = 90


def attend(
    query: Any, key: Any, value: Any, output: Any, reach: Reach, query_tile: int, scale: float, cap: float
) -> None:
    """All four are [token, head, width]. With a `cap`, scores level off at it."""
    tokens, heads, width = query.shape
    strides = query.stride(0), key.stride(0), value.stride(0), output.stride(0)
    _attend[(heads * query_tile // QUERIES, len(reach.runs))](
        *(query, key, value, output, *reach, tokens, scale, cap, *strides),
        *(heads // key.shape[1], width, max(16, triton.next_power_of_2(width))),
        *(query_tile, QUERIES // query_tile, KEY_TILE),
        **_tuning(width),
    )


@cache
def _tuning(width: int) -> dict[str, int]:
    if width > _WIDEST_PREFETCHED:
        return {"num_stages": 1}
    # With so few registers, four programs fit on a multiprocessor. Other GPUs would spill them.
    return {"num_stages": 2} | ({"maxnreg": 128} if current_platform.is_device_capability(_HOPPER) else {})


@triton.jit(do_not_specialize=["tokens"])
def _attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    output,
    last_descendants,
    runs,
    other_tiles,
    other_starts,
    tokens,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """For one tile of queries: so many `HEADS` of so many `TOKENS`."""
    first_head, tile = tl.program_id(0) * HEADS, tl.program_id(1)
    in_tile, column = tl.arange(0, TOKENS * HEADS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    row, head = tile * TOKENS + in_tile // HEADS, first_head + in_tile % HEADS
    is_query = (row < tokens) & (column < WIDTH)
    queries = tl.load(query + row * QUERY_STRIDE + head * WIDTH + column, mask=is_query, other=0.0)
    in_row = first_head // GROUP * WIDTH + column % WIDTH  # in the padding, queries are 0, and none is stored

    highest, total, weighted = begin(TOKENS * HEADS, PADDED_WIDTH)
    for is_masked in tl.static_range(2):
        bounds = other_starts + tile if is_masked else runs + 2 * tile
        for place in range(tl.load(bounds), tl.load(bounds + 1)):
            token = (tl.load(other_tiles + place) if is_masked else place) * KEYS + tl.arange(0, KEYS)
            key_row = (tl.minimum(token, tokens - 1) if is_masked else token)[:, None]
            key = tl.load(keys + key_row * KEY_STRIDE + in_row)
            value = tl.load(values + key_row * VALUE_STRIDE + in_row)
            scores = tl.dot(queries, tl.trans(key))
            if CAP > 0:  # tanh, by way of the sigmoid
                scores = CAP / SCALE * (2 * tl.sigmoid(2 * SCALE / CAP * scores) - 1)
            if is_masked:
                is_seen = (token[None, :] <= row) & (row <= tl.load(last_descendants + token)[None, :])
                scores = tl.where(is_seen, scores, float("-inf"))
            highest, total, weighted = add_tile(highest, total, weighted, scores, SCALE, value)

    attended, _ = finish(highest, total, weighted)
    tl.store(output + row * OUTPUT_STRIDE + head * WIDTH + column, attended, mask=is_query)
