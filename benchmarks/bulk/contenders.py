"""Two ways from a Parquet file of prompts to one of answers. Each is made in a process of its own."""

import gc
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import chunked

from benchmarks.gateway.servers import running_gateway
from benchmarks.support.chat_requests import Work
from benchmarks.support.common import running_fleet, wait_until_warm
from stokehold import Client

NAME = "model"


class Done(NamedTuple):
    seconds: float
    prompt_tokens: int
    answer_tokens: int


def write_work(work: Work, source: Path) -> Path:
    """The lengths hold with the parameters of `ending_at_a_stop`."""
    params = [{"min_tokens": length - 1} for _, length in work]
    pq.write_table(pa.table({"prompt": [prompt for prompt, _ in work], "sampling_params": params}), source)
    return source


def _chats(texts: Iterable[str], system: str | None) -> list[Any]:
    return [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in texts]


class Bare:
    """`LLM.generate`, given all rows at once, in the file's order."""

    def __init__(self, model: str, engine: dict[str, Any]) -> None:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        from vllm import LLM

        self._llm = LLM(model=model, **engine)
        self._sorted_ids = lru_cache(1)(self._tokenise)
        gc.freeze()  # as the fleet's worker does

    def describe(self) -> dict[str, Any]:
        return {"compiled": bool(self._llm.llm_engine.vllm_config.compilation_config.mode)}

    def run(
        self, source: Path, params: dict[str, Any], system: str | None = None, schema: Any = None
    ) -> Done:
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        began = time.monotonic()
        rows = pq.read_table(source).to_pydict()
        sampling = [SamplingParams(**params, **own) for own in rows["sampling_params"]]
        for own in sampling if schema else ():
            own.structured_outputs = StructuredOutputsParams(json=schema)
        if system:
            outputs = self._llm.chat(_chats(rows["prompt"], system), sampling, use_tqdm=False)
        else:
            outputs = self._llm.generate(rows["prompt"], sampling, use_tqdm=False)
        answers = [answer for output in outputs for answer in output.outputs]
        tokens = [len(answer.token_ids) for answer in answers]
        table = pa.table({"text": [answer.text for answer in answers], "completion_tokens": tokens})
        pq.write_table(table, source.with_suffix(".answers"))
        seconds = time.monotonic() - began
        return Done(seconds, sum(len(output.prompt_token_ids) for output in outputs), sum(tokens))

    def one_token(
        self, source: Path, system: str | None, *, from_ids: bool, scores_prompt: bool, at_once: int | None
    ) -> Done:
        """With `from_ids`, the rows are tokenised and sorted before the clock starts."""
        from vllm import SamplingParams

        asked = {"prompt_logprobs": 1} if scores_prompt else {}
        sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False, **asked)
        self._llm.reset_prefix_cache()
        began, texts = time.monotonic(), tuple(pq.read_table(source)["prompt"].to_pylist())
        if from_ids:
            prompts = [{"prompt_token_ids": ids} for ids in self._sorted_ids(texts, system)]
            gc.freeze()  # or each collection would walk through all those ids
            ask, began = self._llm.generate, time.monotonic()
        else:
            ask, prompts = self._llm.chat, _chats(texts, system)
        tokens, logprobs, read = [], [], 0
        for part in chunked(prompts, at_once):
            for output in ask(part, sampling, use_tqdm=False):
                tokens.append(output.outputs[0].token_ids[0])
                steps = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)
                logprobs.append([step[token].logprob for token, step in steps if step])
                read += len(output.prompt_token_ids)
        pq.write_table(pa.table({"token": tokens, "logprobs": logprobs}), source.with_suffix(".answers"))
        return Done(time.monotonic() - began, read, len(tokens))

    def _tokenise(self, texts: tuple[str, ...], system: str | None) -> list[list[int]]:
        tokenizer, prompts = self._llm.get_tokenizer(), list(texts)
        if system:
            prompts = tokenizer.apply_chat_template(
                _chats(texts, system), add_generation_prompt=True, tokenize=False
            )
        return sorted(tokenizer(prompts, add_special_tokens=not system)["input_ids"])

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class Fleet:
    """`client.run`, on a ready fleet. `table` is its model's."""

    def __init__(self, table: dict[str, Any]) -> None:
        self._running = ExitStack()
        self._supervisor = self._running.enter_context(running_fleet({NAME: table}, wait=False))
        wait_until_warm(self._supervisor)
        self._client = self._running.enter_context(Client(self.redis_url()))

    def redis_url(self) -> str:
        return self._supervisor.redis_url

    def log(self) -> str:
        return self._supervisor.log()

    def gateway_url(self) -> str:
        return self._running.enter_context(running_gateway(self._supervisor)).url

    def run(self, source: Path, params: dict[str, Any], system: str | None = None, **more: Any) -> Done:
        began, output = time.monotonic(), source.with_name("answers")
        options = {"task": "generate", "chat": bool(system), "params": params, "overwrite": True}
        summary = self._client.run(source, output, model=NAME, system=system, **more, **options)
        assert not summary.failed, summary
        return Done(time.monotonic() - began, summary.prompt_tokens, summary.completion_tokens)

    def close(self) -> None:
        self._running.close()
