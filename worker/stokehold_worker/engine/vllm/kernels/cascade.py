"""Cascade attention: queries that share a span of keys read it together, and the parts are merged."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def add_shared(
    attend: Callable[..., Any], query: Any, own: Any, own_lse: Any, members: Any, places: Any
) -> None:
    """Merges, in float32, the attention over shared spans into `own`, that over each query's own tokens.

    `attend` is FlashAttention, given those spans, and `members` are its queries. `places` has each query's
    place among them at each level, or -1. Outputs are [query, head, width], and log-sum-exps [head, query].
    """
    shared, shared_lse = attend(q=query.index_select(0, members), causal=False, return_softmax_lse=True)
    (sequences, levels), (_, heads, width) = places.shape, own.shape
    strides = own_lse.stride(0), shared_lse.stride(0)
    padded = triton.next_power_of_2(heads), triton.next_power_of_2(width)
    _merge[(sequences,)](own, own_lse, shared, shared_lse, places, *strides, levels, heads, width, *padded)


@triton.jit(do_not_specialize=["own_stride", "shared_stride"])
def _merge(  # type: ignore[no-untyped-def]
    own,
    own_lse,
    shared,
    shared_lse,
    places,
    own_stride,
    shared_stride,
    LEVELS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    sequence = tl.program_id(0)
    head, column = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    is_head = head < HEADS
    is_value, offset = is_head & (column < WIDTH), head * WIDTH + column
    joined = tl.load(own + sequence * HEADS * WIDTH + offset, mask=is_value).to(tl.float32)
    lse = tl.load(own_lse + head * own_stride + sequence, mask=is_head, other=0.0)
    for level in tl.static_range(LEVELS):
        place = tl.load(places + sequence * LEVELS + level)
        if place >= 0:
            part = tl.load(shared + place * HEADS * WIDTH + offset, mask=is_value).to(tl.float32)
            part_lse = tl.load(shared_lse + head * shared_stride + place, mask=is_head, other=0.0)
            lse = tl.maximum(lse, part_lse) + tl.log(1 + tl.exp(-tl.abs(lse - part_lse)))
            joined += tl.exp(part_lse - lse) * (part - joined)
    tl.store(own + sequence * HEADS * WIDTH + offset, joined.to(own.dtype.element_ty), mask=is_value)
