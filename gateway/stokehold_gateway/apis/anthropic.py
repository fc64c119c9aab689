"""Anthropic's /v1/messages and its count_tokens. A request is run as a chat."""

from typing import Any

from stokehold.openai_format.call import Call, Json, Route, object_in, objects_in, required
from stokehold.openai_format.events import NamedEvents, event
from stokehold_core.jobs.errors import InvalidRequest, JobFailed
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import GenerateRequest, PoolRequest
from stokehold_core.json_codec import load_result
from stokehold_gateway.apis.anthropic_messages import conversation_of
from stokehold_gateway.http.errors import anthropic_error

_OWN = ("messages", "output_config", "stop_sequences", "system", "thinking", "tool_choice", "tools")
_IGNORED = (
    "cache_control", "context_management", "diagnostics", "inference_geo", "speed", "user_profile_id",
    "workspace_id",
)  # fmt: skip
_UNSUPPORTED: dict[str, tuple[Any, ...]] = dict.fromkeys(
    ("container", "ec_transfer_params", "kv_transfer_params", "mcp_servers"), ([],)
)
_NO_PLACE_IN_THE_REPLY = (
    "logprobs", "logprob_token_ids", "prompt_logprobs", "return_prompt_text", "return_token_ids",
    "top_logprobs",
)  # fmt: skip
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _build(body: Json, params: Json) -> GenerateRequest:
    for key in _NO_PLACE_IN_THE_REPLY:
        if params.get(key) is not None:
            raise InvalidRequest(f"{key}: a message has no place for that; use /v1/chat/completions")
    messages, output = conversation_of(body), object_in(body, "output_config")
    translated = {
        "stop": body.get("stop_sequences"),
        "tools": [_tool(tool) for tool in objects_in(body.get("tools") or [], "tools")] or None,
        "reasoning_effort": output.get("effort"),
        "continue_final_message": messages[-1]["role"] == "assistant" or None,
        **_tool_choice(object_in(body, "tool_choice")),
        **_thinking(object_in(body, "thinking"), object_in(params, "chat_template_kwargs")),
    }
    if format := object_in(output, "format"):
        schema = {"name": "output", "schema": required(format, "schema", "output_config.format.")}
        translated["response_format"] = {"type": "json_schema", "json_schema": schema}
    request = GenerateRequest.parse(messages, params, translated)
    if request.size > 1:
        raise InvalidRequest("n: a message has one answer")
    return request


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InvalidRequest(f"tools: only your own tools are supported, not {tool['type']!r:.50}")
    required(tool, "input_schema", "tools: a tool's ")
    schema = object_in(tool, "input_schema")
    function = {
        "name": required(tool, "name", "tools: a tool's "),
        "parameters": schema | {"type": schema.get("type", "object")},
    }
    function |= {key: tool[key] for key in ("description", "strict") if tool.get(key) is not None}
    return {"type": "function", "function": function}


def _tool_choice(choice: Json) -> Json:
    if not choice:
        return {}
    params: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    if choice.get("type") == "tool":
        function = {"name": required(choice, "name", "tool_choice.")}
        return params | {"tool_choice": {"type": "function", "function": function}}
    if choice.get("type") not in list(_TOOL_CHOICES):
        raise InvalidRequest("tool_choice.type must be auto, any, tool or none")
    return params | {"tool_choice": _TOOL_CHOICES[choice["type"]]}


def _thinking(thinking: Json, template_options: Json) -> Json:
    """Only the model's chat template decides whether it thinks. `max_tokens` is the one budget."""
    if not thinking:
        return {}
    thinks = required(thinking, "type", "thinking.") != "disabled"
    return {"chat_template_kwargs": {"enable_thinking": thinks} | template_options}


def _build_count(body: Json, params: Json) -> PoolRequest:
    chat = _build(body, params)
    options = chat.params.chat_template_kwargs or {}
    if effort := chat.params.reasoning_effort:  # as vLLM hands it to the template of a chat
        options = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | options
    input = chat.params.model_dump(include={"tools", "add_generation_prompt", "continue_final_message"})
    input |= {"messages": chat.input, "chat_template_kwargs": options}
    kept = chat.params.model_dump(include={"add_special_tokens", "extra", "lora"})
    return PoolRequest.parse(input, kept, task="tokenize")


