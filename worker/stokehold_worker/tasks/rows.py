"""Answers a bulk task, in which each row succeeds or fails alone."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import orjson

from stokehold_core.celery.messages import check_extra
from stokehold_core.coroutines import together
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_RESULT_BYTES
from stokehold_core.jobs.params import EmbedParams, GenerateParams
from stokehold_core.jobs.requests import (
    EmbedRequest,
    GenerateRequest,
    PoolRequest,
    RowsRequest,
    check_prompt,
    parse_request,
)
from stokehold_core.jobs.results import Usage
from stokehold_core.jobs.vectors import pack_vectors
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import Context, Embeddings, Engine, EngineDead, Fields, OnePassEngine
from stokehold_worker.tasks.answers import (
    NOT_FINITE,
    BadOutput,
    answer_alone,
    check_finite,
    failure_of,
    has_one_pass,
    non_finite_rows,
)
from stokehold_worker.tasks.logprobs import LogprobTexts

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_PARAMS_BYTES_AT_ONCE = 2 * 2**20  # as JSON, over the rows in the engine; they take 50 times that in memory
_ONE_PASS_ROWS_IN_A_SLOT = 4  # they end so soon that more must wait in the worker
_BYTES_BETWEEN_BREAKS = 2**18  # of outputs; to build them holds the engine's loop for a few milliseconds


async def answer_rows(
    engine: Engine, model: ModelSettings, rows: RowsRequest, context: Context, on_ended: Callable[[int], None]
) -> dict[str, Any]:
    """The fields of a RowsResult. `on_ended` hears of rows as they end, so that their slots are refilled."""
    task = _BulkTask(engine, model, rows, context, on_ended)
    if rows.of == "tokenizer":
        fields = await task.describe_tokenizer()
    elif rows.of == "engine":
        fields = {"outputs": [engine.info.model_dump()]}
    else:
        fields = await (task.embed_all() if rows.of == "embed" else task.answer_all())
    usage = Usage(
        prompt_tokens=sum(task.prompt_tokens),
        completion_tokens=task.completion_tokens,
        cached_tokens=task.cached_tokens,
    )
    return fields | {
        "errors": task.errors,
        "prompt_tokens": task.prompt_tokens,
        "truncated": sorted(task.truncated),
        "usage": usage.model_dump(),
    }


class _BulkTask:
    def __init__(
        self,
        engine: Engine,
        model: ModelSettings,
        rows: RowsRequest,
        context: Context,
        on_ended: Callable[[int], None],
    ) -> None:
        self._engine, self._model, self._rows = engine, model, rows
        self._context, self._on_ended = context, on_ended
        self.errors: dict[int, dict[str, Any]] = {}
        self.prompt_tokens = [0] * rows.size
        self.completion_tokens = self.cached_tokens = 0
        self.truncated: list[int] = []
        self._outputs: list[dict[str, Any] | orjson.Fragment | None] = [None] * rows.size
        self._output_bytes = 0
        self._logprobs = LogprobTexts()
        slots = max(engine.info.slots, model.slots or 0)
        self._at_once = max(1, min(slots, _PARAMS_BYTES_AT_ONCE // rows.params_size))

    async def describe_tokenizer(self) -> dict[str, Any]:
        tokenizing = await self._engine.tokenizing(self._rows.params.get("prompt_name"))
        return {"outputs": [asdict(tokenizing) | {"max_model_len": self._engine.info.max_model_len}]}

    async def answer_all(self) -> dict[str, Any]:
        """Rows with the same parameters go to the engine together where they can. The rest go alone."""
        rows, engine = self._rows, self._engine
        if rows.of == "pool" and engine.info.pools_in_batches:
            singles = [row for row, input in enumerate(rows.input) if _is_single(input, rows.task)]
            await self._each(self._pool_together, self._groups(singles))
        elif rows.of == "generate" and not rows.task and has_one_pass(engine):
            await self._each(partial(self._in_one_pass, engine), self._groups(range(rows.size)))
        left = [row for row, output in enumerate(self._outputs) if output is None and row not in self.errors]
        await self._each(self._answer, left)
        return {"outputs": self._outputs, "logprob_texts": self._logprobs}

    def _groups(self, rows: Iterable[int]) -> list[list[int]]:
        groups: dict[tuple[bool, bytes], list[int]] = {}
        for row in rows:
            is_pair = isinstance(self._rows.input[row], dict)
            groups.setdefault((is_pair, orjson.dumps(self._own_params(row))), []).append(row)
        return list(groups.values())

    async def _in_one_pass(self, engine: OnePassEngine, members: list[int]) -> None:
        try:
            params = GenerateParams.join(self._rows.params, self._own_params(members[0]))
        except InvalidRequest:
            return
        for first in range(0, len(members) if params.may_take_one_pass else 0, self._at_once):
            inputs = {}
            for row in members[first : first + self._at_once]:
                with suppress(InvalidRequest):
                    inputs[row] = GenerateRequest.checked(self._rows.input[row], params).input
            self._on_ended(lent := len(inputs) - len(inputs) // _ONE_PASS_ROWS_IN_A_SLOT)
            try:
                await self._keep_all(
                    inputs, await engine.in_one_pass([*inputs.values()], params, self._context)
                )
            except (EngineDead, InvalidRequest):
                raise
            except Exception as error:  # which only some of the rows may deserve
                logger.warning("rows go alone, as their pass raised %s", type(error).__name__)
            # Those that are left take their slots back.
            self._on_ended(sum(self._outputs[row] is not None for row in inputs) - lent)

    async def _keep_all(self, rows: Iterable[int], outputs: Iterable[Fields | None]) -> None:
        break_at = self._output_bytes + _BYTES_BETWEEN_BREAKS
        for row, output in zip(rows, outputs, strict=True):
            if output:
                self._keep(row, output)
            if self._output_bytes > break_at:
                self._check_size()
                await asyncio.sleep(0)
                break_at = self._output_bytes + _BYTES_BETWEEN_BREAKS

    async def _answer(self, row: int) -> None:
        rows = self._rows
        assert rows.of in ("generate", "pool")
        try:
            request = parse_request(
                rows.of, rows.input[row], rows.params, self._own_params(row), task=rows.task
            )
            check_extra(request.params, self._model.allow_extra)
            output, truncated = await answer_alone(self._engine, request, self._context_of(row))
            self._keep(row, output)
            if truncated:
                self.truncated.append(row)
        except Exception as error:
            self._fail([row], error)
        self._check_size()
        self._on_ended(1)

    def _keep(self, row: int, output: Fields) -> None:
        self._outputs[row], usage = output, output["usage"]
        # Encoded at once, since `n` and `labels` make a short row's output large, and its size must be known.
        if self._rows.of == "generate":
            if logprobs := output.pop("prompt_logprobs", None):
                self._logprobs.add(row, text := orjson.dumps(logprobs))
                self._output_bytes += len(text)
            self._outputs[row] = orjson.Fragment(encoded := orjson.dumps(output))
            self._output_bytes += len(encoded)
        self.prompt_tokens[row] = usage["prompt_tokens"]
        self.completion_tokens += usage["completion_tokens"]
        self.cached_tokens += usage["cached_tokens"]

    def _check_size(self) -> None:
        if self._output_bytes > MAX_RESULT_BYTES:
            raise InvalidRequest(f"the result is over the limit of {MAX_RESULT_BYTES} bytes")

    async def _pool_together(self, members: list[int]) -> None:
        rows = self._rows
        inputs: Any = [rows.input[row] for row in members]
        if isinstance(inputs[0], dict):
            inputs = {side: [pair[side] for pair in inputs] for side in ("query", "documents")}
        try:
            request = PoolRequest.parse(inputs, rows.params, self._own_params(members[0]), task=rows.task)
            check_extra(request.params, self._model.allow_extra)
            pooling = await self._engine.pool(request, self._context_of(members[0]))
            check_finite(pooling)
        except EngineDead:
            raise
        except Exception:  # which only some of the rows may deserve
            return
        no_usage = Usage().model_dump()
        for index, row in enumerate(members):
            if index in pooling.errors:
                self._fail([row], InvalidRequest(pooling.errors[index]))
                continue
            self.prompt_tokens[row] = pooling.prompt_tokens[index]
            usage = no_usage | {"prompt_tokens": pooling.prompt_tokens[index]}
            found = {"entities": [pooling.entities[index]]} if pooling.entities else {}
            self._outputs[row] = {"task": pooling.task, "data": [pooling.data[index]], "usage": usage} | found
        self.truncated += [members[index] for index in pooling.truncated]

    async def embed_all(self) -> dict[str, Any]:
        """Rows with the same parameters go to the engine together."""
        for row, prompt in enumerate(self._rows.input):
            try:
                check_prompt(prompt, "the input")
            except InvalidRequest as error:
                self._fail([row], error)
        groups = self._groups(row for row in range(self._rows.size) if row not in self.errors)
        embedded = [part for part in await self._each(self._embed, groups) if part]
        if len(embedded) == 1 and len(embedded[0][0]) == self._rows.size:
            return {"vectors": pack_vectors(embedded[0][1].vectors, self._rows.dtype)}
        # Rows may ask for fewer dimensions than others; `widths` then says how many of each row count.
        widths = np.zeros(self._rows.size, int)
        for members, embeddings in embedded:
            widths[members] = embeddings.vectors.shape[1]
        vectors = np.zeros((self._rows.size, widths.max(initial=0)), np.float32)
        for members, embeddings in embedded:
            vectors[members, : embeddings.vectors.shape[1]] = embeddings.vectors
        uneven = len({embeddings.vectors.shape[1] for _, embeddings in embedded}) > 1
        return {
            "vectors": pack_vectors(vectors, self._rows.dtype),
            "widths": widths.tolist() if uneven else None,
        }

    async def _embed(self, members: list[int]) -> tuple[list[int], Embeddings] | None:
        try:
            params = EmbedParams.join(self._rows.params, self._own_params(members[0]))
            check_extra(params, self._model.allow_extra)
            request = EmbedRequest([self._rows.input[row] for row in members], params)
            embeddings = await self._engine.embed(request, self._context_of(members[0]))
        except Exception as error:
            self._fail(members, error)
            return None
        for row, tokens in zip(members, embeddings.prompt_tokens, strict=True):
            self.prompt_tokens[row] = tokens
        for index, message in embeddings.errors.items():
            self._fail([members[index]], InvalidRequest(message))
        self._fail([members[index] for index in non_finite_rows(embeddings)], BadOutput(NOT_FINITE))
        self.truncated += [members[index] for index in embeddings.truncated]
        return members, embeddings

    async def _each(self, work: Callable[[Item], Awaitable[Any]], items: Sequence[Item]) -> list[Any]:
        """The results, in any order. Only some run at once, and the first error stops the others."""
        waiting, results = iter(items), []

        async def take_turns() -> None:
            for item in waiting:
                results.append(await work(item))
                await asyncio.sleep(0)  # a row that fails at once never waits, and would hold the loop

        await together(take_turns() for _ in items[: self._at_once])
        return results

    def _own_params(self, row: int) -> Any:
        return self._rows.row_params[row] if self._rows.row_params else None

    def _context_of(self, row: int) -> Context:
        return replace(self._context, id=f"{self._context.id}-{row}")

    def _fail(self, rows: list[int], error: Exception) -> None:
        # An engine's death is no row's fault: the whole task goes back.
        if isinstance(error, EngineDead) or (not isinstance(error, InvalidRequest) and self._engine.death()):
            raise error
        self.errors |= dict.fromkeys(rows, failure_of(error, self._context.id))


def _is_single(input: object, task: str | None) -> bool:
    """Whether a pool row is one text, or one pair to score."""
    if isinstance(input, dict):
        return (
            task in (None, "score")
            and input.keys() == {"query", "documents"}
            and all(isinstance(side, str) and side for side in input.values())
        )
    return isinstance(input, str) and bool(input) and task not in ("score", "rerank", "plugin")
