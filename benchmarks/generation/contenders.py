"""The same requests, sent to a bare engine and to a fleet."""

import asyncio
import gc
import itertools
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import uvloop

from benchmarks.support.chat_requests import Work
from stokehold import AsyncClient

SAMPLING = {"ignore_eos": True}
RECIPE_DRAIN = 64

# Answers one prompt. Returns the tokens written and, if it streams, the moment that the first one came.
Ask = Callable[[str, int, bool], Awaitable[tuple[int, float]]]


@dataclass(frozen=True)
class Plan:
    warm_up: Work
    load: Work
    recipe: Work
    idle: Work
    chats: Work


async def throughput(ask: Ask, work: Work, at_once: int | None = None) -> float:
    """Output tokens a second, with `at_once` requests sent and awaited together (all, by default)."""
    step, tokens, started = at_once or len(work), 0, time.perf_counter()
    for first in range(0, len(work), step):
        answers = await asyncio.gather(*(ask(*request, False) for request in work[first : first + step]))
        tokens += sum(written for written, _ in answers)
    seconds = time.perf_counter() - started
    assert tokens == sum(length for _, length in work), "an answer was cut short"
    return tokens / seconds


async def idle_milliseconds(ask: Ask, work: Work) -> dict[str, float]:
    """Medians over short requests, sent one at a time."""
    to_result, to_first_token = [], []
    for number, (prompt, _) in enumerate(work):
        await asyncio.sleep(0.005)
        streams, started = bool(number % 2), time.perf_counter()
        _, first_token = await ask(prompt, 2, streams)
        (to_first_token if streams else to_result).append(
            (first_token if streams else time.perf_counter()) - started
        )
    return {
        "result ms": statistics.median(to_result) * 1e3,
        "first token ms": statistics.median(to_first_token) * 1e3,
    }


async def _measure(ask: Ask, plan: Plan) -> dict[str, float]:
    await throughput(ask, plan.warm_up)
    gc.freeze()  # as `vllm serve` does; collections otherwise cost a bare engine much of its speed
    figures = await idle_milliseconds(ask, plan.idle)
    return figures | {"tokens/s": await throughput(ask, plan.load)}


class Bare:
    """`AsyncLLM` with everything in flight, then fed as the usual recipe feeds it. Needs its own process."""

    def __init__(self, model: str, engine: dict[str, Any]) -> None:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, **engine))
        gc.set_threshold(50_000)  # as the fleet's worker does
        self._loop = uvloop.new_event_loop()  # the engine stays with the loop that first used it

    def measure(self, plan: Plan) -> dict[str, float]:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        llm, ids = self._llm, map(str, itertools.count())

        async def ask(prompt: str, length: int, streams: bool) -> tuple[int, float]:
            kind = RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY
            params, tokens, first = SamplingParams(max_tokens=length, output_kind=kind, **SAMPLING), 0, 0.0
            async for output in llm.generate(prompt, params, next(ids)):
                first = first or time.perf_counter()
                tokens += len(output.outputs[0].token_ids)
            return tokens, first

        async def measure() -> dict[str, float]:
            figures = await _measure(ask, plan)
            if plan.recipe:
                await llm.reset_prefix_cache()
                figures["recipe tokens/s"] = await throughput(ask, plan.recipe, RECIPE_DRAIN)
            return figures

        return self._loop.run_until_complete(measure())


def through_fleet(redis_url: str, name: str, plan: Plan) -> dict[str, float]:
    async def measure() -> dict[str, float]:
        async with AsyncClient(redis_url) as client:

            async def ask(prompt: str, length: int, streams: bool) -> tuple[int, float]:
                job, first = (
                    await client.generate(name, prompt, SAMPLING, max_tokens=length, stream=streams),
                    0.0,
                )
                if streams:
                    async for _ in job.stream():
                        first = first or time.perf_counter()
                return (await job.result()).usage.completion_tokens, first

            return await _measure(ask, plan)

    return uvloop.run(measure())
