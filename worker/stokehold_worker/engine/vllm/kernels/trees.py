"""Attention over trees of tokens, in which each token sees those on the path from its root.

Tokens lie in depth-first order, so a key is seen by the tokens from itself to its last descendant. A tile of
queries reads only the tiles of keys that it has an ancestor in, however small the branches are.
"""

from typing import Any

import triton
import triton.language as tl

from stokehold_worker.engine.vllm.kernels.softmax import add_tile, begin, finish
from stokehold_worker.engine.vllm.packed.forest import KEY_TILE, QUERY_TILE, Reach

_WARPS, _STAGES = 4, 3
_WIDEST_PREFETCHED = 128  # of a head; several tiles of a wider one overfill a small GPU's shared memory


def attend(query: Any, key: Any, value: Any, output: Any, reach: Reach, scale: float, cap: float) -> None:
    """All four are [token, head, width]. With a `cap`, scores level off at it."""
    tokens, heads, width = query.shape
    strides = query.stride(0), key.stride(0), value.stride(0), output.stride(0)
    _attend[(heads, triton.cdiv(tokens, QUERY_TILE))](
        *(query, key, value, output, *reach, tokens, scale, cap, *strides),
        *(heads // key.shape[1], width, max(16, triton.next_power_of_2(width)), QUERY_TILE, KEY_TILE),
        num_warps=_WARPS,
        num_stages=_STAGES if width <= _WIDEST_PREFETCHED else 1,
    )


@triton.jit(do_not_specialize=["tokens"])
def _attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    output,
    last_descendants,
    key_tiles,
    key_tile_starts,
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
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """For one head and one tile of queries."""
    head, tile = tl.program_id(0), tl.program_id(1)
    row, column = tile * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    is_query = (row < tokens) & (column < WIDTH)
    queries = tl.load(query + row * QUERY_STRIDE + head * WIDTH + column, mask=is_query, other=0.0)
    in_row = head // GROUP * WIDTH + column % WIDTH  # in the padding, queries are 0 and nothing is stored

    highest, total, weighted = begin(QUERIES, PADDED_WIDTH)
    for is_masked in tl.static_range(2):
        start = key_tile_starts + 2 * tile + is_masked
        for place in range(tl.load(start), tl.load(start + 1)):
            token = tl.load(key_tiles + place) * KEYS + tl.arange(0, KEYS)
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
