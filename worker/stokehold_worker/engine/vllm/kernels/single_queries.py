"""Attention for many sequences with one query each.

FlashAttention gives a processor to one sequence at a time, and reads nothing between two of them. Here each
processor has several under way, which keeps the memory busy when they are short.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from stokehold_worker.engine.vllm.kernels.softmax import add_tile, begin, finish

# Measured on an H200, where both read about 4 TB/s. Five stages keep two tiles in flight.
_FOR_WHOLE_SEQUENCES = {"TILE": 64, "num_warps": 2, "num_stages": 5}
_FOR_ENDS = {"TILE": 32, "num_warps": 1, "num_stages": 5}  # what is left after a shared prefix is shorter

MANY_SEQUENCES = 96  # with fewer, FlashAttention is as quick, as it splits them
WIDTHS = (64, 128)  # of a head
_LEAST_ROWS = 16  # of a matrix product


def attend(query: Any, keys: Any, values: Any, step: Any, scale: float, output: Any) -> Any:
    """Into `output`. The cache is [block, token, head, width]. Returns the log-sum-exps, as [head, query]."""
    (sequences, heads, width), (_, block_size, cache_heads, _) = query.shape, keys.shape
    lse = torch.empty((heads, sequences), dtype=torch.float32, device=query.device)
    group = heads // cache_heads
    _attend[(cache_heads, sequences)](
        *(query, keys, values, step.block_table, step.seq_lens, output, lse),
        *(scale, query.stride(0), step.block_table.stride(0), *keys.stride()[:3]),
        *(block_size, group, max(_LEAST_ROWS, triton.next_power_of_2(group)), width),
        **(_FOR_ENDS if step.plan else _FOR_WHOLE_SEQUENCES),
    )
    return lse


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    blocks,
    lengths,
    output,
    lse,
    scale,
    query_stride,
    blocks_stride,
    block_stride,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """For one sequence, and the group of query heads that use one head of the cache."""
    cache_head, sequence = tl.program_id(0), tl.program_id(1)
    length, own_blocks = tl.load(lengths + sequence), blocks + sequence * blocks_stride
    member, column = tl.arange(0, PADDED_GROUP), tl.arange(0, WIDTH)[None, :]
    head, is_head = cache_head * GROUP + member, member < GROUP
    in_row = head[:, None] * WIDTH + column
    queries = tl.load(query + sequence * query_stride + in_row, mask=is_head[:, None], other=0.0)

    highest, total, weighted = begin(PADDED_GROUP, WIDTH)
    for start in range(0, length, TILE):
        token = start + tl.arange(0, TILE)
        is_token = token < length
        block = tl.load(own_blocks + token // BLOCK_SIZE, mask=is_token, other=0).to(tl.int64)
        slot = block * block_stride + token % BLOCK_SIZE * TOKEN_STRIDE + cache_head * HEAD_STRIDE
        key = tl.load(keys + slot[:, None] + column, mask=is_token[:, None], other=0.0)
        value = tl.load(values + slot[:, None] + column, mask=is_token[:, None], other=0.0)
        scores = tl.where(is_token[None, :], tl.dot(queries, tl.trans(key)), float("-inf"))
        highest, total, weighted = add_tile(highest, total, weighted, scores, scale, value)

    attended, log_total = finish(highest, total, weighted)
    tl.store(output + sequence * tl.num_programs(0) * GROUP * WIDTH + in_row, attended, mask=is_head[:, None])
    tl.store(lse + head * tl.num_programs(1) + sequence, log_total, mask=is_head)
