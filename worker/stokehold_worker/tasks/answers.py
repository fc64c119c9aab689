"""One request's answer, as the fields of its result."""

import logging
import traceback
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import EmbedRequest, GenerateRequest, PoolRequest
from stokehold_core.jobs.results import Usage
from stokehold_core.jobs.token_tasks import TOKEN_TASKS
from stokehold_core.jobs.validation import check_json
from stokehold_worker.engine.interface import Context, Delta, Embeddings, Engine, OnePassEngine, Pooling

logger = logging.getLogger(__name__)

NOT_FINITE = "the model returned NaN or infinity"
_MAX_MESSAGE_LENGTH = 2000


class BadOutput(Exception):
    """The engine answered, but with numbers that mean nothing."""


def has_one_pass(engine: Engine) -> TypeGuard[OnePassEngine]:
    return engine.info.packed and "generate" in engine.info.kinds


async def answer(
    engine: Engine,
    request: GenerateRequest | EmbedRequest | PoolRequest,
    context: Context,
    on_delta: Callable[[Delta], None] | None = None,
) -> tuple[dict[str, Any], bool]:
    """The result's own fields (JSON values or NumPy arrays), and whether the input was cut to fit."""
    if has_one_pass(engine) and isinstance(request, GenerateRequest) and request.params.may_take_one_pass:
        [fields] = await engine.in_one_pass([request.input], request.params, context)
        if fields:
            return fields, False
    return await answer_alone(engine, request, context, on_delta)


async def answer_alone(
    engine: Engine,
    request: GenerateRequest | EmbedRequest | PoolRequest,
    context: Context,
    on_delta: Callable[[Delta], None] | None = None,
) -> tuple[dict[str, Any], bool]:
    if isinstance(request, GenerateRequest):
        generation = await engine.generate(request, context, on_delta if request.params.stream else None)
        fields: dict[str, Any] = {
            "text": generation.choices[0].text,
            "choices": [choice.model_dump() for choice in generation.choices],
            "usage": generation.usage.model_dump(),
        }
        if generation.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [logprob.model_dump() for logprob in generation.prompt_logprobs]
        if generation.transcript:
            fields["transcript"] = generation.transcript.model_dump()
        if generation.labelled:
            fields |= generation.labelled.model_dump()
        return fields, generation.truncated

    if isinstance(request, EmbedRequest):
        embeddings = await engine.embed(request, context)
        for index, error in sorted(embeddings.errors.items()):
            raise InvalidRequest(f"input[{index}]: {error}")
        for index in non_finite_rows(embeddings):
            raise BadOutput(f"input[{index}]: {NOT_FINITE}")
        usage = Usage(prompt_tokens=sum(embeddings.prompt_tokens))
        cut = {"truncated": embeddings.truncated} if embeddings.truncated else {}
        return {"vectors": embeddings.vectors, "usage": usage.model_dump(), **cut}, bool(cut)

    pooling = await engine.pool(request, context)
    where = "documents" if pooling.task in ("score", "rerank") else "input"
    for index, error in sorted(pooling.errors.items()):
        raise InvalidRequest(f"{where}[{index}]: {error}")
    if pooling.task not in TOKEN_TASKS:
        check_finite(pooling)
    data = pooling.data
    if pooling.task == "rerank":
        ranked = sorted(enumerate(data), key=lambda item: -item[1])[: request.params.top_n or None]
        data = [{"index": index, "score": score} for index, score in ranked]
    usage = Usage(prompt_tokens=sum(pooling.prompt_tokens))
    fields = {"task": pooling.task, "data": data, "usage": usage.model_dump()}
    if pooling.entities is not None:
        fields["entities"] = pooling.entities
    return fields, bool(pooling.truncated)


def check_finite(pooling: Pooling) -> None:
    for index, item in enumerate(pooling.data if isinstance(pooling.data, list) else [pooling.data]):
        if isinstance(item, np.ndarray):
            if not np.isfinite(item).all():
                raise BadOutput(f"input[{index}]: {NOT_FINITE}")
            continue
        try:
            check_json(item, "its output")
        except InvalidRequest as error:
            raise BadOutput(f"input[{index}]: {error}") from None


def non_finite_rows(embeddings: Embeddings) -> list[int]:
    rows: list[int] = np.flatnonzero(~np.isfinite(embeddings.vectors).all(axis=1)).tolist()
    return [row for row in rows if row not in embeddings.errors]


def failure_of(error: Exception, job_id: str) -> dict[str, Any]:
    """The fields of `Failure` for an error that one request raised."""
    code, message = "invalid_request" if isinstance(error, InvalidRequest) else "engine_error", str(error)
    if not isinstance(error, InvalidRequest | BadOutput):
        # The error's own text may quote the prompt, so the log gets only its type and place.
        place = "".join(traceback.format_tb(error.__traceback__, limit=-3))
        logger.error("the engine raised %s\n%s", type(error).__name__, place, extra={"job_id": job_id})
        message = f"{type(error).__name__}: {message}"
    return {"code": code, "message": message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()}
