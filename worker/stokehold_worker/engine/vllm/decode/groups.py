"""Finds the sequences of a batch that share a prefix, from their blocks in the KV cache.

A cached block's id stands for the whole prefix that it ends. A sequence's past is cut into at most two shared
spans, such as a system message and a document, and then its own blocks. A group is a span and its sequences.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LEVELS = 2
_SHORTEST_SPAN = 4  # blocks; to read fewer together saves less than it costs

Ints = NDArray[np.int32]


class Groups(NamedTuple):
    members: Ints  # sequences, group after group
    starts: Ints  # of each group in `members`, and then the end
    blocks: Ints  # a row for each group, of which only the first `lengths` count
    lengths: Ints
    places: Ints  # for each sequence and level, its place in `members`, or -1
    shared: Ints  # for each sequence, how many of its blocks its groups cover

    @property
    def saved_blocks(self) -> int:
        """How many fewer are read."""
        return int(self.shared.sum() - self.lengths.sum())


def find_groups(table: Ints, rows: Ints, past: Ints) -> Groups | None:
    """`table[rows]` are the sequences' blocks. The first `past` of each lie wholly before its query."""
    reaching = rows[past >= _SHORTEST_SPAN]
    if not len(reaching) or len(np.unique(table[reaching, _SHORTEST_SPAN - 1])) == len(reaching):
        return None
    blocks = table[rows, : past.max()]
    ends = _cuts(blocks, past)
    begins = np.pad(ends[:, :-1], ((0, 0), (1, 0)))

    # Spans are equal if they begin at the same depth and end in the same block.
    sequence, level = np.nonzero(ends > begins)
    begin, end = begins[sequence, level], ends[sequence, level]
    keys = blocks[sequence, end - 1].astype(np.int64) << 32 | begin
    order = np.argsort(keys, kind="stable")
    _, starts = np.unique(keys[order], return_index=True)
    if not 0 < len(starts) <= len(rows):  # there is room for one group for each sequence
        return None
    first = order[starts]
    lengths = end[first] - begin[first]
    places = np.full(ends.shape, -1, np.int32)
    places[sequence[order], level[order]] = np.arange(len(order))
    return Groups(
        members=sequence[order].astype(np.int32),
        starts=np.append(starts, len(order)).astype(np.int32),
        blocks=blocks_from(blocks, sequence[first], begin[first], lengths.max()),
        lengths=lengths,
        places=places,
        shared=ends[:, -1],
    )


def blocks_from(table: Ints, rows: NDArray[np.integer], begins: Ints, count: int) -> Ints:
    """`count` blocks of each row, from its own beginning. Past the table's edge, the last is repeated."""
    columns = np.minimum(begins[:, None] + np.arange(count), table.shape[1] - 1)
    blocks: Ints = table[rows[:, None], columns]
    return blocks


def _cuts(blocks: Ints, past: Ints) -> Ints:
    """The depths at which each sequence's two spans end. A span of n sharers costs each of them 1/n."""
    depth = np.arange(1, blocks.shape[1] + 1, dtype=np.int32)
    is_past = depth <= past[:, None]
    sharers = np.bincount(blocks[is_past], minlength=blocks.max() + 1).astype(np.float32)
    cost = 1 / np.where(is_past, sharers[blocks], 1)  # of a block, in a span that ends at this depth
    saved = 1 - cost

    first = _best_depth(depth * saved)[:, None]
    cost_in_first = np.take_along_axis(cost, np.maximum(first - 1, 0), axis=1)
    second = _best_depth(np.where(depth < first, depth * (cost_in_first - cost), (depth - first) * saved))
    cuts: Ints = np.sort(np.column_stack([first, second]), axis=1)
    return cuts


def _best_depth(saved: NDArray[np.floating]) -> Ints:
    """0 where none saves as much as the shortest span does for two sequences."""
    return np.where(saved.max(axis=1) >= _SHORTEST_SPAN / 2, saved.argmax(axis=1) + 1, 0).astype(np.int32)
