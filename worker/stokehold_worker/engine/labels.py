"""What a label's probability is: that of the model writing all of the label next, in any of its spellings.

The spellings' tokens form a tree. An engine answers the tree's questions, and the sums are made here.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_LABEL_TOKENS
from stokehold_core.jobs.results import Labelled


@dataclass(eq=False, slots=True)
class Node:
    """The tokens on the way from the root. They spell `label`, or only begin a spelling."""

    children: dict[int, "Node"] = field(default_factory=dict)
    label: str | None = None


@dataclass(frozen=True, slots=True)
class Question:
    """After the prompt and `written`, how likely is each token of `options`?"""

    written: list[int]
    options: dict[int, Node]


class LabelTree:
    def __init__(self, labels: Sequence[str], encode: Callable[[str], list[int]], after_space: bool) -> None:
        self._labels, self._root = labels, Node()
        self.longest = tokens = 0
        for label, spelling in _spellings(labels, after_space):
            ids = encode(spelling)
            self.longest, tokens = max(self.longest, len(ids)), tokens + len(ids)
            if tokens > MAX_LABEL_TOKENS:
                raise InvalidRequest(f"the labels' spellings are over the limit of {MAX_LABEL_TOKENS} tokens")
            node = self._root
            for token in ids:
                node = node.children.setdefault(token, Node())
            if spelling == label and (node.label or not ids):
                other = repr(node.label) if ids else "an empty text"
                raise InvalidRequest(f"to this model, the label {label!r:.100} is the same as {other:.100}")
            node.label = node.label or label

    def questions(self, most_options: int) -> Iterator[Question]:
        """The first is about the prompt alone. No question depends on another's answer."""
        branches: list[tuple[list[int], Node]] = [([], self._root)]
        while branches:
            written, node = branches.pop()
            children = list(node.children.items())
            for start in range(0, len(children), most_options):
                yield Question(written, dict(children[start : start + most_options]))
            branches += [([*written, token], child) for token, child in children]

    def choose(self, logprobs: Mapping[Node, float]) -> Labelled:
        """`logprobs` has the answer for each option of each question."""
        spellings = list(self._scored_spellings(logprobs))
        best = max(logprob for _, logprob, _ in spellings)  # the unit, as a long label's would round to 0
        weights = dict.fromkeys(self._labels, 0.0)
        for label, logprob, shorter in spellings:
            weights[label] += math.exp(logprob - best)
            if shorter:  # a continuation counts only for the longest spelling that it begins with
                weights[shorter] -= math.exp(logprob - best)
        if not all(map(math.isfinite, weights.values())):
            raise ArithmeticError("the model gave the labels no probability")
        weights = {label: max(weight, 0.0) for label, weight in weights.items()}
        total = sum(weights.values())
        return Labelled(
            label=max(weights, key=weights.__getitem__),
            probs={label: weight / total for label, weight in weights.items()},
            coverage=min(total * math.exp(best), 1.0),
        )

    def _scored_spellings(self, logprobs: Mapping[Node, float]) -> Iterator[tuple[str, float, str | None]]:
        """Each one's label and logprob, and the label of the longest other spelling that begins it."""
        branches: list[tuple[Node, float, str | None]] = [(self._root, 0.0, None)]
        while branches:
            node, logprob, shorter = branches.pop()
            if node.label and node is not self._root:
                yield node.label, logprob, shorter
                shorter = node.label
            branches += [(child, logprob + logprobs[child], shorter) for child in node.children.values()]


def _spellings(labels: Sequence[str], after_space: bool) -> list[tuple[str, str]]:
    """Each with its label. Those as given come first, since the first keeps tokens that two share."""
    capitals = [(label, label[0].upper() + label[1:]) for label in labels]
    given = set(labels)
    bare = [(label, label) for label in labels] + [pair for pair in capitals if pair[1] not in given]
    return bare if after_space else bare + [(label, f" {spelling}") for label, spelling in bare]
