"""Cohere's /v2/embed."""

from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import pybase64
from numpy.typing import NDArray

from stokehold.openai_format.call import Call, Json, Route, objects_in, required
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import EmbedParams, InputType
from stokehold_core.jobs.requests import EmbedRequest
from stokehold_core.jobs.vectors import unpack_vectors

MAX_TEXTS = 2048  # the reply is written in one piece, while other calls wait

_ENCODINGS: dict[str, Callable[[NDArray[np.float32]], Any]] = {
    "float": lambda vectors: vectors.tolist(),
    "base64": lambda vectors: [pybase64.b64encode_as_string(row.astype("<f4").tobytes()) for row in vectors],
    "ubinary": lambda vectors: np.packbits(vectors >= 0, axis=1).tolist(),
    "binary": lambda vectors: (np.packbits(vectors >= 0, axis=1).astype(int) - 128).tolist(),
}
_OWN = (
    "embedding_types", "encoding_format", "input_type", "inputs", "max_tokens", "output_dimension", "texts",
    "truncate",
)  # fmt: skip


def _build(body: Json, params: Json) -> EmbedRequest:
    kinds = body.get("embedding_types") or []
    if not isinstance(kinds, list) or not all(kind in list(_ENCODINGS) for kind in kinds):
        raise InvalidRequest(f"embedding_types must be a list of {', '.join(_ENCODINGS)}")
    if body.get("encoding_format") is not None:
        raise InvalidRequest("encoding_format is OpenAI's field: send embedding_types")
    input_type = body.get("input_type")
    # vLLM's clients give the name of one of the model's prompts.
    prompt = {"input_type" if input_type in get_args(InputType) else "prompt_name": input_type}
    translated = {"dimensions": body.get("output_dimension"), "encoding_format": "base64"}
    return EmbedRequest.parse(_texts(body), _truncation(body), params, prompt, translated)


def _texts(body: Json) -> list[str]:
    texts = body.get("texts")
    if (texts is None) == (body.get("inputs") is None):
        raise InvalidRequest("give either texts or inputs")
    if texts is None:
        texts = [_text_of(input) for input in objects_in(body["inputs"], "inputs")]
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise InvalidRequest("texts must be a list of strings")
    if len(texts) > MAX_TEXTS:
        raise InvalidRequest(f"there are {len(texts)} texts, over the limit of {MAX_TEXTS}")
    return texts


def _text_of(input: Json) -> str:
    parts = objects_in(required(input, "content", "inputs: "), "inputs: content")
    if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts):
        raise InvalidRequest("inputs: only text is supported")
    return "\n".join(part["text"] for part in parts)


def _truncation(body: Json) -> Json:
    truncate, most = body.get("truncate") or "END", body.get("max_tokens")
    if truncate not in ("END", "START", "NONE"):
        raise InvalidRequest("truncate must be END, START or NONE")
    if truncate == "NONE":
        if most is not None:
            raise InvalidRequest("max_tokens cuts each text, so it does not go with truncate NONE")
        return {}
    side = "left" if truncate == "START" else None
    return {"truncate_prompt_tokens": -1 if most is None else most, "truncation_side": side}


def _render(call: Call, job_id: str, result: Json) -> Json:
    vectors = unpack_vectors(result["vectors"])
    kinds = dict.fromkeys(call.body.get("embedding_types") or ["float"])
    meta = {
        "api_version": {"version": "2"},
        "billed_units": {"input_tokens": result["usage"]["prompt_tokens"]},
        "warnings": [f"text {index} was cut to fit" for index in result.get("truncated", ())],
    }
    return {
        "id": job_id,
        "response_type": "embeddings_by_type",
        "embeddings": {kind: _ENCODINGS[kind](vectors) for kind in kinds},
        "texts": call.request.input,
        "meta": meta,
    }


EMBED = Route(EmbedParams, own=_OWN, unsupported={"images": ([],)}, build=_build, render=_render)
