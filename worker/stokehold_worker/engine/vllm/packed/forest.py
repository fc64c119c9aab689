"""A batch's inputs as trees of tokens, so that a prefix that they share is computed once.

Tokens lie in depth-first order, where their positions alone give the shape: a token's parent is the last one
before it whose position is one less. A generator's input is its prompt, which ends at its boundary, then the
ids of a tree of tokens that may follow, and then their depths in that tree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stokehold_worker.engine.prefixes import common_length

Ints = NDArray[Any]

QUERY_TILE, KEY_TILE = 64, 32  # tokens that the GPU attends with, and to, at a time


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
    """What attention needs to know of the trees."""

    last_descendants: Any  # of each token, or the token itself; padded with -1 to whole tiles
    # For each tile of queries in turn, two lists: the tiles of keys that all its queries see whole, and the
    # others that it sees any of.
    key_tiles: Any
    key_tile_starts: Any


def reach_of(parents: Ints) -> Reach:
    tokens = np.arange(len(parents))
    last = np.append(tokens, -1)
    np.maximum.at(last, parents, tokens)  # each token's last child; the roots go to the spare place
    last = last[:-1]
    while not np.array_equal(last, further := last[last]):
        last = further
    last = np.pad(last, (0, -len(last) % KEY_TILE), constant_values=-1)

    first_queries, first_keys = tokens[::QUERY_TILE, None], tokens[::KEY_TILE]
    last_queries, by_tile = first_queries + QUERY_TILE - 1, last.reshape(-1, KEY_TILE)
    sees_any = (first_keys <= last_queries) & (first_queries <= by_tile.max(1))
    sees_all = (first_keys + KEY_TILE <= first_queries) & (last_queries <= by_tile.min(1))
    lists = np.hstack([sees_all, sees_any & ~sees_all]).reshape(-1, len(first_keys))
    return Reach(last, np.flatnonzero(lists) % len(first_keys), np.append(0, lists.sum(1).cumsum()))