def _message(call: Call, job_id: str) -> Json:
    """A message that is still empty."""
    return {
        "id": f"msg_{job_id}",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def _ending(choice: Json) -> Json:
    if choice.get("finish_reason") == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if choice.get("tool_calls"):
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if isinstance(choice.get("stop_reason"), str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice["stop_reason"]}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def _usage_of(result: Json) -> Json:
    """Anthropic counts the tokens that were read from the cache apart from the rest of the input."""
    usage = result["usage"]
    cached = usage.get("cached_tokens", 0)
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.get("completion_tokens", 0),
    }


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _thinking_block(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_block(call: Json, spare_id: str, input: Any) -> Json:
    name = call["function"].get("name") or ""
    return {"type": "tool_use", "id": call.get("id") or f"toolu_{spare_id}", "name": name, "input": input}


def _render(call: Call, job_id: str, result: Json) -> Json:
    [choice] = result["choices"]
    calls, was_cut = choice.get("tool_calls") or (), choice.get("finish_reason") == "length"
    content = [_thinking_block(choice["reasoning"])] if choice.get("reasoning") else []
    if choice["text"] or not (calls or content):
        content.append(_text_block(choice["text"]))
    for index, tool in enumerate(calls):
        try:
            input = load_result(tool["function"]["arguments"] or "{}", may_be_cut=was_cut)
        except ValueError as error:
            raise JobFailed(f"the model wrote a tool's input that is not JSON: {error}") from None
        content.append(_tool_block(tool, f"{job_id}_{index}", input))
    return _message(call, job_id) | {"content": content, "usage": _usage_of(result)} | _ending(choice)


def _render_count(call: Call, job_id: str, result: Json) -> Json:
    return {"input_tokens": result["data"]["count"]}


class MessageEvents(NamedEvents):
    """Each content block is started, added to and stopped."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call, self._job_id = call, ""
        self._index, self._open_type = -1, ""  # of the latest block
        self._tool_blocks: dict[int, int] = {}  # a block's index, by its tool call's
        self._held_text = ""  # that came in the middle of a tool call

    def begin(self, job_id: str) -> bytes:
        self._job_id = job_id
        self._emit("message_start", message=_message(self._call, job_id))
        return self._flush()

    def deltas(self, deltas: list[Json]) -> bytes:
        for delta in deltas:
            if thoughts := delta.get("reasoning"):
                self._add_thinking(thoughts)
            if text := delta.get("text"):
                if self._open_type == "tool_use":
                    self._held_text += text
                else:
                    self._add_text(text)
            for index, call in enumerate(delta.get("tool_calls") or ()):
                self._add_call(call.get("index", index), call | {"function": call.get("function") or {}})
        return self._flush()

    def result(self, result: Json) -> bytes:
        if self._held_text or not self._open_type:
            self._add_text(self._held_text)
        self._emit("content_block_stop", index=self._index)
        self._emit("message_delta", delta=_ending(result["choices"][0]), usage=_usage_of(result))
        self._emit("message_stop")
        return self._flush()

    def error(self, status: int, body: Json) -> bytes:
        return event(anthropic_error(status, body), "error")

    def _add_thinking(self, thoughts: str) -> None:
        if self._open_type != "thinking":
            self._start(_thinking_block(""))
        self._add(self._index, type="thinking_delta", thinking=thoughts)

    def _add_text(self, text: str) -> None:
        if self._open_type != "text":
            self._start(_text_block(""))
        self._add(self._index, type="text_delta", text=text)

    def _add_call(self, number: int, call: Json) -> None:
        if number not in self._tool_blocks:
            self._start(_tool_block(call, f"{self._job_id}_{number}", {}))
            self._tool_blocks[number] = self._index
        if arguments := call["function"].get("arguments"):
            self._add(self._tool_blocks[number], type="input_json_delta", partial_json=arguments)

    def _start(self, block: Json) -> None:
        if self._open_type:
            self._emit("content_block_stop", index=self._index)
        self._index, self._open_type = self._index + 1, block["type"]
        self._emit("content_block_start", index=self._index, content_block=block)

    def _add(self, index: int, **delta: str) -> None:
        self._emit("content_block_delta", index=index, delta=delta)


MESSAGES = Route(GenerateParams, _OWN, _UNSUPPORTED, _build, _render, _IGNORED, MessageEvents)
COUNT_TOKENS = Route(GenerateParams, _OWN, _UNSUPPORTED, _build_count, _render_count, _IGNORED)
