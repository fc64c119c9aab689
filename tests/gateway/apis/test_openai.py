"""OpenAI's and vLLM's routes, through OpenAI's SDK where it has them."""

import base64
import json
import struct

import numpy as np
import openai
import pytest

from tests.gateway.support import events_of, said

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions


def test_a_chat_is_answered_under_the_name_that_was_asked_for(sdk):
    reply = sdk.chat.completions.create(
        model="gpt-4o", messages=said("one two"), max_completion_tokens=3, n=2, user="u", logprobs=True
    )
    assert reply.model == "gpt-4o"
    assert [choice.message.content for choice in reply.choices] == [" one two one"] * 2
    assert reply.choices[0].finish_reason == "length"
    assert reply.choices[0].logprobs.content[1].bytes == list(b" two")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 6, 8)
    assert reply.id == f"chatcmpl-{reply._request_id}"


def test_a_chat_stream_adds_up_to_the_reply_and_ends_with_usage(sdk):
    options = {"model": "chat", "messages": said("one\n\ndata: 二"), "n": 2}
    with sdk.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    whole = sdk.chat.completions.create(**options)
    assert [(c.message.role, c.message.content, c.finish_reason) for c in streamed.choices] == [
        (c.message.role, c.message.content, c.finish_reason) for c in whole.choices
    ]
    assert streamed.usage == whole.usage


