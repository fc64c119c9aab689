"""The comparison at start: stock vLLM scores, as prompts, the answers that fast decoding gave."""

import asyncio
import random
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.inputs import tokens_input

from stokehold_worker.engine.vllm.decode.pace import FEWEST_RIDERS
from stokehold_worker.engine.vllm.kernels.single_queries import MANY_SEQUENCES

SEQUENCES = FEWEST_RIDERS + 8  # the smallest batch that it can check
TOKENS = 256  # more than any of them takes

_PROMPTS = MANY_SEQUENCES + 32
_SPAN_TOKENS = 96  # of a system message, and of a document
_ANSWER_TOKENS = 24
_SCORED = 3
_ROUNDING = 0.1  # a mean difference of logprobs; 16-bit weights stay well below it
_TIMES_STOCK = 3  # a quantised model may differ more, but then also from itself


async def find_difference(llm: Any) -> str | None:
    prompts = _prompts(llm.model_config.get_vocab_size())
    await llm.collective_rpc("share_however_little", args=(True,))
    difference = await _mean_difference(llm, prompts)
    await llm.collective_rpc("share_however_little", args=(False,))
    # So few prompts are never sped up.
    if difference <= _ROUNDING or difference <= _TIMES_STOCK * await _mean_difference(
        llm, prompts[-_SCORED:]
    ):
        return None
    return f"its logprobs are off by {difference:.2g} on average"


def _prompts(vocabulary: int) -> list[list[int]]:
    draw = random.Random(0)

    def tokens(length: int) -> list[int]:
        return draw.choices(range(vocabulary // 2), k=length)

    system, documents = tokens(_SPAN_TOKENS), [tokens(_SPAN_TOKENS), tokens(_SPAN_TOKENS)]
    return [system + documents[number % 2] + tokens(1 + number % SEQUENCES) for number in range(_PROMPTS)]


async def _mean_difference(llm: Any, prompts: list[list[int]]) -> float:
    answering = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "logprobs": 0}
    outputs = await asyncio.gather(*(_run(llm, prompt, **answering) for prompt in prompts))
    differences = []
    for output in outputs[-_SCORED:]:
        [answer] = output.outputs
        scored = await _run(
            llm, [*output.prompt_token_ids, *answer.token_ids], max_tokens=1, prompt_logprobs=0
        )
        steps = zip(answer.token_ids, answer.logprobs, scored.prompt_logprobs[-_ANSWER_TOKENS:], strict=True)
        differences += [abs(ours[token].logprob - theirs[token].logprob) for token, ours, theirs in steps]
    return float(np.mean(differences))


async def _run(llm: Any, prompt: list[int], **params: Any) -> Any:
    sampling = SamplingParams(seed=len(prompt), detokenize=False, **params)
    outputs = [output async for output in llm.generate(tokens_input(prompt), sampling, "decode-check")]
    return outputs[-1]
