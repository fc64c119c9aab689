"""/v1/responses, without its stored state: a request becomes a conversation."""

import time
from dataclasses import dataclass, field
from typing import Any

from stokehold.openai_format.call import Call, Json, Route, object_in, objects_in, required, usage_of
from stokehold.openai_format.events import NamedEvents, event
from stokehold.openai_format.generation import token_logprobs
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import GenerateRequest

_STATEFUL = ("background", "conversation", "previous_response_id", "prompt")
_UNSUPPORTED = (
    "access_programs", "background_options", "ec_transfer_params", "image", "kv_transfer_params",
    "max_tool_calls", "moderation", "previous_input_messages", "storage_routing",
)  # fmt: skip
_TRANSLATED = (
    "include", "input", "instructions", "max_output_tokens", "reasoning", "stream_options", "text",
    "tool_choice", "tools", "truncation",
)  # fmt: skip
_WITH_LOGPROBS = "message.output_text.logprobs"


def _build(body: Json, params: Json) -> GenerateRequest:
    for key in _STATEFUL:
        if body.get(key):
            raise InvalidRequest(f"{key} needs stored responses, and none are kept: send the whole input")
    object_in(body, "metadata")
    if not isinstance(body.get("instructions"), str | None):
        raise InvalidRequest("instructions must be a string")
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    messages += _conversation(required(body, "input"))
    translated = {
        "max_tokens": body.get("max_output_tokens"),
        "tools": [_tool(tool) for tool in objects_in(body.get("tools") or [], "tools")] or None,
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "response_format": _response_format(object_in(object_in(body, "text"), "format")),
        "reasoning_effort": object_in(body, "reasoning").get("effort"),
    }
    if isinstance(body.get("include"), list) and _WITH_LOGPROBS in body["include"]:
        translated["logprobs"] = 0
    if body.get("truncation") == "auto":
        translated |= {"truncate_prompt_tokens": -1, "truncation_side": "left"}
    elif body.get("truncation") not in (None, "disabled"):
        raise InvalidRequest("truncation must be auto or disabled")
    request = GenerateRequest.parse(messages, params, translated)
    for key in ("return_token_ids", "return_prompt_text"):
        if params.get(key):
            raise InvalidRequest(f"{key}: a response has no place for that; use /v1/chat/completions")
    if request.size > 1:
        raise InvalidRequest("n: a response has one answer")
    return request


def _conversation(input: object) -> list[Json]:
    messages: list[Json] = []
    if input and isinstance(input, str):
        return [{"role": "user", "content": input}]
    for index, item in enumerate(objects_in(input or [], "input")):
        at = f"input[{index}]."
        match item.get("type") or "message":
            case "message":
                role = required(item, "role", at)
                content = _content(required(item, "content", at), f"{at}content")
                messages.append({"role": "system" if role == "developer" else role, "content": content})
            case "function_call":
                function = {key: required(item, key, at) for key in ("name", "arguments")}
                call = {"id": required(item, "call_id", at), "type": "function", "function": function}
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": None})
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                content = _content(required(item, "output", at), f"{at}output")
                call_id = required(item, "call_id", at)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case "reasoning":  # chat templates leave out the reasoning of earlier messages
                pass
            case other:
                raise InvalidRequest(f"{at}type: {other!r:.50} is not supported")
    if not messages:
        raise InvalidRequest("input is empty")
    return messages


def _content(content: object, where: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for index, part in enumerate(objects_in(content, where)):
        at = f"{where}[{index}]."
        match part.get("type"):
            case "input_text" | "output_text" | "text":
                parts.append({"type": "text", "text": required(part, "text", at)})
            case "refusal":
                parts.append({"type": "text", "text": required(part, "refusal", at)})
            case "input_image":
                parts.append({"type": "image_url", "image_url": {"url": required(part, "image_url", at)}})
            case other:
                raise InvalidRequest(f"{at}type: {other!r:.50} is not supported")
    return parts


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise InvalidRequest(f"tools: only functions are supported, not {tool.get('type')!r:.50}")
    required(tool, "name", "tools: a function's ")
    return {"type": "function", "function": _picked(tool, "name", "description", "parameters", "strict")}


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    return {"type": "function", "function": {"name": required(choice, "name", "tool_choice.")}}


def _response_format(format: Json) -> Json | None:
    if format.get("type") != "json_schema":
        return format or None
    return {"type": "json_schema", "json_schema": _picked(format, "name", "description", "schema", "strict")}


def _picked(fields: Json, *keys: str) -> Json:
    return {key: fields[key] for key in keys if fields.get(key) is not None}


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _message_item(id: str, parts: list[Json], status: str) -> Json:
    return {"type": "message", "id": f"msg_{id}", "role": "assistant", "status": status, "content": parts}


def _reasoning_item(id: str, parts: list[Json], status: str) -> Json:
    return {"type": "reasoning", "id": f"rs_{id}", "status": status, "summary": [], "content": parts}


def _call_item(id: str, call_id: str | None, function: Json, status: str) -> Json:
    item = {"type": "function_call", "id": f"fc_{id}", "call_id": call_id or f"call_{id}", "status": status}
    return item | function


def _status_of(choice: Json) -> str:
    return "incomplete" if choice.get("finish_reason") == "length" else "completed"


def _response(call: Call, job_id: str, output: list[Json], result: Json | None) -> Json:
    """With no result, a response that is still in progress."""
    body, params = call.body, call.request.params
    assert isinstance(params, GenerateParams)
    status = _status_of(result["choices"][0]) if result else "in_progress"
    return {
        "id": f"resp_{job_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        "usage": _usage(result) if result else None,
        "instructions": body.get("instructions"),
        "max_output_tokens": params.max_tokens,
        "metadata": body.get("metadata") or {},
        "parallel_tool_calls": params.parallel_tool_calls is not False,
        "previous_response_id": None,
        "store": False,
        "temperature": params.temperature,
        "text": body.get("text") or {"format": {"type": "text"}},
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "top_p": params.top_p,
    }


def _usage(result: Json) -> Json:
    usage = usage_of(result)
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {
            "cached_tokens": result["usage"].get("cached_tokens", 0),
            "cache_write_tokens": 0,
        },
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage["total_tokens"],
    }


