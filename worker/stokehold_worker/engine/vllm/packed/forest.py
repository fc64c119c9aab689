"""A batch's inputs as trees of tokens, so that a prefix that they share is computed once.

Tokens lie in depth-first order, where their positions alone give the shape: a token's parent is the last one
before it whose position is one less. A generator's input is its prompt, which ends at its boundary, then the
ids of a tree of tokens that may follow, and then their depths in that tree.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]

# A token attends to each shared span above it in a part of its own, which costs about a sixteenth of running
# it. So a span is shared only if it is that much of what is left of its inputs.
_LEAST_SHARE = 1 / 16
_MOST_SPANS_IN_A_PROMPT = 4
_LEVELS_IN_STEPS_OF = 4  # the kernel that merges the parts is compiled for each number of them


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


def common_length(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


def grow(inputs: Sequence[Input], may_share: bool) -> Forest:
    order = sorted(range(len(inputs)), key=lambda index: (inputs[index].salt, inputs[index].prompt.tobytes()))
    reused = _reused([inputs[index] for index in order]) if may_share else [0] * len(order)
    id_parts, position_parts, scored = [], [], [np.empty(0, int)] * len(inputs)
    ends, size = np.empty(len(inputs), int), 0
    path = np.empty(max(len(input.prompt) for input in inputs), int)  # where the current prompt's tokens lie
    for index, start in zip(order, reused, strict=True):
        prompt, (tree_ids, depths), _, scores_prompt = inputs[index]
        tree_start = size + len(prompt) - start
        path[start : len(prompt)] = np.arange(size, tree_start)
        id_parts += [prompt[start:], tree_ids]
        position_parts += [np.arange(start, len(prompt)), len(prompt) + depths]
        ends[index], size = path[len(prompt) - 1], tree_start + len(depths)
        scored[index] = np.append(path[1 : len(prompt) if scores_prompt else 0], np.arange(tree_start, size))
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


def _reused(inputs: list[Input]) -> list[int]:
    """For each of these sorted inputs, how many tokens it takes from the one before."""
    common = np.zeros(len(inputs), int)
    for index, (before, input) in enumerate(pairwise(inputs), 1):
        common[index] = common_length(before.prompt, input.prompt) if before.salt == input.salt else 0
    lengths = np.array([len(input.prompt) + input.tree.shape[1] for input in inputs])
    reused = np.zeros(len(inputs), int)
    groups = [(0, len(inputs), 0, 0)]  # first and end input, the tokens that they share, in how many spans
    while groups:
        first, end, shared, spans = groups.pop()
        if end - first < 2 or spans == _MOST_SPANS_IN_A_PROMPT:
            continue
        fork = common[first + 1 : end].min()
        if fork > shared and fork - shared >= _LEAST_SHARE * (lengths[first:end].mean() - shared):
            reused[first + 1 : end], shared, spans = fork, fork, spans + 1
        cuts = (first + 1 + np.flatnonzero(common[first + 1 : end] == fork)).tolist()
        groups += [(*part, shared, spans) for part in zip([first, *cuts], [*cuts, end], strict=True)]
    return reused.tolist()  # type: ignore[no-any-return]


def _parents(positions: Ints) -> Ints:
    keys = positions.astype(np.int64) * len(positions) + np.arange(len(positions))
    order = keys.argsort()
    return np.where(positions > 0, order[keys[order].searchsorted(keys - len(positions)) - 1], -1)


class Shared(NamedTuple):
    """The spans that have others below them. Each is a sequence of FlashAttention's second call."""

    keys: Any  # the spans' tokens, span after span
    key_starts: Any
    members: Any  # the tokens below each span, span after span
    member_starts: Any
    places: Any  # for each token and each span above it, its place in `members`, or -1


def spans_of(parents: Ints) -> tuple[Ints, Shared | None]:
    """Cuts the trees at their forks. Gives each span's start and the last one's end, and what they share."""
    children = np.bincount(parents + 1, minlength=len(parents) + 1)
    begins = (parents < 0) | (parents != np.arange(len(parents)) - 1) | (children[parents + 1] > 1)
    starts = np.append(np.flatnonzero(begins), len(parents))
    span_of = np.append(begins.cumsum() - 1, -1)
    above = np.append(span_of[parents[begins]], -1)
    levels = [above[span_of[:-1]]]
    if levels[0].max() < 0:
        return starts, None
    while len(levels) % _LEVELS_IN_STEPS_OF or above[levels[-1]].max() >= 0:
        levels.append(above[levels[-1]])
    table = np.column_stack(levels)
    tokens, level = np.nonzero(table >= 0)
    order = table[tokens, level].argsort(kind="stable")
    places = np.full(table.shape, -1)
    places[tokens[order], level[order]] = np.arange(len(order))
    members = np.bincount(table[tokens, level], minlength=len(starts) - 1)
    is_shared = members > 0
    return starts, Shared(
        keys=np.flatnonzero(is_shared[span_of[:-1]]),
        key_starts=np.append(0, np.diff(starts)[is_shared].cumsum()),
        members=tokens[order],
        member_starts=np.append(0, members[is_shared].cumsum()),
        places=places,
    )