def test_a_stream_holds_no_usage_unless_asked(http):
    with http.stream(
        "POST", "/v1/completions", json={"model": "chat", "prompt": "a", "stream": True}
    ) as reply:
        *chunks, done = (event.data for event in events_of(reply))
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def completion(sdk, stream, **options):
    reply = sdk.completions.create(model="chat", stream=stream, **options)
    texts = {}
    for choice in (choice for chunk in (reply if stream else [reply]) for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    return [texts[index] for index in range(len(texts))]


@pytest.mark.parametrize("stream", [False, True])
class TestCompletions:
    @pytest.mark.parametrize(
        ("stop", "text"), [("END", "1 2 "), (["END"], "1 2 "), (None, "1 2 END 3"), ([], "1 2 END 3")]
    )
    def test_stop_is_a_string_a_list_or_nothing(self, sdk, stream, stop, text):
        assert completion(sdk, stream, prompt="Count", stop=stop) == [text]

    def test_echo_adds_the_prompt_once(self, sdk, stream):
        assert completion(sdk, stream, prompt="one two") == [" one two"]
        assert completion(sdk, stream, prompt="one two", echo=True) == ["one two one two"]

    def test_several_prompts_number_their_choices_through(self, sdk, stream):
        assert completion(sdk, stream, prompt=["a", "b", "c"], n=2) == [" a", " a", " b", " b", " c", " c"]
        assert completion(sdk, stream, prompt=[[1, 2], [3]]) == [" 1 2", " 3"]
        assert completion(sdk, stream, prompt=[1, 2]) == [" 1 2"]

    @pytest.mark.parametrize("prompt", ["word " * 100, ["fine", "word " * 100]])
    def test_input_that_only_the_worker_can_refuse_is_400(self, sdk, stream, prompt):
        with pytest.raises(openai.BadRequestError, match=r"100 tokens.*limit of 64"):
            sdk.completions.create(model="chat", prompt=prompt, stream=stream)


def test_numbers_and_flags_may_come_as_strings(http):
    body = {"model": "chat", "prompt": "a", "temperature": "0", "max_tokens": "5", "ignore_eos": "false"}
    assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 5


def test_options_at_their_harmless_values_are_accepted(http):
    body = {"model": "chat", "prompt": "a", "best_of": 1, "suffix": None, "logit_bias": {}, "priority": 0}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == " a"


def test_a_body_is_read_with_a_byte_order_mark_and_any_content_type(http):
    content = json.dumps({"model": "chat", "prompt": "é"}, ensure_ascii=False).encode("utf-8-sig")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert http.post("/v1/completions", content=content, headers=form).json()["choices"][0]["text"] == " é"


def test_a_key_that_the_operator_allows_may_stand_at_the_top(http):
    assert http.post("/v1/completions", json={"model": "chat", "prompt": "a", "min_q": 1}).is_success
    assert http.post("/v1/completions", json={"model": "slow", "prompt": "a", "min_q": 1}).status_code == 400


def nested(depth):
    return [nested(depth - 1)] if depth else []


CHAT, COMPLETE, EMBED, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {}, "messages is required"),
        (CHAT, {"messages": "Hi"}, "messages must be a list"),
        (CHAT, {"messages": [1, 2]}, "messages must be a list"),
        (CHAT, {"messages": said("a"), "temperature": "warm"}, "temperature"),
        (CHAT, {"messages": said("a"), "temprature": 1}, "did you mean 'temperature'"),
        (CHAT, {"messages": said("a"), "n": 10_000}, "n: "),
        (CHAT, {"messages": said("a"), "cache_salt": 5}, "cache_salt"),
        (CHAT, {"messages": said("a"), "chat_template": "{{ 1 }}"}, "allow_extra"),
        (CHAT, {"messages": said("a"), "max_tokens": 0}, "0 with echo"),
        (COMPLETE, {"prompt": ["a", ""]}, "prompt[1] is empty"),
        (CHAT, {"messages": said("a"), "priority": "urgent"}, "priority"),
        (CHAT, {"messages": said("a"), "stream": True, "stream_options": 1}, "stream_options"),
        (CHAT, {"messages": said(nested(100))}, "nested deeper"),
        (CHAT, {"messages": said("a"), "model": 5}, "model"),
        (COMPLETE, {"prompt": ""}, "prompt is empty"),
        (COMPLETE, {"prompt": said("a")}, "prompt must be"),
        (COMPLETE, {"prompt": ["a"] * 3000}, "limit of 2048"),
        (COMPLETE, {"prompt": "a", "best_of": 3}, "best_of"),
        (EMBED, {"input": ["cat", "", "dog"]}, "input[1]"),
        (EMBED, {"input": []}, "input[0]"),
        (EMBED, {"input": [[]]}, "input[0]"),
        (EMBED, {"input": "cat", "encoding_format": "hex"}, "encoding_format"),
        (EMBED, {"input": ["cat", "word " * 100]}, "input[1]"),
        (RESPOND, {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPOND, {"input": "a", "tools": [{"type": "web_search"}]}, "only functions"),
        (RESPOND, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        (RESPOND, {"input": ""}, "input is empty"),
        ("/score", {"queries": ["a", "b"], "documents": ["x", "y", "z"]}, "2 queries"),
        ("/rerank", {"query": "a"}, "documents"),
        ("/pooling", {"input": "a", "task": "clasify"}, "did you mean 'classify'"),
        ("/pooling", {}, "input is required"),
    ],
)
def test_bad_input_is_400_and_names_its_cause(http, path, body, cause):
    reply = http.post(path, json={"model": "chat"} | body)
    assert reply.status_code == 400
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b'{"a": NaN}', b'{"a": "\\ud800"}', b"\xff", b"[" * 5000]
)
def test_a_body_that_is_no_json_object_is_400(http, content):
    reply = http.post(CHAT, content=content)
    assert (reply.status_code, "JSON" in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "key"),
    [
        (COMPLETE, "suffix"),
        (RESPOND, "metadata"),
        (EMBED, "encoding_format"),
        ("/pooling", "task"),
        ("/v1/jobs", "input"),
        ("/v2/models/chat/generate", "stop"),
    ],
)
def test_the_deepest_value_that_json_parsing_lets_through_is_400(http, path, key):
    start = {"/v1/jobs": '"kind": "generate"', COMPLETE: '"prompt": "a"'}.get(path, '"input": "a"')
    content = f'{{"model": "chat", {start}, "{key}": [{{"role": "user", "x": {"[" * 1000}{"]" * 1000}}}]}}'
    reply = http.post(path, content=content)
    assert (reply.status_code, "nested deeper" in reply.text) == (400, True)


