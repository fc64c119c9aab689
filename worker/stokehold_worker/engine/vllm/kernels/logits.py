"""What labels and scoring need of a row of logits, in one read of it."""

from typing import Any

import torch
import triton
import triton.language as tl

_TILE, _WARPS = 4096, 4


def summarize(logits: Any) -> tuple[Any, Any]:
    """Each row's log-sum-exp in float32, and the id of its likeliest token."""
    log_totals = logits.new_empty(len(logits), dtype=torch.float32)
    likeliest = logits.new_empty(len(logits), dtype=torch.int64)
    _summarize[(len(logits),)](
        logits, log_totals, likeliest, logits.stride(0), logits.shape[1], _TILE, num_warps=_WARPS
    )
    return log_totals, likeliest


@triton.jit
def _summarize(  # type: ignore[no-untyped-def]
    logits, log_totals, likeliest, STRIDE: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    row, in_tile = tl.program_id(0), tl.arange(0, TILE)
    logits += row * STRIDE
    highest, total, best_tile = -1e30, 0.0, 0  # finite, as a tile may hold only -inf
    for first in range(0, VOCABULARY, TILE):
        tile = tl.load(logits + first + in_tile, first + in_tile < VOCABULARY, float("-inf")).to(tl.float32)
        before, highest = highest, tl.maximum(highest, tl.max(tile))
        best_tile = tl.where(highest > before, first, best_tile)
        total = total * tl.exp(before - highest) + tl.sum(tl.exp(tile - highest))
    tile = tl.load(logits + best_tile + in_tile, best_tile + in_tile < VOCABULARY, float("-inf"))
    best = best_tile + tl.argmax(tile.to(tl.float32), 0)
    tl.store(likeliest + row, tl.minimum(best, VOCABULARY - 1))  # among NaNs, it may lie in the padding
    tl.store(log_totals + row, highest + tl.log(total))
