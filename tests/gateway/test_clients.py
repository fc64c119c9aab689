"""What common clients send by default, and what they act on in a reply."""

import base64
import json

import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from stokehold import InvalidRequest
from stokehold.openai_format import error_reply, parse
from stokehold.openai_format.generation import ChatChunks, CompletionChunks
from stokehold.openai_format.responses import ResponseEvents
from stokehold.streams import Cursor
from stokehold_gateway.apis.triton_format import TritonCall
from tests.gateway.support import said

LONG = "word " * 100
LINE_ENDS = "a\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029z"


@pytest.mark.parametrize(
    ("url", "key", "model"),
    [("/v1/embeddings", "input", "text-embedding-ada-002"), ("/v1/completions", "prompt", "davinci-002")],
)
def test_token_ids_under_an_openai_name_are_refused_with_the_cure(url, key, model):
    as_langchain_sends_it = {"model": model, key: [[15339, 1917]]}
    with pytest.raises(InvalidRequest, match="check_embedding_ctx_length=False"):
        parse(url, as_langchain_sends_it)
    assert "hello world" in parse(url, as_langchain_sends_it | {key: ["hello world"]}).request.input
    assert parse(url, as_langchain_sends_it | {"model": "mini"}).request.input in (
        [15339, 1917],
        [[15339, 1917]],
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": said(LONG)}),
        ("/v1/chat/completions", {"messages": said(LONG), "stream": True}),
        ("/v1/completions", {"prompt": LONG}),
        ("/v1/responses", {"input": LONG}),
        ("/v1/embeddings", {"input": ["cat", LONG]}),
    ],
)
def test_an_over_long_input_has_the_code_that_clients_act_on(http, path, body):
    reply = http.post(path, json={"model": "chat"} | body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_response_may_be_truncated_to_fit(sdk):
    assert sdk.responses.create(model="chat", input=LONG, truncation="auto").usage.input_tokens == 64
    with pytest.raises(openai.BadRequestError):
        sdk.responses.create(model="chat", input=LONG, truncation="disabled")


def test_hints_for_openais_cache_are_accepted(sdk):
    hint = {"model": "chat", "prompt_cache_options": {"mode": "implicit", "ttl": "30m"}}
    assert sdk.chat.completions.create(messages=said("a"), **hint).choices[0].message.content == " a"
    assert sdk.responses.create(input="a", **hint).output_text == " a"


@pytest.mark.parametrize(
    ("path", "body", "shape"),
    [
        ("/v1/chat/completions", {"messages": said("a"), "logprobs": True}, ChatCompletion),
        ("/v1/completions", {"prompt": ["a", "b"], "logprobs": 1}, Completion),
        ("/v1/responses", {"input": "a"}, Response),
        ("/v1/embeddings", {"input": "a"}, CreateEmbeddingResponse),
    ],
)
def test_a_reply_is_valid_by_the_sdks_own_types(http, path, body, shape):
    assert shape.model_validate(http.post(path, json={"model": "chat"} | body).json()).model == "chat"


def test_base64_vectors_come_in_the_dtype_and_byte_order_asked_for(http):
    def embed(**options):
        reply = http.post("/v1/embeddings", json={"model": "chat", "input": "cat"} | options)
        return reply.json()["data"][0]["embedding"]

    packed = embed(encoding_format="base64", embed_dtype="float16", endianness="big")
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed), ">f2"), embed(), atol=1e-3)


def test_a_chats_documents_go_to_its_template():
    documents = [{"title": "Bees", "text": "They make honey."}]
    body = {"model": "m", "messages": said("a"), "documents": documents, "chat_template_kwargs": {"x": 1}}
    params = parse("/v1/chat/completions", body).request.params
    assert params.chat_template_kwargs == {"x": 1, "documents": documents}


@pytest.mark.parametrize(
    "encoder",
    [
        ChatChunks(parse("/v1/chat/completions", {"model": LINE_ENDS, "messages": said("a")})),
        CompletionChunks(parse("/v1/completions", {"model": "m", "prompt": "a"})),
        ResponseEvents(parse("/v1/responses", {"model": "m", "input": "a", "instructions": LINE_ENDS})),
        TritonCall("m", {"text_input": "a", "stream": True}),
    ],
    ids=lambda encoder: type(encoder).__name__,
)
def test_a_stream_survives_a_reader_that_splits_at_any_line_end(encoder):
    choice = {"index": 0, "text": LINE_ENDS}
    stream = encoder.begin("j") + encoder.deltas(Cursor(None).advance("a", [choice]))
    stream += encoder.result({"choices": [choice], "usage": {}}) + encoder.error(
        *error_reply(InvalidRequest(LINE_ENDS))
    )
    assert sum(json.dumps(LINE_ENDS) in json.dumps(data) for data in data_in(stream.decode())) >= 2


def test_a_jobs_stream_survives_such_a_reader_too(http):
    job = {"model": "chat", "kind": "generate", "input": LINE_ENDS, "params": {"stream": True, "echo": True}}
    first, *_, end = data_in(http.get(f"/v1/jobs/{http.post('/v1/jobs', json=job).json()['id']}/stream").text)
    assert first["text"] == LINE_ENDS
    assert end["result"]["text"].startswith(LINE_ENDS)


def data_in(stream):
    assert stream.splitlines() == stream.split("\n")[:-1]
    return [
        json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: {")
    ]
