"""Fuzzes the code that reads what callers and receivers send. It may refuse, but never crash."""

import copy
import json
from collections import Counter
from contextlib import suppress
from unittest import mock

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stokehold import InvalidRequest
from stokehold_core.celery.messages import encode_body
from stokehold_core.json_codec import json_line
from stokehold_core.services.webhooks import _retry_after
from stokehold_gateway.apis import JSON_ROUTES
from stokehold_gateway.apis.triton_format import TritonCall
from stokehold_gateway.http import body as bodies
from stokehold_gateway.http.errors import HttpError
from tests.gateway.support import said

TEXT = st.text('"\\[]{},: a\n\x85\u2028\u2029é', max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=12,
)
HOSTILE = [None, True, -1, 0, 2**64 - 1, 1e308, "", "x" * 5000, [], [[]], [None], {}, {"x" * 5000: {}}]

FUNCTION = {"name": "add", "parameters": {"type": "object"}}
PARTS = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": "data:,"}]
SAMPLING = {"n": 1, "stop": ["a"], "logit_bias": {"1": 1}, "logprobs": 1, "max_tokens": 2, "extra": {"a": 1}}
PAIRS = {"query": "a", "documents": ["b"], "top_n": 1}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
THOUGHT_AND_CALL = [
    {"type": "thinking", "thinking": "a"},
    {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}},
]
MESSAGE = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": THOUGHT_AND_CALL},
        *said([{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}]),
    ],
    "tools": [{"name": "add", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "tool", "name": "add"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low", "format": {"schema": {}}},
    "stop_sequences": ["a"],
    "chat_template_kwargs": {},
}
BODIES = {
    "/v1/chat/completions": {
        "messages": said("a"),
        "documents": [{"text": "a"}],
        "top_logprobs": 0,
        **SAMPLING,
    },
    "/v1/completions": {
        "prompt": ["a", [1]],
        "echo": True,
        "stream_options": {"include_usage": True},
        **SAMPLING,
    },
    "/v1/responses": {
        "input": [
            *said(PARTS),
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": PARTS},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "add"},
        "text": {"format": {"type": "json_schema", "name": "sum", "schema": {}}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
        "truncation": "auto",
    },
    "/v1/embeddings": {
        "input": ["a", [1]],
        "encoding_format": "base64",
        "embed_dtype": "float16",
        "endianness": "big",
    },
    "/pooling": {"input": ["a"], "task": "embed", "priority": 1},
    "/rerank": PAIRS,
    "/v1/messages": MESSAGE,
    "/v1/messages/count_tokens": MESSAGE,
    "/v2/embed": {
        "inputs": [{"content": [{"type": "text", "text": "a"}]}],
        "input_type": "search_query",
        "embedding_types": ["float"],
        "truncate": "START",
        "max_tokens": 2,
    },
    "/tokenize": {"messages": said("a"), "tools": [FUNCTION], "add_special_tokens": True},
    "/detokenize": {"tokens": [1]},
    "triton": {
        "text_input": "a",
        "parameters": {"stream": True, **SAMPLING},
        "sampling_parameters": '{"n": 2}',
    },
}


def places_in(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places_in(value[key], (*path, key))


def with_value_at(body, path, value):
    changed = parent = copy.deepcopy(body)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return orjson.loads(orjson.dumps(changed))


def requests_in(url, body):
    if url == "triton":
        return [TritonCall("m", body).request]
    return JSON_ROUTES[url].parse(body, "m", ()).requests


@pytest.mark.parametrize("url", BODIES)
def test_any_value_anywhere_in_a_body_makes_a_job_or_a_short_refusal(url):
    body, outcomes = BODIES[url] | ({"model": "m"} if url in JSON_ROUTES else {}), Counter()
    assert requests_in(url, body)
    for path in places_in(body):
        for value in HOSTILE:
            try:
                for request in requests_in(url, with_value_at(body, path, value)):
                    encode_body(request.arguments())
                outcomes["accepted"] += 1
            except InvalidRequest as refusal:
                assert len(str(refusal)) < 1000, path
                outcomes["refused"] += 1
    assert outcomes.keys() == {"accepted", "refused"}


def containers_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(containers_in, value.values()))
    return 1 + sum(map(containers_in, value)) if isinstance(value, list) else int(isinstance(value, str))


@given(value=JSON, escaped=st.booleans())
def test_a_bodys_containers_are_counted_exactly_whatever_its_strings_hold(value, escaped):
    raw, count = json.dumps([value], ensure_ascii=escaped).encode(), containers_in([value])
    with mock.patch.object(bodies, "MAX_CONTAINERS", count):
        bodies._check_counts(raw)
    with mock.patch.object(bodies, "MAX_CONTAINERS", count - 1), pytest.raises(HttpError):
        bodies._check_counts(raw)


@given(value=JSON, at=st.integers(0, 40), junk=st.binary(max_size=3))
def test_a_damaged_body_is_refused_or_read_as_the_standard_library_reads_it(value, at, junk):
    raw = json.dumps({"a": value}).encode()
    raw = raw[:at] + junk + raw[at:]
    with suppress(InvalidRequest):
        assert bodies._parse(raw) == json.loads(raw)


@given(JSON)
def test_a_json_line_is_one_line_and_keeps_its_value(value):
    [line] = json_line(value).decode().splitlines()
    assert json.loads(line) == value


DATE_PARTS = ["Sun,", "06", "99", "Nov", "1994", "9" * 30, "08:49:37", "::", "GMT", "+9999", "-", ",", "nan"]


@given(st.lists(st.sampled_from(DATE_PARTS), max_size=7).map(" ".join) | st.text())
def test_any_retry_after_header_gives_a_bounded_pause(header):
    assert _retry_after(header) <= 8 * 3600