def _render(call: Call, job_id: str, result: Json) -> Json:
    [choice] = result["choices"]
    status, calls = _status_of(choice), choice.get("tool_calls") or ()
    output = []
    if thoughts := choice.get("reasoning"):
        output.append(_reasoning_item(job_id, [{"type": "reasoning_text", "text": thoughts}], status))
    if choice["text"] or not calls:
        part = _text_part(choice["text"], token_logprobs(choice.get("logprobs") or []))
        output.append(_message_item(job_id, [part], status))
    for index, tool in enumerate(calls):
        output.append(_call_item(f"{job_id}_{index}", tool.get("id"), tool["function"], status))
    return _response(call, job_id, output, result)


@dataclass(slots=True)
class _Item:
    kind: str  # as the names of its events spell it
    json: Json
    position: Json
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


class ResponseEvents(NamedEvents):
    """Each output item is opened, added to and closed."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call, self._job_id = call, ""
        self._items: dict[str | int, _Item] = {}  # by kind, or by a tool call's index
        self._sequence = 0
        self._logprobs: list[Json] = []  # of tokens whose text is held back

    def begin(self, job_id: str) -> bytes:
        self._job_id = job_id
        for name in ("created", "in_progress"):
            self._emit(name, response=_response(self._call, job_id, [], None))
        return self._flush()

    def deltas(self, deltas: list[Json]) -> bytes:
        for delta in deltas:
            self._logprobs += token_logprobs(delta.get("logprobs") or [])
            if thoughts := delta.get("reasoning"):
                self._add(self._text_item("reasoning_text"), thoughts)
            if text := delta.get("text"):
                item, logprobs, self._logprobs = self._text_item("output_text"), self._logprobs, []
                item.logprobs += logprobs
                self._add(item, text, logprobs=logprobs)
            for index, call in enumerate(delta.get("tool_calls") or ()):
                self._add_call(call.get("index", index), call.get("id"), call.get("function") or {})
        return self._flush()

    def result(self, result: Json) -> bytes:
        if not self._items:
            self._text_item("output_text")
        status = _status_of(result["choices"][0])
        for item in self._items.values():
            self._close(item, status)
        output = [item.json for item in self._items.values()]
        self._emit(status, response=_response(self._call, self._job_id, output, result))
        return self._flush()

    def error(self, status: int, body: Json) -> bytes:
        # The fields are the protocol's; the nested `error` is what makes OpenAI's SDKs raise.
        return event(body["error"] | body | {"type": "error", "sequence_number": self._sequence}, "error")

    def _text_item(self, kind: str) -> _Item:
        if kind not in self._items:
            make = _message_item if kind == "output_text" else _reasoning_item
            item = self._open(kind, kind, make(self._job_id, [], "in_progress"))
            item.position["content_index"] = 0
            self._emit("content_part.added", **item.position, part=_part(item))
        return self._items[kind]

    def _add_call(self, index: int, call_id: str | None, function: Json) -> None:
        name = function.get("name") or ""
        if index in self._items:
            self._items[index].json["name"] += name
        else:
            opened = {"name": name, "arguments": ""}
            json = _call_item(f"{self._job_id}_{index}", call_id, opened, "in_progress")
            self._open(index, "function_call_arguments", json)
        if arguments := function.get("arguments"):
            self._add(self._items[index], arguments)

    def _open(self, key: str | int, kind: str, json: Json) -> _Item:
        self._emit("output_item.added", output_index=len(self._items), item=json)
        self._items[key] = _Item(kind, json, {"item_id": json["id"], "output_index": len(self._items)})
        return self._items[key]

    def _add(self, item: _Item, piece: str, **fields: Any) -> None:
        item.pieces.append(piece)
        self._emit(f"{item.kind}.delta", **item.position, delta=piece, **fields)

    def _close(self, item: _Item, status: str) -> None:
        if item.kind == "function_call_arguments":
            item.json["arguments"] = arguments = "".join(item.pieces)
            self._emit(f"{item.kind}.done", **item.position, name=item.json["name"], arguments=arguments)
        else:
            if item.kind == "output_text":
                item.logprobs += self._logprobs
            part = _part(item)
            item.json["content"] = [part]
            self._emit(f"{item.kind}.done", **item.position, text=part["text"], logprobs=item.logprobs)
            self._emit("content_part.done", **item.position, part=part)
        item.json["status"] = status
        self._emit("output_item.done", output_index=item.position["output_index"], item=item.json)

    def _emit(self, name: str, /, **fields: Any) -> None:
        super()._emit(f"response.{name}", sequence_number=self._sequence, **fields)
        self._sequence += 1


def _part(item: _Item) -> Json:
    text = "".join(item.pieces)
    return (
        _text_part(text, item.logprobs) if item.kind == "output_text" else {"type": item.kind, "text": text}
    )


RESPONSES = Route(
    GenerateParams,
    own=(*_TRANSLATED, *_STATEFUL),
    unsupported=dict.fromkeys(_UNSUPPORTED, ())
    | {"context_management": ([],), "enable_response_messages": (False,)},
    build=_build,
    render=_render,
    encoder=ResponseEvents,
)
