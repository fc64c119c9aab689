"""A batch's inputs as trees of tokens, so that a prefix that they share is computed once.

Tokens lie in depth-first order, where their positions alone give the shape: a token's parent is the last one
before it whose position is one less. A generator's input is its prompt, which ends at its boundary, then the
ids of a tree of tokens that may follow, and then their depths in that tree.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stokehold_worker.engine.prefixes import common_length

Ints = NDArray[Any]

# What the GPU attends with, and to, at a time. Each query is one head of one token.
QUERIES, KEY_TILE = 64, 32


class Input(NamedTuple):
    prompt: Ints
    tree: Ints  # two rows: ids and depths
    salt: str = ""  # only inputs with the same salt share, or timing would tell what another tenant has sent
    scores_prompt: bool = False


class Forest(NamedTuple):
    """`ids`, `positions` and `parents` are of the tokens that the model runs: all but the trees' leaves."""

    ids: Ints
    positions: Ints
    parents: Ints
    ends: Ints  # each prompt's last token
    sources: Ints  # for each token to score, input after input: the one that predicts it
    targets: Ints  # and its id
    scored: Ints  # how many of those each input has


def grow(inputs: Sequence[Input], may_share: bool) -> Forest:
    order = sorted(range(len(inputs)), key=lambda index: (inputs[index].salt, inputs[index].prompt.tobytes()))
    id_parts, position_parts, scored = [], [], [np.empty(0, int)] * len(inputs)
    ends, size, before = np.empty(len(inputs), int), 0, None
    path = np.empty(max(len(input.prompt) for input in inputs), int)  # where the current prompt's tokens lie
    prompt_positions = np.arange(len(path))
    for index in order:
        prompt, tree, salt, scores_prompt = inputs[index]
        start = common_length(before.prompt, prompt) if may_share and before and before.salt == salt else 0
        before, end = inputs[index], len(prompt)
        places = size + np.arange(end - start + tree.shape[1])
        path[start:end], of_tree = places[: end - start], places[end - start :]
        id_parts += [prompt[start:], tree[0]]
        position_parts += [prompt_positions[start:end], end + tree[1]]
        ends[index], size = path[end - 1], size + len(places)
        scored[index] = np.concatenate([path[1:end], of_tree]) if scores_prompt else of_tree
    ids, positions, targets = map(np.concatenate, (id_parts, position_parts, scored))

    parents = _parents(positions)
    is_run = np.zeros(size, bool)
    is_run[parents[parents >= 0]] = is_run[ends] = True
    places = np.append(is_run.cumsum() - 1, -1)  # among those that are run; -1 stays -1
    return Forest(
        ids[is_run],
        positions[is_run],
        places[parents[is_run]],
        places[ends],
        places[parents[targets]],
        ids[targets],
        np.array([len(tokens) for tokens in scored]),
    )


def _parents(positions: Ints) -> Ints:
    keys = positions.astype(np.int64) * len(positions) + np.arange(len(positions))
    order = keys.argsort()
    return np.where(positions > 0, order[keys[order].searchsorted(keys - len(positions)) - 1], -1)


class Reach(NamedTuple):
    """What attention needs to know of the trees. Tiles of keys go by their numbers."""

    last_descendants: Any  # of each token, or the token itself; padded with -1 to whole tiles
    # For each tile of query tokens, the first and the end of a run of key tiles that all of them see whole.
    runs: Any
    other_tiles: Any  # for each in turn, the other key tiles that it sees any of
    other_starts: Any


def reach_of(parents: Ints, query_tile: int) -> Reach:
    last = np.arange(len(parents) + 1)
    np.maximum.at(last, parents, np.arange(len(parents)))  # each token's last child; roots go to the spare
    last = last[:-1]
    while not np.array_equal(last, further := last[last]):
        last = further
    last = np.pad(last, (0, -len(last) % KEY_TILE), constant_values=-1)
    by_tile, query_tiles = last.reshape(-1, KEY_TILE), math.ceil(len(parents) / query_tile)

    queries, keys = _meeting_tiles(by_tile.max(1), query_tile)
    first_tokens, end_tokens = queries * query_tile, np.minimum((queries + 1) * query_tile, len(parents))
    is_whole = ((keys + 1) * KEY_TILE <= first_tokens) & (end_tokens - 1 <= by_tile.min(1)[keys])
    runs = _longest_runs(queries[is_whole], keys[is_whole], query_tiles)
    is_other = (keys < runs[queries, 0]) | (keys >= runs[queries, 1])
    return Reach(last, runs, keys[is_other], queries[is_other].searchsorted(np.arange(query_tiles + 1)))


def _meeting_tiles(last_to_see: Ints, query_tile: int) -> tuple[Ints, Ints]:
    """Each tile of queries with each tile of keys that it sees any of, in order."""
    firsts = np.arange(len(last_to_see)) * KEY_TILE // query_tile
    counts = last_to_see // query_tile - firsts + 1
    queries = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
    order = queries.argsort(kind="stable")
    return queries[order], np.arange(len(counts)).repeat(counts)[order]


def _longest_runs(queries: Ints, keys: Ints, query_tiles: int) -> Ints:
    starts = np.flatnonzero((np.diff(queries, prepend=-1) != 0) | (np.diff(keys, prepend=0) != 1))
    lengths = np.diff(starts, append=len(keys))
    runs, order = np.zeros((query_tiles, 2), int), lengths.argsort()  # the last to be written stays
    runs[queries[starts[order]]] = np.stack([keys[starts], keys[starts] + lengths], 1)[order]
    return runs
