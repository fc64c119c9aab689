"""/v1/embeddings, /pooling, /classify, /score, /rerank, /tokenize and /detokenize."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pybase64

from stokehold.openai_format.call import Call, Json, Route, refuse_openai_token_ids, required, usage_of
from stokehold.openai_format.generation import envelope
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import EmbedParams, Params, PoolParams
from stokehold_core.jobs.requests import EmbedRequest, PoolRequest
from stokehold_core.jobs.token_tasks import TOKEN_TASKS, DetokenizeInput, TokenizeInput
from stokehold_core.jobs.vectors import unpack_vectors

# The options of a conversation, which these routes do not take.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (False,),
    "chat_template_kwargs": (),
    "continue_final_message": (False,),
    "messages": (),
}
_ENCODING = ("encoding_format", "embed_dtype", "endianness")
_AS_FLOATS = {"encoding_format": ("float",), "embed_dtype": ("float32",), "endianness": ("native", "little")}
_FORMATS = ("float", "base64")
_DTYPES = {"float32": "f4", "float16": "f2"}
_BYTE_ORDERS = {"native": "<", "little": "<", "big": ">"}
PAIR_KEYS = ("query", "queries", "text_1", "data_1", "documents", "items", "text_2", "data_2")
_SYNONYMS = {"data_1": "text_1", "data_2": "text_2", "items": "documents"}


def _check_encoding(body: Json) -> None:
    for key, choices in zip(_ENCODING, (_FORMATS, _DTYPES, _BYTE_ORDERS), strict=True):
        if body.get(key) not in (None, *choices):
            raise InvalidRequest(f"{key} must be {' or '.join(choices)}, not {body[key]!r:.50}")


def _texts(body: Json) -> Any:
    if not isinstance(required(body, "input"), str | list):
        raise InvalidRequest("input must be a string, a list of strings or token ids")
    return body["input"]


def _base64(rows: Iterable[Any], body: Json) -> Iterator[str]:
    dtype = _BYTE_ORDERS[body.get("endianness") or "little"] + _DTYPES[body.get("embed_dtype") or "float32"]
    return (pybase64.b64encode_as_string(np.asarray(row, dtype).tobytes()) for row in rows)


def _listing(prefix: str, call: Call, job_id: str, result: Json, data: Iterable[Json]) -> Json:
    reply = envelope(f"{prefix}-{job_id}", "list", call.model)
    return reply | {"data": iter(data), "usage": usage_of(result)}


def _build_embeddings(body: Json, params: Json) -> EmbedRequest:
    _check_encoding(body)
    # Whatever the caller asked for, bytes are the cheap way through Redis.
    request = EmbedRequest.parse(_texts(body), params | {"encoding_format": "base64"})
    refuse_openai_token_ids(body, request.input)
    return request


def _render_embeddings(call: Call, job_id: str, result: Json) -> Json:
    vectors = unpack_vectors(result["vectors"])
    as_base64 = call.body.get("encoding_format") == "base64"
    rows = _base64(vectors, call.body) if as_base64 else (vector.tolist() for vector in vectors)
    data = ({"index": index, "object": "embedding", "embedding": row} for index, row in enumerate(rows))
    return _listing("embd", call, job_id, result, data)


def _build_pooling(body: Json, params: Json) -> PoolRequest:
    _check_encoding(body)
    task = body.get("task")
    if body.get("data") is not None:
        if task not in (None, "plugin") or body.get("input") is not None:
            raise InvalidRequest("data is for a plugin, so it goes with no input and no other task")
        return PoolRequest.parse(body["data"], params, task="plugin")
    if task in ("score", "rerank", *TOKEN_TASKS):
        raise InvalidRequest(f"the task {task} has a route of its own: /{task}")
    if task == "plugin":
        raise InvalidRequest("data is required for a plugin")
    return PoolRequest.parse(_texts(body), params, task=task)


def _render_pooling(call: Call, job_id: str, result: Json) -> Json:
    if result["task"] == "plugin":
        return {"request_id": f"pool-{job_id}", "created_at": int(time.time()), "data": result["data"]}
    rows = [item["probs"] for item in result["data"]] if result["task"] == "classify" else result["data"]
    if call.body.get("encoding_format") == "base64":
        rows = _base64(rows, call.body)
    data = ({"index": index, "object": "pooling", "data": row} for index, row in enumerate(rows))
    if entities := result.get("entities"):
        data = (item | {"entities": found} for item, found in zip(data, entities, strict=True))
    return _listing("pool", call, job_id, result, data)


def _build_classify(body: Json, params: Json) -> PoolRequest:
    return PoolRequest.parse(_texts(body), params, task="classify")


def _render_classify(call: Call, job_id: str, result: Json) -> Json:
    data = [
        {"index": index, **item, "num_classes": len(item["probs"])}
        for index, item in enumerate(result["data"])
    ]
    return _listing("classify", call, job_id, result, data)


def _build_pairs(task: str, body: Json, params: Json) -> PoolRequest:
    given = [key for key in PAIR_KEYS if body.get(key) is not None]
    pairs = {_SYNONYMS.get(key, key): body[key] for key in given}
    if len(pairs) < len(given):
        raise InvalidRequest(f"give the queries once and the documents once, not as {', '.join(given)}")
    return PoolRequest.parse(pairs, params, task=task)


def _build_coheres_rerank(body: Json, params: Json) -> PoolRequest:
    """Cohere cuts a long document, and scores from 0 to 1. vLLM's clients ask for logits in so many words."""
    wants_logits = PoolParams.join(params).use_activation is False
    defaults = {"truncate_prompt_tokens": -1, "unit_scores": not wants_logits}
    return _build_pairs("rerank", body, PoolParams.join(defaults, params).given())


