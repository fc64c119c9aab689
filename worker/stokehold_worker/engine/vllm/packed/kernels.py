# mypy: ignore-errors
"""Residual addition and LayerNorm in one pass over memory, in Triton."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_and_norm(update, residual, weight, bias, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(update + row, inside, 0.0).to(tl.float32)
    values += tl.load(residual + row, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + epsilon)
    scaled *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    scaled += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(update + row, scaled.to(update.dtype.element_ty), inside)


def add_and_norm(update: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Overwrites `update`. Both matrices are contiguous. No argument varies, so it compiles once."""
    rows, width = update.shape
    block = 1 << (width - 1).bit_length()
    warps = min(max(block // 512, 1), 8)  # two 16-byte loads a thread
    _add_and_norm[(rows,)](update, residual, weight, bias, epsilon, width, block, num_warps=warps)
    return update
