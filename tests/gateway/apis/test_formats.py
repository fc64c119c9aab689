"""What the fake engine never produces (tools, reasoning, logprobs in streams), with no server."""

import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from stokehold import InvalidRequest
from stokehold.openai_format import ROUTES, parse
from stokehold.openai_format.generation import ChatChunks
from stokehold.openai_format.responses import ResponseEvents
from stokehold.streams import Cursor
from stokehold_gateway.apis.triton_format import TritonCall, TritonInputs
from tests.gateway.support import events_of, said

USAGE = {"prompt_tokens": 3, "completion_tokens": 5}
TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CHOICE = {
    "index": 0,
    "reasoning": "Hm.",
    "text": "Wait.",
    "tool_calls": [TOOL_CALL],
    "finish_reason": "tool_calls",
}
RESULT = {"choices": [CHOICE], "usage": USAGE}
DELTAS = [
    {"index": 0, "reasoning": "Hm."},
    {"index": 0, "text": "Wa"},
    {"index": 0, "text": "it."},
    {"index": 0, "tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": {"name": "add"}}]},
    {"index": 0, "tool_calls": [{"index": 0, "function": {"arguments": '{"a"'}}]},
    {
        "index": 0,
        "tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}],
        "finish_reason": "tool_calls",
    },
]


def streamed(encoder, deltas, result):
    content = encoder.begin("j") + encoder.deltas(Cursor(None).advance("a", deltas)) + encoder.result(result)
    response = httpx.Response(200, content=content, headers={"content-type": "text/event-stream"})
    return [event.data for event in events_of(response) if event.data != "[DONE]"]


# A job that kept no stream has its whole choices as its events.
either_stream = pytest.mark.parametrize("deltas", [DELTAS, [CHOICE]])


@either_stream
def test_chat_chunks_add_up_to_the_reply(deltas):
    call = parse("/v1/chat/completions", {"model": "m", "messages": said("a")})
    state = ChatCompletionStreamState()
    for chunk in streamed(ChatChunks(call), deltas, RESULT):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    for reply in (state.get_final_completion(), ChatCompletion.model_validate(call.reply("j", RESULT))):
        message = reply.choices[0].message
        assert (message.reasoning, message.content) == ("Hm.", "Wait.")
        assert [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("c1", "add", '{"a": 1}')
        ]


@either_stream
def test_response_events_add_up_to_the_reply(deltas):
    call = parse("/v1/responses", {"model": "m", "input": "a"})
    events, output = streamed(ResponseEvents(call), deltas, RESULT), call.reply("j", RESULT)["output"]
    assert events[-1]["response"]["output"] == output
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    items = Response.model_validate(call.reply("j", RESULT)).output
    assert [item.type for item in items] == ["reasoning", "message", "function_call"]


def test_a_response_request_becomes_a_conversation():
    image = {"type": "input_image", "image_url": "data:,"}
    body = {
        "model": "m",
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Add"}, image]},
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "c1", **TOOL_CALL["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": "1"},
        ],
        "tools": [{"type": "function", "name": "add", "parameters": {}}],
        "tool_choice": {"type": "function", "name": "add"},
        "text": {"format": {"type": "json_schema", "name": "sum", "schema": {}}},
    }
    request = parse("/v1/responses", body).request
    assert request.input == [
        {"role": "system", "content": "Be brief."},
        *said([{"type": "text", "text": "Add"}, {"type": "image_url", "image_url": {"url": "data:,"}}]),
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "1"},
    ]
    assert request.params.given() == {
        "tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "sum", "schema": {}}},
    }


def test_an_undefined_logprob_is_strict_json_in_the_form_of_each_route():
    logprobs = [{"token": "a", "logprob": None}, {"token": "bc", "logprob": -9999.0, "top": []}]
    result = {"choices": [{"index": 0, "text": "abc", "logprobs": logprobs}], "usage": USAGE}
    chat = parse("/v1/chat/completions", {"model": "m", "messages": said("a")}).reply("j", result)
    assert [entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]] == [-9999, -9999]
    completion = parse("/v1/completions", {"model": "m", "prompt": "a"}).reply("j", result)
    assert completion["choices"][0]["logprobs"] == {
        "tokens": ["a", "bc"],
        "token_logprobs": [None, -9999],
        "top_logprobs": [None, {"bc": -9999}],
        "text_offset": [0, 1],
    }


def test_triton_events_count_their_own_tokens_and_sum_logprobs():
    tokens = [{"token": text, "logprob": -1.0} for text in "abc"]
    deltas = [
        {"index": 0, "text": "ab", "logprobs": tokens[:2]},
        {"index": 0, "text": "c", "logprobs": tokens[2:], "finish_reason": "stop"},
    ]
    result = {
        "choices": [{"index": 0, "text": "abc", "logprobs": tokens, "finish_reason": "stop"}],
        "usage": USAGE,
    }
    outputs = ("num_output_tokens", "cumulative_logprob", "finish_reason")
    call = TritonCall("m", {"text_input": "a", "stream": True} | {f"return_{name}": True for name in outputs})
    assert [
        [event[name] for name in ("text_output", *outputs)] for event in streamed(call, deltas, result)
    ] == [
        ["ab", 2, -2, "None"],
        ["c", 1, -3, "stop"],
    ]


@pytest.mark.parametrize(("given", "priority"), [(-5, "high"), (0, "normal"), (2, "low"), ("bulk", "bulk")])
def test_vllms_priority_numbers_map_to_ours(given, priority):
    assert parse("/classify", {"model": "m", "input": "a", "priority": given}).priority == priority


WORDS = st.sampled_from(
    ["type", "role", "content", "name", "text", "format", "message", "function", "json_schema", "plugin", ""]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
STORED_PROMPT = ("/v1/responses", "prompt")
VALID = {"model": "m", "messages": said("a"), "prompt": "a", "input": "a", "query": "a", "documents": ["a"]}


@given(value=JSON)
def test_any_value_under_any_key_is_accepted_or_refused_but_never_a_crash(value):
    refusals = 0
    for url, route in ROUTES.items():
        valid = {
            key: VALID[key] for key in VALID.keys() & {"model", *route.own} if (url, key) != STORED_PROMPT
        }
        parse(url, valid)
        for key in ("model", "priority", "extra", "logprobs", "metadata", *route.own, *route.unsupported):
            try:
                json.dumps(parse(url, valid | {key: value}).request.arguments())
            except InvalidRequest:
                refusals += 1
    for key in ("parameters", "n", *TritonInputs.model_fields):
        try:
            TritonCall("m", {"text_input": "a", key: value})
        except InvalidRequest:
            refusals += 1
    assert refusals
