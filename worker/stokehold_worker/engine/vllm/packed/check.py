"""The start-up comparison of the packed path with the ordinary one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.inputs import tokens_input

from stokehold_worker.engine.vllm.packed.batcher import Head, with_trees
from stokehold_worker.engine.vllm.packed.path import PackedPath
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded

Ordinary = Callable[[Encoded, Head], Awaitable[NDArray[np.float32]]]

# How far rounding may move an output, as a share of its length.
_TOLERANCE = {"torch.float32": 1e-3, "torch.float16": 1e-2, "torch.bfloat16": 6e-2}
_QUANTISED_TOLERANCE = 0.15
_LONGEST_SAMPLE = 1100  # tokens; enough to pass the sliding windows that embedders have
_TEXT = "The stokers kept the boilers fed, day and night, and so the ship came home to port a week early. "


def tolerance(config: Any) -> float:
    return _QUANTISED_TOLERANCE if config.quantization else _TOLERANCE[str(config.dtype)]


def distance(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> float:
    """The largest, relative to an output's length. A single score may be near 0, so no length is under 1."""
    lengths = np.maximum(np.linalg.norm(theirs, axis=1), 1)
    return float(np.max(np.linalg.norm(ours - theirs, axis=1) / lengths))


async def find_difference(
    ordinary: Ordinary, samples: list[Encoded], config: Any, path: PackedPath
) -> str | None:
    """How the two paths differ on a few inputs, which share batches, if they do."""
    heads = [Head(use_activation=True), Head(use_activation=False)]
    if config.is_matryoshka:
        heads.append(Head(True, min(config.matryoshka_dimensions or [path.facts.width // 2])))
    cases = [(sample, head) for sample in samples for head in heads]
    if path.facts.window:
        length = min(2 * path.facts.window, _LONGEST_SAMPLE, path.facts.max_tokens, config.max_model_len)
        lengths = np.array([length], np.int32)
        cases.append((Encoded(np.resize(samples[0].ids, length), lengths, lengths), heads[0]))
    if length := min(path.facts.shares_up_to, config.max_model_len, path.pace.min_tokens // 2):
        rows = np.tile(np.resize(samples[0].ids, length), (4, 1))
        rows[:, -1] = np.resize(samples[0].ids, 4)
        lengths = np.full(4, length, np.int32)
        cases.append((Encoded(rows.ravel(), lengths, lengths), heads[0]))
    expected = [await ordinary(sample, head) for sample, head in cases]
    found = await asyncio.gather(*(path.batcher.run(sample, head, 0) for sample, head in cases))
    for (_, head), ours, theirs in zip(cases, found, expected, strict=True):
        if ours.shape != theirs.shape:
            return f"with {head}, its outputs have the shape {ours.shape}, not {theirs.shape}"
        if not (off := distance(ours, theirs)) <= tolerance(config):
            return f"with {head}, its outputs are off by {off:.2g} of their length"
    return None


async def find_logprob_difference(
    llm: Any, encode: Callable[[str], list[int]], path: PackedPath
) -> str | None:
    """For a generator: two prompts that begin alike, each with a tree of two branches."""
    ids = np.resize(encode(_TEXT), 20)
    prompts, branches = [ids[:17], np.append(ids[:10], ids[13:17])], [ids[17:], ids[:3]]
    tree = np.array([np.concatenate(branches), [0, 1, 2] * 2])
    found = await path.batcher.run(with_trees(prompts, [tree] * 2), Head(top=0, scores_prompt=True), 0)

    async def ordinary(*parts: Any) -> list[float]:
        tokens, asking = np.concatenate(parts).tolist(), SamplingParams(max_tokens=1, prompt_logprobs=0)
        [output] = [output async for output in llm.generate(tokens_input(tokens), asking, "packed-check")]
        return [
            step[token].logprob for token, step in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
        ]

    paths = await asyncio.gather(*(ordinary(prompt, branch) for prompt in prompts for branch in branches))
    expected = paths[0] + paths[1][-3:] + paths[2] + paths[3][-3:]
    off = np.abs(found[:, 0] - expected).mean()
    return None if off <= 2 * tolerance(llm.model_config) else f"its logprobs are off by {off:.2g} on average"
