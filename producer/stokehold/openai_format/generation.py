"""/v1/chat/completions and /v1/completions."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, count
from typing import Any

import orjson

from stokehold.openai_format.call import (
    Call,
    Json,
    Route,
    object_in,
    refuse_openai_token_ids,
    required,
    usage_of,
)
from stokehold.openai_format.events import DONE, Encoder, event
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_INPUTS, MAX_JOB_BYTES
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import GenerateRequest, check_prompt, check_repeats
from stokehold_core.json_codec import json_line

MAX_PROMPTS = 2048  # in one call to /v1/completions; each is a job

_LEAST_LOGPROB = -9999.0  # chat has no null for an undefined one
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "ec_transfer_params": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "return_token_offsets": (False,),
    "use_beam_search": (False,),
}
_LABEL_FIELDS = ("label", "probs", "coverage")
_PROMPT_FIELDS = ("prompt_token_ids", "prompt_text")


def _build_chat(body: Json, params: Json) -> GenerateRequest:
    messages = required(body, "messages")
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise InvalidRequest("messages must be a list of one or more objects, each with a role")
    object_in(body, "stream_options")
    if not params.get("logprobs") and params.get("top_logprobs") == 0:
        del params["top_logprobs"]
    if documents := body.get("documents"):
        params["chat_template_kwargs"] = object_in(params, "chat_template_kwargs") | {"documents": documents}
    return GenerateRequest.parse(messages, params)


def _render_chat(call: Call, job_id: str, result: Json) -> Json:
    reply = envelope(f"chatcmpl-{job_id}", "chat.completion", call.model)
    reply |= _prompt_fields(result["choices"][0])
    if result.get("prompt_logprobs"):
        reply["prompt_logprobs"] = result["prompt_logprobs"]
    choices = (_chat_choice(choice) | _label_fields(result) for choice in result["choices"])
    return reply | {"choices": choices, "usage": usage_of(result)}


def _chat_choice(choice: Json) -> Json:
    message = {"role": "assistant", "content": choice["text"], "refusal": None}
    if choice.get("tool_calls"):
        message |= {"content": choice["text"] or None, "tool_calls": choice["tool_calls"]}
    if choice.get("reasoning"):
        message["reasoning"] = choice["reasoning"]
    logprobs = _chat_logprobs(choice.get("logprobs"))
    return {"index": choice["index"], "message": message, "logprobs": logprobs} | _finish_fields(choice)


def _chat_logprobs(entries: list[Json] | None) -> Json | None:
    return None if entries is None else {"content": token_logprobs(entries)}


def token_logprobs(entries: list[Json]) -> list[Json]:
    return [_token(entry) | {"top_logprobs": list(map(_token, entry.get("top", ())))} for entry in entries]


def _token(entry: Json) -> Json:
    logprob = _LEAST_LOGPROB if entry["logprob"] is None else entry["logprob"]
    return {"token": entry["token"], "logprob": logprob, "bytes": list(entry["token"].encode())}


def _build_completions(body: Json, given: Json) -> list[GenerateRequest]:
    """A request for each prompt. They share one `params`."""
    prompt = required(body, "prompt")
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if is_several else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequest(f"prompt has {len(prompts)} items, over the limit of {MAX_PROMPTS}")
    object_in(body, "stream_options")
    for index, prompt in enumerate(prompts):
        check_prompt(prompt, f"prompt[{index}]" if index else "prompt")
    refuse_openai_token_ids(body, prompts)
    first = GenerateRequest.parse(prompts[0], given)
    if len(prompts) == 1:
        return [first]
    params = first.params
    if (choices := len(prompts) * first.size) > MAX_INPUTS:
        raise InvalidRequest(f"the prompts times n make {choices} choices, over the limit of {MAX_INPUTS}")
    if (size := len(orjson.dumps(params.given()))) * len(prompts) > MAX_JOB_BYTES:
        raise InvalidRequest(
            f"each of {len(prompts)} prompts takes a copy of {size} bytes of parameters, "
            f"over the limit of {MAX_JOB_BYTES} bytes in all: send fewer prompts at once"
        )
    if params.echoes:
        check_repeats("echo", sum(map(len, prompts)), first.size)
    return [GenerateRequest(prompt, params) for prompt in prompts]


def _render_completions(call: Call, job_id: str, *results: Json) -> Json:
    """With a result for each prompt, the choices are numbered through."""
    reply = envelope(f"cmpl-{job_id}", "text_completion", call.model)
    return reply | {"choices": _completion_choices(call, results), "usage": usage_of(*results)}


def _completion_choices(call: Call, results: Iterable[Json]) -> Iterator[Json]:
    echoes = isinstance(call.request, GenerateRequest) and call.request.params.echoes
    indexes = count()
    for result in results:
        shared = _prompt_fields(result["choices"][0]) | _label_fields(result)
        if prompt_logprobs := result.get("prompt_logprobs"):
            shared["prompt_logprobs"] = prompt_logprobs
        for choice in result["choices"]:
            entries = choice.get("logprobs")
            if echoes and prompt_logprobs and entries is not None:
                entries = prompt_logprobs + entries
            own = {"index": next(indexes), "text": choice["text"], "logprobs": _completion_logprobs(entries)}
            yield own | _finish_fields(choice) | shared


def _completion_logprobs(entries: list[Json] | None, offset: int = 0) -> Json | None:
    if entries is None:
        return None
    tokens = [entry["token"] for entry in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [_alternatives(entry) for entry in entries],
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }


def _alternatives(entry: Json) -> Json | None:
    if entry["logprob"] is None:
        return None
    alternatives: Json = {}
    for other in (*entry.get("top", ()), entry):
        if other["logprob"] is not None:
            alternatives.setdefault(other["token"], other["logprob"])
    return alternatives


def envelope(id: str, kind: str, model: str) -> Json:
    return {"id": id, "object": kind, "created": int(time.time()), "model": model}


def _finish_fields(choice: Json) -> Json:
    """The fields that chat and completions write alike, at the end of a choice or a delta."""
    fields = {"finish_reason": choice.get("finish_reason"), "stop_reason": choice.get("stop_reason")}
    if "token_ids" in choice:
        fields["token_ids"] = choice["token_ids"]
    return fields | _label_fields(choice)


def _label_fields(source: Json) -> Json:
    """What a job with `labels` adds to its choice, from its result or its last delta."""
    return {key: source[key] for key in _LABEL_FIELDS} if "label" in source else {}


def _prompt_fields(choice: Json) -> Json:
    """What the caller asked to know about its prompt. Only the first choice holds that."""
    return {key: choice[key] for key in _PROMPT_FIELDS if key in choice}


class _Chunks(Encoder):
    id_prefix: str
    object_name: str

    def __init__(self, call: Call) -> None:
        self._call = call
        self._results: list[Json] = []

    def begin(self, job_id: str) -> bytes:
        self._envelope = envelope(f"{self.id_prefix}-{job_id}", self.object_name, self._call.model)
        # There is a chunk for each token, so all that comes before its choice is encoded once.
        self._before_choice = b"data: " + json_line(self._envelope | {"choices": []}).removesuffix(b"]}")
        return b""

    def deltas(self, deltas: list[Json]) -> bytes:
        return b"".join([self._chunk(self._choice(delta)) for delta in deltas])

    def result(self, result: Json) -> bytes:
        self._results.append(result)
        if len(self._results) < len(self._call.requests):
            return b""
        if not object_in(self._call.body, "stream_options").get("include_usage"):
            return DONE
        return event(self._envelope | {"choices": [], "usage": usage_of(*self._results)}) + DONE

    def _chunk(self, choice: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._before_choice, json_line(choice))

    @abstractmethod
    def _choice(self, delta: Json) -> Json: ...


class ChatChunks(_Chunks):
    id_prefix, object_name = "chatcmpl", "chat.completion.chunk"

    def begin(self, job_id: str) -> bytes:
        super().begin(job_id)
        self._wants_prompt = any(map(self._call.body.get, ("return_token_ids", "return_prompt_text")))
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk({"index": index} | opening) for index in range(self._call.request.size))

    def deltas(self, deltas: list[Json]) -> bytes:
        chunks = super().deltas(deltas)
        if self._wants_prompt:  # chat has these fields beside the choices, not in one
            for fields in filter(None, map(_prompt_fields, deltas)):
                chunks = event(self._envelope | {"choices": [self._choice({"index": 0})]} | fields) + chunks
        return chunks

    def _choice(self, delta: Json) -> Json:
        piece = {"content": delta["text"]} if "text" in delta else {}
        choice = {"index": delta["index"], "delta": piece, "logprobs": None, "finish_reason": None}
        if piece and len(delta) == 4:  # its id, type, index and text: nearly every delta
            return choice
        if delta.get("reasoning"):
            piece["reasoning"] = delta["reasoning"]
        if calls := delta.get("tool_calls"):
            piece["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
        choice["logprobs"] = _chat_logprobs(delta.get("logprobs"))
        return choice | _finish_fields(delta)


class CompletionChunks(_Chunks):
    id_prefix, object_name = "cmpl", "text_completion"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._lengths: Counter[int] = Counter()

    def _choice(self, delta: Json) -> Json:
        index = len(self._results) * self._call.request.size + delta["index"]  # numbered through all prompts
        text = delta.get("text", "")
        logprobs = _completion_logprobs(delta.get("logprobs"), self._lengths[index])
        self._lengths[index] += len(text)
        choice = {"index": index, "text": text, "logprobs": logprobs}
        return choice | _finish_fields(delta) | _prompt_fields(delta)


CHAT = Route(
    GenerateParams,
    own=("messages", "documents", "stream_options"),
    unsupported=_UNSUPPORTED
    | dict.fromkeys(("audio", "function_call", "moderation", "web_search_options"), ())
    | {
        "functions": ([],),
        "modalities": (["text"],),
        "return_assistant_tokens_mask": (False,),
        "verbosity": ("medium",),
    },
    build=_build_chat,
    render=_render_chat,
    encoder=ChatChunks,
)
COMPLETIONS = Route(
    GenerateParams,
    own=("prompt", "stream_options"),
    unsupported=_UNSUPPORTED | {"prompt_embeds": (), "suffix": ("",)},
    build=_build_completions,
    render=_render_completions,
    encoder=CompletionChunks,
)
