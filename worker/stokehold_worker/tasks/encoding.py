"""Encodes a result for Redis without holding up the engine's loop."""

import asyncio
from collections import Counter
from operator import methodcaller
from typing import Any

import numpy as np
import orjson

from stokehold_core.celery.outcomes import encode_success
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_RESULT_BYTES
from stokehold_core.jobs.requests import EmbedRequest, Request, RowsRequest
from stokehold_core.jobs.vectors import pack_vectors
from stokehold_core.store.records import Outcome

_LARGE = 50_000  # values, which take a few milliseconds to encode; fewer are not worth a thread
_to_list = methodcaller("tolist")


async def encode_result(job_id: str, request: Request, result: dict[str, Any]) -> Outcome:
    """`result` holds JSON values and NumPy arrays."""
    if _count_values(result) < _LARGE:
        entry = encode_success(job_id, _encode(_with_vectors_as_asked(request, result)))
    else:
        entry = await asyncio.to_thread(
            lambda: encode_success(job_id, _encode_in_pieces(_with_vectors_as_asked(request, result)))
        )
    if len(entry) > MAX_RESULT_BYTES:
        raise InvalidRequest(f"the result is {len(entry)} bytes, over the limit of {MAX_RESULT_BYTES}")
    usage = result["usage"]
    return Outcome(entry, None, usage["prompt_tokens"], usage["completion_tokens"], _rows(request, result))


def _rows(request: Request, result: dict[str, Any]) -> dict[str, int] | None:
    if not isinstance(request, RowsRequest) or request.of in ("tokenizer", "engine"):
        return None
    failed = Counter(failure["code"] for failure in result["errors"].values())
    return failed + Counter(succeeded=request.size - failed.total())


def _with_vectors_as_asked(request: Request, result: dict[str, Any]) -> dict[str, Any]:
    if isinstance(request, EmbedRequest) and request.params.encoding_format == "base64":
        return result | {"vectors": pack_vectors(result["vectors"])}
    return result


def _encode(value: Any) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(value, default=_to_list, option=orjson.OPT_NON_STR_KEYS))


def _encode_in_pieces(value: Any) -> Any:
    """orjson keeps the GIL for a whole call, so one long call would stop the loop even from a thread."""
    if _count_values(value) < _LARGE:
        return _encode(value)
    if isinstance(value, dict):
        return {key: _encode_in_pieces(item) for key, item in value.items()}
    return [_encode_in_pieces(item) for item in value]


def _count_values(value: Any) -> int:
    """An estimate, for which a list is judged by its first item that is not None."""
    if isinstance(value, dict):
        return sum(map(_count_values, value.values()))
    if isinstance(value, list):
        for item in value:
            if item is not None:
                return len(value) * _count_values(item)
    return value.size if isinstance(value, np.ndarray) else 1