def _render_score(call: Call, job_id: str, result: Json) -> Json:
    data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(result["data"])]
    return _listing("score", call, job_id, result, data)


def _render_rerank(call: Call, job_id: str, result: Json) -> Json:
    input: Any = call.request.input
    results = [{"index": item["index"], "relevance_score": item["score"]} for item in result["data"]]
    if call.body.get("return_documents") is not False:
        for item in results:
            item["document"] = {"text": input["documents"][item["index"]]}
    return {"id": f"rerank-{job_id}", "model": call.model, "results": results, "usage": usage_of(result)}


def _token_route(task: str, *keys: str) -> Route:
    def build(body: Json, params: Json) -> PoolRequest:
        return PoolRequest.parse({key: body[key] for key in keys if key in body}, params, task=task)

    return Route(Params, keys, {}, build, lambda _call, _id, result: result["data"])


EMBEDDINGS = Route(EmbedParams, ("input", *_ENCODING), _UNSUPPORTED, _build_embeddings, _render_embeddings)
# GuideLLM asks every route for a stream, and reads plain JSON from this one.
POOLING = Route(
    PoolParams,
    ("input", "data", "task", *_ENCODING, "stream", "stream_options"),
    _UNSUPPORTED,
    _build_pooling,
    _render_pooling,
)
CLASSIFY = Route(PoolParams, ("input",), _UNSUPPORTED | _AS_FLOATS, _build_classify, _render_classify)
_NOT_FOR_PAIRS = _UNSUPPORTED | _AS_FLOATS
_NOT_FOR_PAIRS |= {"instruction": (), "max_tokens_per_query": (0,)}
_RERANK_KEYS = (*PAIR_KEYS, "return_documents")
SCORE = Route(PoolParams, PAIR_KEYS, _NOT_FOR_PAIRS, partial(_build_pairs, "score"), _render_score)
RERANK = Route(PoolParams, _RERANK_KEYS, _NOT_FOR_PAIRS, partial(_build_pairs, "rerank"), _render_rerank)
COHERE_RERANK = replace(RERANK, build=_build_coheres_rerank)
TOKENIZE = _token_route("tokenize", *TokenizeInput.model_fields)
DETOKENIZE = _token_route("detokenize", *DetokenizeInput.model_fields)