def test_a_mistyped_model_is_404_and_lists_the_models(sdk):
    with pytest.raises(openai.NotFoundError, match="models: chat, idle, slow") as refusal:
        sdk.chat.completions.create(model="chta", messages=said("a"))
    assert refusal.value.code == "model_not_found"


def test_models_lists_aliases_and_adapters(sdk):
    roots = {model.id: model.root for model in sdk.models.list()}
    assert roots == {"idle": "idle", "slow": "slow"} | dict.fromkeys(
        ("chat", "gpt-4o", "org/chat", "pirate"), "chat"
    )
    assert sdk.models.retrieve("org/chat").max_model_len == 64
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("other")


def test_embeddings_in_base64_equal_the_floats(sdk, http):
    body = {"model": "chat", "input": ["cat", "dog"]}
    floats = [item["embedding"] for item in http.post(EMBED, json=body).json()["data"]]
    packed = http.post(EMBED, json=body | {"encoding_format": "base64"}).json()["data"]
    assert [list(struct.unpack("<8f", base64.b64decode(item["embedding"]))) for item in packed] == floats
    assert [item.embedding for item in sdk.embeddings.create(**body).data] == floats
    assert floats[0] != floats[1]


@pytest.mark.parametrize("switch", ["normalize", "use_activation"])
def test_normalisation_can_be_switched_off_by_either_name(sdk, switch):
    def norm(**options):
        return np.linalg.norm(sdk.embeddings.create(model="chat", input="cat", **options).data[0].embedding)

    assert norm() == pytest.approx(1)
    assert norm(extra_body={switch: False}) != pytest.approx(1)


@pytest.mark.parametrize("form", ["float", "base64"])
def test_a_vector_of_nan_is_an_error_that_names_its_input(sdk, form):
    with pytest.raises(openai.InternalServerError, match=r"input\[1\].*NaN"):
        sdk.embeddings.create(model="chat", input=["a", "NAN", "b"], encoding_format=form)


DOCUMENTS = ["Trains run on rails.", "Bees make honey."]


@pytest.mark.parametrize(
    "keys", [("query", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]
)
def test_pairs_are_scored_and_ranked_in_each_spelling(http, keys):
    body = {"model": "chat", keys[0]: "what do bees make", keys[1]: DOCUMENTS}
    assert [item["score"] for item in http.post("/v1/score", json=body).json()["data"]] == [0, 0.5]
    assert http.post("/v2/rerank", json=body | {"top_n": 1}).json()["results"] == [
        {"index": 1, "relevance_score": 0.5, "document": {"text": DOCUMENTS[1]}}
    ]


def test_classify_and_pooling_agree(http):
    body = {"model": "chat", "input": ["a b"]}
    [classified] = http.post("/classify", json=body).json()["data"]
    assert classified["num_classes"] == 2
    assert http.post("/pooling", json=body).json()["data"][0]["data"] == classified["probs"]
    [tokens] = http.post("/pooling", json=body | {"task": "token_embed"}).json()["data"]
    [packed] = http.post("/pooling", json=body | {"task": "token_embed", "encoding_format": "base64"}).json()[
        "data"
    ]
    assert np.frombuffer(base64.b64decode(packed["data"]), "<f4").reshape(2, 8).tolist() == tokens["data"]


def test_plugin_data_is_answered_in_plain_json_even_if_a_stream_is_asked_for(http):
    body = {"model": "chat", "data": {"tile": 1}, "priority": 0, "stream": True, "stream_options": {}}
    assert http.post("/pooling", json=body).json()["data"] == {"tile": 1}


def test_a_response_streamed_equals_the_whole(sdk):
    options = {"model": "chat", "input": "one two", "instructions": "Be brief."}
    whole = sdk.responses.create(**options)
    with sdk.responses.stream(**options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == whole.output_text == " one two"
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (4, 2)


def test_a_response_that_runs_out_of_tokens_is_incomplete(sdk):
    cut = sdk.responses.create(model="chat", input="Count", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert sdk.responses.create(model="chat", input="Count").status == "completed"
