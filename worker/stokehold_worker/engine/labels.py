"""What a label's probability is: that of the model writing all of the label next, in any of its spellings.

The spellings' tokens form a tree. An engine gives the logprob of each node after its parent, and the sums are
made here, for many prompts at once: `logprobs` has a row for each prompt and a column for each node.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_LABEL_TOKENS

Array = NDArray[Any]

_NEGLIGIBLE = 0.001  # pruning moves no label's share by more than this


class Question(NamedTuple):
    """After the prompt and `written`, how likely is each token of `options`? They map to their nodes."""

    written: list[int]
    options: dict[int, int]


class LabelTree:
    """Its nodes are numbered in depth-first order. A branch is a first token, with all below it."""

    def __init__(self, labels: Sequence[str], encode: Callable[[str], list[int]], after_space: bool) -> None:
        self._labels = labels
        owners, self.label_tokens = _owners(labels, encode, after_space)
        nodes: list[tuple[int, int, int]] = []
        path: list[int] = []
        spelt: dict[int, int] = {}  # the label of each node that ends a spelling
        shorter = []  # for each of those, the label of the longest other spelling that begins it, or -1
        for before, ids in pairwise([(), *sorted(owners)]):
            while ids[: len(path)] != before[: len(path)]:
                path.pop()
            shorter.append(next((spelt[node] for node in reversed(path) if node in spelt), -1))
            for token in ids[len(path) :]:
                nodes.append((token, len(path), path[-1] if path else -1))
                path.append(len(nodes) - 1)
            spelt[path[-1]] = owners[ids]
        self.tokens, self.depths, self._parents = np.array(nodes, np.int32).T
        self.longest = int(self.depths.max()) + 1
        self._ends, self._owners, self._shorter = map(np.array, (list(spelt), list(spelt.values()), shorter))
        self._levels = [np.flatnonzero(self.depths == depth) for depth in range(self.longest)]
        self._branch_of = np.cumsum(self.depths == 0) - 1

        has_children = np.append(np.diff(self.depths) > 0, False)
        self.branch_costs = np.bincount(self._branch_of, has_children).astype(int)  # in tokens to run

    def questions(self, most_options: int) -> Iterator[Question]:
        """The first is about the prompt alone. No question depends on another's answer."""
        tokens, parents = self.tokens.tolist(), self._parents.tolist()
        children: dict[int, list[tuple[int, int]]] = {}
        for node, parent in enumerate(parents):
            children.setdefault(parent, []).append((tokens[node], node))
        for node, options in children.items():
            written: list[int] = []
            while node >= 0:
                written, node = [tokens[node], *written], parents[node]
            for start in range(0, len(options), most_options):
                yield Question(written, dict(options[start : start + most_options]))

    def worth_asking(self, logprobs: Array, known: Array, room: int) -> Array:
        """The nodes of the likeliest branches that are not yet `known`, up to `room` tokens to run.

        None, once all those branches together are negligible beside what the labels are known to hold.
        """
        firsts = self._levels[0]
        is_open = ~known[:, np.append(firsts[1:], len(self.tokens)) - 1]
        masses = np.exp(logprobs[:, firsts]) * is_open
        order = np.argsort(-masses)
        left = np.take_along_axis(masses, order, 1)[:, ::-1].cumsum(1)[:, ::-1]
        # The likely branches will add to the coverage. If they add less than this, there is another round.
        expected = np.fmax(self._shares(logprobs)[1], left[:, 0] / 2)
        is_worth = (left > _NEGLIGIBLE * expected[:, None]) & (self.branch_costs[order].cumsum(1) <= room)
        wanted: Array = np.take_along_axis(is_worth, order.argsort(), 1)[:, self._branch_of]
        return wanted

    def choose(self, logprobs: Array) -> list[dict[str, Any] | None]:
        """The fields of `Labelled`, or None where the model gave the labels no probability."""
        shares, coverage = self._shares(logprobs)
        rows = zip(shares.argmax(1).tolist(), shares.tolist(), np.minimum(coverage, 1).tolist(), strict=True)
        return [
            {
                "label": self._labels[best],
                "probs": dict(zip(self._labels, row, strict=True)),
                "coverage": held,
            }
            if held >= 0  # and so not NaN
            else None
            for best, row, held in rows
        ]

    @np.errstate(invalid="ignore")
    def _shares(self, logprobs: Array) -> tuple[Array, Array]:
        spellings = self._down(logprobs)[:, self._ends]
        best = spellings.max(1)  # the unit, as a long label's probability would round to 0
        masses = np.exp(spellings.T - best)
        weights = np.zeros((len(self._labels) + 1, len(logprobs)))
        np.add.at(weights, self._owners, masses)
        # A continuation counts only for the longest spelling that it begins with.
        np.subtract.at(weights, self._shorter, masses)
        weights = np.maximum(weights[:-1], 0)
        total = weights.sum(0)
        return (weights / total).T, total * np.exp(best)

    def _down(self, values: Array) -> Array:
        """Each node's value plus those of the nodes above it."""
        sums = values.copy()
        for level in self._levels[1:]:
            sums[:, level] += sums[:, self._parents[level]]
        return sums


def _owners(
    labels: Sequence[str], encode: Callable[[str], list[int]], after_space: bool
) -> tuple[dict[tuple[int, ...], int], dict[str, int]]:
    """The number of the label that each sequence of tokens spells, and each label's length as given."""
    owners: dict[tuple[int, ...], int] = {}
    lengths, tokens = {}, 0
    for number, spelling in _spellings(labels, after_space):
        ids, label = tuple(encode(spelling)), labels[number]
        tokens += len(ids)
        if tokens > MAX_LABEL_TOKENS:
            raise InvalidRequest(f"the labels' spellings are over the limit of {MAX_LABEL_TOKENS} tokens")
        if spelling == label:
            if ids in owners or not ids:
                other = repr(labels[owners[ids]]) if ids else "an empty text"
                raise InvalidRequest(f"to this model, the label {label!r:.100} is the same as {other:.100}")
            lengths[label] = len(ids)
        if ids:
            owners.setdefault(ids, number)
    return owners, lengths


def _spellings(labels: Sequence[str], after_space: bool) -> list[tuple[int, str]]:
    """Each with its label's number. Those as given come first, as the first keeps tokens that two share."""
    capitals = enumerate(label[0].upper() + label[1:] for label in labels)
    given = set(labels)
    bare = [*enumerate(labels), *(pair for pair in capitals if pair[1] not in given)]
    return bare if after_space else bare + [(number, f" {spelling}") for number, spelling in bare]
