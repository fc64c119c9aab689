"""The running softmax that the attention kernels share.

Weights are relative to the highest score so far, and scores are in base 2, whose powers a GPU takes at once.
"""

import math

import triton
import triton.language as tl

_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def begin(ROWS: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each query's highest score, total weight and weighted values, before it has seen a key."""
    highest = tl.full([ROWS], -1e30, tl.float32)  # finite, as a query may see no key in its first tile
    return highest, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def add_tile(highest, total, weighted, scores, scale, value):  # type: ignore[no-untyped-def]
    """`scores` are [query, key], before their `scale`, and -inf where a key is not seen."""
    before, highest = highest, tl.maximum(highest, tl.max(scores, 1) * (scale / _LN_2))
    weights, shrinking = tl.exp2(scores * (scale / _LN_2) - highest[:, None]), tl.exp2(before - highest)
    total = total * shrinking + tl.sum(weights, 1)
    return highest, total, tl.dot(weights.to(value.dtype), value, weighted * shrinking[:, None])


@triton.jit
def finish(highest, total, weighted):  # type: ignore[no-untyped-def]
    """Each query's attended values, and its log-sum-exp."""
    total = tl.where(total > 0, total, 1.0)  # padding sees no key
    return weighted / total[:, None], (highest + tl.log2(total)) * _LN_2
