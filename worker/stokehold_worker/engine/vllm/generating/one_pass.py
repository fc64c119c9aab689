"""Labels and scoring on a generator's packed path. What it leaves, the ordinary path answers or refuses."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any, Self

import numpy as np

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_RESULT_BYTES
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.results import Choice
from stokehold_worker.engine.interface import Context, Fields
from stokehold_worker.engine.labels import Array, LabelTree
from stokehold_worker.engine.prefixes import common_length
from stokehold_worker.engine.vllm import packed
from stokehold_worker.engine.vllm.call import Call
from stokehold_worker.engine.vllm.generating.labelling import Labeller, without_thinking
from stokehold_worker.engine.vllm.generating.scoring import Scorer
from stokehold_worker.engine.vllm.packed.batcher import Head, with_trees
from stokehold_worker.engine.vllm.packed.check import find_logprob_difference
from stokehold_worker.engine.vllm.serving import Serving

Prompts = dict[int, Array]  # the token ids of some inputs, by their numbers

_CHOSEN = Choice(finish_reason="stop").model_dump()
_ANY_TOKEN = np.zeros((2, 1), np.int32)  # a tree of one node, whose row tells the likeliest next tokens
_LEAST_PRUNED = 128  # tokens of a tree; a smaller one is not worth a second pass
_TRIAL_ROWS = 8  # of a task, which show whether pruning saves more than its second pass costs
_TOKENS_FOR_A_REQUEST = 8  # about as many run on the packed path in the time that an ordinary request costs
_ENTRY_BYTES = 40  # of a token and its logprob, in a result


class OnePass:
    def __init__(self, serving: Serving, path: packed.PackedPath) -> None:
        self.path, self._serving, self._tokens = path, serving, serving.tokens
        self._labeller, self._scorer = Labeller(serving), Scorer(serving)

    @classmethod
    async def start(cls, serving: Serving) -> Self | None:
        if serving.prompts is None or serving.tokens.tokenizer is None:
            return None

        async def check(path: packed.PackedPath) -> str | None:
            cls(serving, path)  # which leans on vLLM's internals too
            return await find_logprob_difference(serving.llm, serving.tokens.plain_ids, path)

        path = await packed.attach(serving.llm, serving.model, "generate", check)
        return cls(serving, path) if path else None

    async def answer(
        self, inputs: list[Any], params: GenerateParams, context: Context
    ) -> Iterator[Fields | None]:
        with suppress(InvalidRequest):
            answer = self._label if params.labels else self._score
            return await answer(inputs, params, Call(self._serving, params, context))
        return repeat(None, len(inputs))

    async def _label(self, inputs: list[Any], params: GenerateParams, call: Call) -> Iterator[Fields | None]:
        labeller, priority, facts = self._labeller, call.context.priority, self.path.facts
        tree = await labeller.tree(params, priority, after_space=False)
        # Each batch computes a shared prefix anew. If that is most of it, the prefix cache does better.
        longest = min(facts.shares_up_to - tree.longest, facts.max_tokens // 2)
        if len(inputs) == 1:  # it may be alone in its batch
            longest = min(longest, self.path.pace.min_tokens // 2 + _TOKENS_FOR_A_REQUEST * len(tree.tokens))
        reserved = tree.longest + (params.max_tokens or 0)
        prompts = await self._prompts(inputs, without_thinking(params), reserved, priority)
        by_ending: dict[bool, Prompts] = {}
        for number, ids in prompts.items():
            if len(ids) <= longest and not labeller.has_opened_thinking(tail := labeller.tail(ids)):
                by_ending.setdefault(tail[-1:].isspace(), {})[number] = ids

        answers: list[Fields | None] = [None] * len(inputs)
        for after_space, prompts in by_ending.items():
            tree = await labeller.tree(params, priority, after_space=after_space)
            choices = await self._choose(tree, list(prompts.values()), call)
            for (number, ids), chosen in zip(prompts.items(), choices, strict=True):
                if chosen:
                    choice = _CHOSEN | {"text": (label := chosen["label"])}
                    answers[number] = _fields(choice, len(ids), tree.label_tokens[label]) | chosen
        return iter(answers)

    async def _choose(self, tree: LabelTree, prompts: list[Array], call: Call) -> list[Fields | None]:
        """None for a prompt that is left to the ordinary path."""
        room, cost = self.path.facts.max_tokens - max(map(len, prompts)), tree.branch_costs.sum()
        if tree.branch_costs.max() > room:
            return [None] * len(prompts)
        # To prune, a first pass asks for the labels' first tokens alone. The next one repeats the prompts.
        own_tokens = (sum(map(len, prompts)) - sum(map(common_length, prompts, prompts[1:]))) / len(prompts)
        prunes = cost > min(room, max(_LEAST_PRUNED, 2 * own_tokens))
        if not prunes or cost > room or len(prompts) < 4 * _TRIAL_ROWS:
            return (await self._ask(tree, prompts, call, room, prunes=prunes))[0]
        tried, pruned = await self._ask(tree, prompts[:_TRIAL_ROWS], call, room, prunes=True)
        rest, _ = await self._ask(tree, prompts[_TRIAL_ROWS:], call, room, prunes=pruned * cost > own_tokens)
        return tried + rest

    async def _ask(
        self, tree: LabelTree, prompts: list[Array], call: Call, room: int, *, prunes: bool
    ) -> tuple[list[Fields | None], float]:
        """Also gives the share of the nodes that were pruned."""
        asked = np.tile(tree.depths == 0 if prunes else np.ones(len(tree.depths), bool), (len(prompts), 1))
        known, logprobs = np.zeros_like(asked), np.full(asked.shape, -np.inf)
        nodes, head = np.array([tree.tokens, tree.depths]), Head(salt=call.salt or "", top=1)
        may_think = np.zeros(len(prompts), bool)
        while len(rows := np.flatnonzero(asked.any(1))):
            trees = (nodes.compress(chosen, 1) for chosen in asked[rows])
            encoded = with_trees([prompts[row] for row in rows], trees)
            if (found := await self.path.run(encoded, head, call.context.priority)) is None:
                return [None] * len(prompts), 0
            if not known.any():  # every prompt has the same nodes in the first pass
                likeliest = found[:: len(found) // len(prompts), 2].astype(int).tolist()
                may_think = np.array([bool(self._labeller.marks_opened_by(token)) for token in likeliest])
            logprobs[asked], known = found[:, 0], known | asked
            if not prunes:
                break
            asked = tree.worth_asking(logprobs, known, room) & ~may_think[:, None]
        chosen = zip(tree.choose(logprobs), may_think, strict=True)
        return [None if thinks else one for one, thinks in chosen], 1 - float(known.mean())

    async def _score(self, inputs: list[Any], params: GenerateParams, call: Call) -> Iterator[Fields | None]:
        top = max(1, params.prompt_logprob_count or 0, params.logprob_count or 0)
        texts = ["" if isinstance(input[0], dict) else input for input in inputs]  # and not conversations
        prompts = await self._prompts(texts, params, 1, call.context.priority)
        prompts = {number: ids for number, ids in prompts.items() if len(ids) <= self.path.facts.shares_up_to}
        is_too_large = sum(map(len, prompts.values())) * (1 + top) * _ENTRY_BYTES > MAX_RESULT_BYTES
        if not prompts or is_too_large or not self._scorer.covers(params, top):
            return repeat(None, len(inputs))
        encoded = with_trees(list(prompts.values()), [_ANY_TOKEN] * len(prompts))
        head = Head(salt=call.salt or "", top=top, scores_prompt=True)
        found = await self.path.run(encoded, head, call.context.priority)
        if found is None or not np.isfinite(found).all():
            return repeat(None, len(inputs))
        outputs = np.split(found, encoded.boundaries.cumsum()[:-1])
        given = [inputs[number] for number in prompts]
        scored = self._scorer.results(params, given, prompts.values(), outputs)

        def answer(number: int) -> Fields:
            choice, entries = next(scored)
            fields = _fields(choice, len(prompts[number]), params.max_tokens or 0)
            return fields | {"prompt_logprobs": entries}

        return (answer(number) if number in prompts else None for number in range(len(inputs)))

    async def _prompts(
        self, inputs: list[Any], params: GenerateParams, reserved: int, priority: int
    ) -> Prompts:
        """Of those that are plain, and fit without a cut."""
        if not (inputs and self._serving.prompts):
            return {}
        given = {number: ids for number, ids in enumerate(inputs) if ids and isinstance(ids[0], int)}
        texts = ["" if number in given else input for number, input in enumerate(inputs)]
        rows = (await self._serving.prompts.encode(texts, params, reserved, priority)).rows()
        for number, ids in given.items():
            with suppress(InvalidRequest):
                if not self._tokens.fit(ids, params, reserved).truncated:
                    rows[number] = np.array(ids, np.int32)
        return {number: ids for number, ids in enumerate(rows) if len(ids)}


def _fields(choice: Fields, prompt_tokens: int, completion_tokens: int) -> Fields:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "cached_tokens": 0}
    return {"text": choice["text"], "choices": [choice], "usage": usage}
