"""Labels on the ordinary path. Each question of the label tree is a request for one token."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import count, islice
from typing import Any

import numpy as np
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind, SamplingParams

from stokehold_core.coroutines import together
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import GenerateRequest
from stokehold_core.jobs.results import Choice, Labelled, Usage
from stokehold_worker.engine.interface import Context, Delta, Generation
from stokehold_worker.engine.labels import LabelTree, Question
from stokehold_worker.engine.vllm import versions
from stokehold_worker.engine.vllm.call import Call
from stokehold_worker.engine.vllm.generating.answer import check_finish
from stokehold_worker.engine.vllm.generating.chat import prepare_chat
from stokehold_worker.engine.vllm.serving import Serving

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # what chat templates call it
# What opens and closes a model's thinking, where no reasoning parser says. The last is gpt-oss's.
_THINKING_MARKS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel|>", "final<|message|>")]
_MOST_LINE_ENDS = 2  # tokens between the thinking and the answer
_TAIL = 16  # tokens that show how a prompt ends


class Labeller:
    """What the label jobs of one engine share."""

    def __init__(self, serving: Serving) -> None:
        self.serving, config = serving, serving.llm.vllm_config
        # A job has one request in the engine, and borrows from these to have more.
        self.spare_requests: int = config.scheduler_config.max_num_seqs
        # When it speculates, the older model runner ignores `logprob_token_ids`.
        self.names_tokens = config.speculative_config is None or versions.has_v2_model_runner(config)
        self._trees = lru_cache(maxsize=8)(LabelTree)
        self.marks_opened_by = cache(self._marks_opened_by)
        self.marks = _THINKING_MARKS
        if (parser := config.reasoning_config) and parser.enabled:
            decode = serving.tokens.tokenizer.decode
            own = (decode(parser.reasoning_start_token_ids), decode(parser.reasoning_end_token_ids))
            self.marks = [own, *self.marks]

    async def tree(self, params: GenerateParams, priority: int, *, after_space: bool) -> LabelTree:
        labels, tokens = tuple(params.labels or ()), self.serving.tokens
        return await tokens.run(
            priority, sum(map(len, labels)), self._trees, labels, tokens.plain_ids, after_space
        )

    def tail(self, ids: Any) -> str:
        return str(self.serving.tokens.tokenizer.decode(np.asarray(ids[-_TAIL:]).tolist()))

    def has_opened_thinking(self, tail: str) -> tuple[str, str] | None:
        return next((marks for marks in self.marks if tail.rstrip().endswith(marks[0])), None)

    def _marks_opened_by(self, token: int) -> list[tuple[str, str]]:
        """Those whose opening may begin with this token."""
        text = self.tail([token])
        return [marks for marks in self.marks if text and marks[0].startswith(text)]

    async def choose(
        self, request: GenerateRequest, context: Context, on_delta: Callable[[Delta], None] | None
    ) -> Generation:
        if self.serving.tokens.tokenizer is None:
            raise InvalidRequest("this model has no tokenizer, so it takes no labels")
        if not self.serving.llm.model_config.logprobs_mode.endswith("logprobs"):
            raise InvalidRequest("labels need probabilities, and this model's logprobs_mode gives logits")
        call = _LabelCall(self, request.params, context)
        with call.refusals():
            generation = await call.run(request)
        if on_delta and generation.labelled:
            on_delta(generation.choices[0].model_dump(exclude_none=True) | generation.labelled.model_dump())
        return generation


class _LabelCall(Call):
    def __init__(self, labeller: Labeller, params: GenerateParams, context: Context) -> None:
        super().__init__(labeller.serving, params, context)
        self._labeller, self.params, self._tokens = labeller, params, labeller.serving.tokens
        self._decode: Callable[[list[int]], str] = self._tokens.tokenizer.decode
        self._numbers = count()
        self._prompt: dict[str, Any] = {}
        self._ids: list[int] = []  # the prompt's, and then those of the model's thinking
        self._logprobs: dict[int, float] = {}  # by node
        self._cached_tokens: int | None = None

    async def run(self, request: GenerateRequest) -> Generation:
        longest = (await self._labeller.tree(self.params, self.context.priority, after_space=False)).longest
        truncated = await self._prepare(request, longest + (self.params.max_tokens or 0))
        prompt_tokens = len(self._ids)
        tree, questions, likeliest = await self._begin()
        thought, finished = None, True
        if marks := await self._thinking_marks(likeliest):
            thought, finished = await self._think(*marks, longest)
            tree, questions, _ = await self._begin()
        await self._ask_all(questions)
        [chosen] = tree.choose(np.array([[self._logprobs[node] for node in range(len(tree.tokens))]]))
        if chosen is None:
            raise ArithmeticError("the model gave the labels no probability")
        choice = Choice(
            text=chosen["label"],
            finish_reason="stop" if finished else "length",
            reasoning=None if self.params.include_reasoning is False else thought,
        )
        usage = Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=len(self._ids) - prompt_tokens + tree.label_tokens[choice.text],
            cached_tokens=self._cached_tokens or 0,
        )
        return Generation([choice], usage, truncated=truncated, labelled=Labelled(**chosen))

    async def _prepare(self, request: GenerateRequest, reserved: int) -> bool:
        """Whether the input was cut."""
        input: Any = request.input
        if request.is_chat:
            chat = await prepare_chat(self, without_thinking(self.params), input, reserved)
            self._prompt, truncated = chat.prompt, chat.truncated
        else:
            fit = (self._tokens.fit, input, self.params, reserved)
            ids, truncated = await self._tokens.run(self.context.priority, len(input), *fit)
            self._prompt = tokens_input(ids, cache_salt=self.salt)
        self._ids = list(self._prompt["prompt_token_ids"])
        return truncated

    async def _begin(self) -> tuple[LabelTree, Iterator[Question], int]:
        """Asks the first question alone, which caches the prompt. Also gives the model's likeliest token."""
        after_space = self._labeller.tail(self._ids)[-1:].isspace()
        tree = await self._labeller.tree(self.params, self.context.priority, after_space=after_space)
        questions = tree.questions(MAX_LOGPROB_TOKEN_IDS if self._labeller.names_tokens else 1)
        likeliest = await self._ask(next(questions))
        return tree, questions, likeliest if self._labeller.names_tokens else (await self._write(1))[0]

    async def _ask_all(self, questions: Iterator[Question]) -> None:
        labeller = self._labeller
        while batch := list(islice(questions, 1 + labeller.spare_requests)):
            labeller.spare_requests -= len(batch) - 1
            try:
                await together(map(self._ask, batch))
            finally:
                labeller.spare_requests += len(batch) - 1

    async def _ask(self, question: Question) -> int:
        ids = list(question.options)
        named = {"logprob_token_ids": ids}
        how = named if self._labeller.names_tokens else {"allowed_token_ids": ids, "logprobs": 0}
        output = await self._request(question.written, max_tokens=1, detokenize=False, **how)
        [step] = output.logprobs
        self._logprobs |= {node: step[token].logprob for token, node in question.options.items()}
        return int(output.token_ids[0])

    async def _thinking_marks(self, likeliest: int) -> tuple[str, str] | None:
        """Those of the thinking that the prompt has opened, or that the model opens by itself."""
        labeller = self._labeller
        if opened := labeller.has_opened_thinking(labeller.tail(self._ids)):
            return opened
        possible = labeller.marks_opened_by(likeliest)
        text = self._decode(await self._write(_TAIL)) if possible else ""
        return next((marks for marks in possible if text.startswith(marks[0])), None)

    async def _think(self, start: str, end: str, longest_label: int) -> tuple[str, bool]:
        """Lets the model think, and closes the thinking if it does not. Also tells whether it finished."""
        closing = self._tokens.plain_ids(end)
        room = self._tokens.limit - len(self._ids) - len(closing) - _MOST_LINE_ENDS - longest_label
        if room < 1:
            raise InvalidRequest(f"the input leaves no room to think within {self._tokens.limit} tokens")
        limits = (room, self.params.max_tokens, self.params.thinking_token_budget)
        most = min(limit for limit in limits if limit is not None and limit >= 0)
        ids = await self._write(most, stop=[end], skip_special_tokens=False) if most else []
        # The engine may have written on after the mark.
        length = bisect_left(range(len(ids) + 1), True, key=lambda size: end in self._decode(ids[:size]))
        finished = length <= len(ids)
        self._ids += ids[:length] if finished else ids + closing
        for _ in range(_MOST_LINE_ENDS):
            text = self._decode(following := await self._write(1))
            if not (text.isspace() and "\n" in text):
                break
            self._ids += following
        return self._decode(ids).partition(end)[0].removeprefix(start), finished

    async def _write(self, most: int, **sampling: Any) -> list[int]:
        """The model's likeliest next tokens."""
        return list((await self._request([], max_tokens=most, **sampling)).token_ids)

    async def _request(self, written: list[int], **sampling: Any) -> Any:
        prompt = self._prompt | {"prompt_token_ids": self._ids + written}
        greedy = SamplingParams(temperature=0, output_kind=RequestOutputKind.FINAL_ONLY, **sampling)
        request_id = f"{self.context.id}-label-{next(self._numbers)}"
        llm = self.serving.llm
        try:
            [output] = [one async for one in llm.generate(prompt, greedy, request_id, **self.options({}))]
        except asyncio.CancelledError:
            if not llm.errored:
                await llm.abort(request_id)  # vLLM misses one cancelled while it is being added
            raise
        if self._cached_tokens is None:
            self._cached_tokens = output.num_cached_tokens or 0
        check_finish(output.outputs[0])
        return output.outputs[0]


def without_thinking(params: GenerateParams) -> GenerateParams:
    """Unless the request says whether the model is to think."""
    given = params.chat_template_kwargs or {}
    if params.reasoning_effort or any(switch in given for switch in _THINKING_SWITCHES):
        return params
    off = dict.fromkeys(_THINKING_SWITCHES, False)
    return params.model_copy(update={"chat_template_kwargs": off | given})
