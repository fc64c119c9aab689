"""Anthropic's SDK, on the fake engine. tests/vllm/http/test_other_apis.py has it on a real model."""

import json

import anthropic
import httpx
import pytest

from stokehold import JobFailed
from stokehold_gateway.apis.anthropic import MESSAGES, MessageEvents
from tests.gateway.support import events_of, said
from tests.support import PATIENCE

HELLO = {"model": "chat", "max_tokens": 5, "messages": said("Hello")}
USAGE = {"prompt_tokens": 20, "cached_tokens": 16, "completion_tokens": 9}


@pytest.fixture(scope="module")
def claude(keyed_gateway):
    options = {"api_key": "acme-new", "max_retries": 0, "timeout": PATIENCE}
    with anthropic.Anthropic(base_url=keyed_gateway.url, **options) as sdk:
        yield sdk


def test_the_sdks_key_header_is_checked_and_its_errors_have_their_own_types(claude):
    assert claude.messages.create(**HELLO).stop_reason == "max_tokens"
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        claude.with_options(api_key="wrong").messages.create(**HELLO)
    with pytest.raises(anthropic.NotFoundError) as no_model:
        claude.messages.create(**HELLO | {"model": "none"})
    with pytest.raises(anthropic.InternalServerError) as failed:
        claude.messages.create(**HELLO | {"messages": said("FAIL")}, stream=True)
    types = [error.value.body["error"]["type"] for error in (wrong_key, no_model, failed)]
    assert types == ["authentication_error", "not_found_error", "api_error"]


def test_a_stream_that_is_cancelled_ends_in_an_error_that_the_sdk_raises(claude, stack):
    stream = claude.messages.create(**HELLO | {"model": "slow", "max_tokens": 10_000}, stream=True)
    stack.client.job(next(stream).message.id.removeprefix("msg_")).cancel()
    with pytest.raises(anthropic.APIStatusError, match="cancelled"):
        list(stream)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": said([{"type": "document", "source": {}}])}, r"messages\[0\].content.*'document'"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "only your own tools"),
        ({"container": "c"}, "container"),
        ({"extra_body": {"n": 2}}, "one answer"),
    ],
)
def test_what_a_model_here_cannot_do_is_refused(claude, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        claude.messages.create(**HELLO | fields)


def test_each_block_of_a_stream_stops_before_the_next_starts_and_they_add_up_to_the_message():
    call = MESSAGES.parse(HELLO, None, ())
    tool = {"id": "c", "function": {"name": "add", "arguments": '{"a": 1}'}}
    choice = {"reasoning": "Hm.", "text": "Adding.\n", "tool_calls": [tool], "finish_reason": "tool_calls"}
    result = {"choices": [choice], "usage": USAGE}
    deltas = [
        {"reasoning": "Hm."},
        {"text": "Adding."},
        {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "add", "arguments": '{"a"'}}]},
        {"text": "\n"},
        {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]},
    ]
    encoder = MessageEvents(call)
    raw = encoder.begin("0") + encoder.deltas(deltas) + encoder.result(result)
    events = list(events_of(httpx.Response(200, content=raw, headers={"content-type": "text/event-stream"})))
    indexes = [event.data["index"] for event in events if "index" in event.data]
    assert indexes == [0] * 3 + [1] * 3 + [2] * 4 + [3] * 3
    pieces = [event.data["delta"] for event in events if event.name == "content_block_delta"]
    thinking, text, tool_use = (whole := call.reply("0", result))["content"]
    assert "".join(piece.get("thinking", "") for piece in pieces) == thinking["thinking"] == "Hm."
    assert "".join(piece.get("text", "") for piece in pieces) == text["text"]
    assert json.loads("".join(piece.get("partial_json", "") for piece in pieces)) == tool_use["input"]
    assert events[-2].data["usage"] == whole["usage"]
    assert whole["usage"] == {"input_tokens": 4, "cache_read_input_tokens": 16, "output_tokens": 9}


def test_a_tools_input_may_be_incomplete_only_if_max_tokens_cut_it():
    def reply(finish_reason):
        tool = {"id": "c", "function": {"name": "add", "arguments": '{"a": 1, "b": "x'}}
        choice = {"text": "", "tool_calls": [tool], "finish_reason": finish_reason}
        return MESSAGES.parse(HELLO, None, ()).reply("0", {"choices": [choice], "usage": USAGE})

    assert (reply("length")["stop_reason"], reply("length")["content"][0]["input"]) == (
        "max_tokens",
        {"a": 1},
    )
    with pytest.raises(JobFailed, match="not JSON"):
        reply("tool_calls")


def texts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def conversation(**body):
    return MESSAGES.parse(HELLO | body, None, ()).request.input


def test_system_blocks_and_messages_become_paragraphs_of_one_message():
    messages = [*said("Hi"), {"role": "system", "content": "Be kind."}]
    found = conversation(system=texts("You are a poet.", "", "Be brief."), messages=messages)
    assert found == [{"role": "system", "content": "You are a poet.\n\nBe brief.\n\nBe kind."}, *said("Hi")]


def test_one_roles_messages_in_a_row_are_one_turn():
    replies = [{"role": "assistant", "content": content} for content in ("c", texts("d"))]
    found = conversation(messages=[*said("a"), *said(texts("b")), *replies, *said("e")])
    assert found == [*said("a\nb"), {"role": "assistant", "content": "c\nd"}, *said("e")]


@pytest.mark.parametrize(("failed", "seen"), [(True, "Error: No such city"), (False, "No such city")])
def test_the_model_sees_that_a_tool_failed(failed, seen):
    result = {"type": "tool_result", "tool_use_id": "c", "content": "No such city", "is_error": failed}
    assert conversation(messages=said([result])) == [{"role": "tool", "tool_call_id": "c", "content": seen}]
