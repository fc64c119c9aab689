"""Runs a batch as trees of tokens: a generator's always, and a pooler's if that saves enough."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stokehold_worker.engine.vllm.packed.attention import Layout
from stokehold_worker.engine.vllm.packed.batcher import Head
from stokehold_worker.engine.vllm.packed.forest import Forest, Input, Ints, Reach, grow, reach_of
from stokehold_worker.engine.vllm.packed.model import Batch, Model

_LEAST_SAVED_SHARE = 1 / 16


@dataclass(frozen=True)
class Sharing:
    model: Model
    upload: Callable[[Ints], Tensor]  # to the device, as int32
    longest: int  # an input with more tokens shares none
    max_tokens: int  # in one pass
    least_saved: int  # tokens; a pooler that saves fewer does better with its CUDA graph
    query_tile: int

    def run(self, batch: Batch) -> Tensor | None:
        """The batch's outputs, end to end, or None if its inputs had better run apart."""
        heads = [head for count, head in batch.heads for _ in range(count)]
        inputs = list(self._inputs(batch, heads))
        forest, tokens = self._grow(inputs), len(batch.ids)
        saves_little = tokens - len(forest.ids) < max(self.least_saved, _LEAST_SAVED_SHARE * tokens)
        if saves_little and tokens <= self.max_tokens and not self.model.generates:
            return None
        return torch.cat(self._outputs(forest, inputs, heads))

    def _inputs(self, batch: Batch, heads: list[Head]) -> Iterator[Input]:
        prompts = batch.boundaries if self.model.generates else batch.lengths
        spans = itertools.pairwise([0, *batch.lengths.cumsum().tolist()])
        for (start, end), length, head in zip(spans, prompts.tolist(), heads, strict=True):
            ids = batch.ids[start:end]
            yield Input(ids[:length], ids[length:].reshape(2, -1), head.salt, head.scores_prompt)

    def _grow(self, inputs: list[Input]) -> Forest:
        return grow(inputs, may_share=max(len(input.prompt) for input in inputs) <= self.longest)

    def _outputs(self, forest: Forest, inputs: list[Input], heads: list[Head]) -> list[Tensor]:
        if len(forest.ids) > self.max_tokens and len(inputs) > 1:  # the batcher only estimates what is shared
            halves = slice(len(inputs) // 2), slice(len(inputs) // 2, None)
            parts = [self._outputs(self._grow(inputs[half]), inputs[half], heads[half]) for half in halves]
            return parts[0] + parts[1]
        hidden = self.model.forward(self.upload(forest.ids), self._layout(forest))
        runs = [(len(list(run)), head) for head, run in itertools.groupby(heads)]
        if not self.model.generates:
            ones = np.ones(len(inputs), np.int32)  # to the pooler, each input is its last token
            return [self.model.pool(hidden[self.upload(forest.ends)], Batch(ones, ones, ones, runs))]
        sources, places = np.unique(forest.sources, return_inverse=True)
        top = max(head.top or 0 for _, head in runs)
        rows = self.model.logprobs(hidden, top, *map(self.upload, (sources, places, forest.targets)))
        firsts = np.cumsum([0, *(count for count, _ in runs[:-1])])
        by_head = zip(rows.split(np.add.reduceat(forest.scored, firsts).tolist()), runs, strict=True)
        return [part[:, : 1 + 2 * (head.top or 0)].flatten() for part, (_, head) in by_head]

    def _layout(self, forest: Forest) -> Layout:
        tokens, parents = np.arange(len(forest.ids)), forest.parents
        starts = np.append(tokens[parents < 0], len(tokens))
        longest = max(2, int(np.diff(starts).max()))  # with 1, FlashAttention 2 takes its way for decoding
        has_forks = np.any((parents >= 0) & (parents != tokens - 1))
        reach = Reach(*map(self.upload, reach_of(parents, self.query_tile))) if has_forks else None
        return Layout(self.upload(starts), longest, self.upload(forest.positions), reach, self.query_tile)
