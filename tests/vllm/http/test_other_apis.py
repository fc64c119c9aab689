"""Anthropic's and Cohere's SDKs, and vLLM's tokenizer routes, on real models."""

import base64
import json
import shutil

import anthropic
import cohere
import httpx
import numpy as np
import pydantic
import pytest
from huggingface_hub import snapshot_download

from stokehold_gateway.apis.anthropic import MESSAGES
from tests.gateway.support import said
from tests.vllm.conftest import MINI, PATIENCE

pytestmark = pytest.mark.vllm

FRANCE = said("What is the capital of France?")
GREEDY = {"model": "chat", "max_tokens": 8, "extra_body": {"temperature": 0}}
# After a tool call, a model this small must be pushed to end its turn.
ONE_CALL = {"model": "chat", "max_tokens": 100, "extra_body": {"temperature": 0, "logit_bias": {"2": 100}}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY | {"additionalProperties": False}, "strict": True}
TEXTS = ["Bees make honey.", "Trains run on rails."]


@pytest.fixture(scope="module")
def claude(gateway_url):
    with anthropic.Anthropic(base_url=gateway_url, api_key="unused", max_retries=0, timeout=PATIENCE) as sdk:
        yield sdk.messages


@pytest.fixture(scope="module")
def co(gateway_url):
    with cohere.ClientV2(base_url=gateway_url, api_key="unused", timeout=PATIENCE) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def post(gateway_url):
    with httpx.Client(base_url=gateway_url, timeout=PATIENCE) as http:
        yield lambda path, **body: http.post(path, json=body).json()


def whole_and_streamed(claude, **request):
    with claude.stream(**request) as stream:
        return stream.get_final_message(), claude.create(**request)


def input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_same_whole_streamed_and_as_a_chat_and_its_tokens_are_counted(claude, chat):
    expected = chat.generate(
        [{"role": "system", "content": "Be brief."}, *FRANCE], temperature=0, max_tokens=8
    )
    counted = claude.count_tokens(model="chat", system="Be brief.", messages=FRANCE)
    for message in whole_and_streamed(claude, system="Be brief.", messages=FRANCE, **GREEDY):
        [block] = message.content
        assert "Paris" in block.text and block.text == expected.text
        assert input_tokens(message) == counted.input_tokens == expected.usage.prompt_tokens
        assert message.usage.output_tokens == expected.usage.completion_tokens


def test_a_stop_sequence_ends_a_message_and_is_named(claude, chat):
    for message in whole_and_streamed(claude, messages=FRANCE, stop_sequences=["Paris"], **GREEDY):
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Paris")
        assert message.content[0].text.endswith("France is ")


def test_an_assistants_last_message_is_continued(claude, chat):
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    message = claude.create(messages=begun, **GREEDY)
    assert message.content[0].text.startswith(" Paris")
    assert claude.count_tokens(model="chat", messages=begun).input_tokens == input_tokens(message)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}], ids=str)
def test_a_tool_is_used_whole_and_streamed_and_its_result_goes_back(claude, chat, choice):
    for message in whole_and_streamed(
        claude, messages=FRANCE, tools=[WEATHER], tool_choice=choice, **ONE_CALL
    ):
        [use] = message.content
        assert (use.name, use.input, message.stop_reason) == ("weather", {"city": "Paris"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "It is sunny. " * 10}
    later = {
        "messages": [*FRANCE, {"role": "assistant", "content": [use]}, *said([result])],
        "tools": [WEATHER],
    }
    answer = claude.create(**later, **GREEDY)
    assert input_tokens(answer) == claude.count_tokens(model="chat", **later).input_tokens
    assert input_tokens(answer) > input_tokens(message) + 40


def test_an_output_format_is_obeyed(claude, chat):
    class Answer(pydantic.BaseModel):
        is_in_europe: bool

    assert isinstance(claude.parse(messages=FRANCE, output_format=Answer, **ONE_CALL).parsed_output, Answer)


def test_a_message_too_long_to_answer_can_still_be_counted(claude, chat):
    long = said("word " * 2000)
    count = claude.count_tokens(model="chat", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"has {count} tokens, over the model's limit"):
        claude.create(messages=long, **GREEDY)


def test_the_conversation_and_tools_are_those_that_vllm_makes_of_the_same_request():
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    def text(words):
        return {"type": "text", "text": words}

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Zürich"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("Sun"), text("Wind"), image]}
    body = {
        "model": "m",
        "max_tokens": 5,
        "system": [text("x-anthropic-billing-header: 1"), text("Be brief.")],
        "tools": [WEATHER | {"description": "Today's"}],
        "messages": [
            *said([text("Look:"), image]),
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, text("Wait."), use]},
            *said([result]),
        ],
    }
    theirs = AnthropicServingMessages._convert_anthropic_to_openai_request(
        AnthropicMessagesRequest(**body), merge_inline_system=True
    )
    ours = MESSAGES.parse(body, None, ()).request
    assert ours.input == json.loads(json.dumps(theirs.messages, default=list))
    assert ours.params.tools == [tool.model_dump(exclude_none=True) for tool in theirs.tools]


@pytest.mark.parametrize("name", ["chat", "mini"])
def test_tokens_are_those_of_the_models_own_tokenizer_and_turn_back_into_the_text(post, request, name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue(name).source)
    text = "Größe, café 🐝 " * 300  # longer than either model's context
    for special in (True, False):
        reply = post("/tokenize", model=name, prompt=text, add_special_tokens=special, return_token_strs=True)
        ids = tokenizer.encode(text, add_special_tokens=special)
        assert (reply["tokens"], reply["token_strs"]) == (ids, tokenizer.convert_ids_to_tokens(ids))
        assert reply["count"] == len(ids) > reply["max_model_len"]
    assert post("/detokenize", model=name, tokens=ids) == {"prompt": tokenizer.decode(ids)}
    assert post("/tokenize", model=name, prompt="", add_special_tokens=False)["tokens"] == []
    assert post("/detokenize", model=name, tokens=[]) == {"prompt": ""}
    assert "the vocabulary has" in post("/detokenize", model=name, tokens=[10**6])["error"]["message"]


def test_a_conversations_tokens_are_those_that_a_chat_reads(post, chat):
    read = chat.generate(FRANCE, max_tokens=1, return_token_ids=True).choices[0].prompt_token_ids
    assert post("/tokenize", model="chat", messages=FRANCE)["tokens"] == read
    unprompted = post("/tokenize", model="chat", messages=FRANCE, add_generation_prompt=False)["tokens"]
    assert unprompted == read[: len(unprompted)] != read


def test_tokenize_opens_no_url_that_the_model_may_not(post, chat, site):
    image = {"type": "image_url", "image_url": {"url": f"{site.origin}/listed-not/tokenize.png"}}
    assert "allow_urls" in post("/tokenize", model="chat", messages=said([image]))["error"]["message"]
    assert "/listed-not/tokenize.png" not in site.requested


def test_coheres_embeddings_come_in_each_type_and_a_model_with_no_prompts_gets_none(co, mini):
    from vllm.entrypoints.pooling.embed.protocol import build_typed_embeddings

    kinds = ["float", "base64", "binary", "ubinary"]
    options = {"input_type": "search_query", "embedding_types": kinds, "output_dimension": 64}
    reply = co.embed(model="mini", texts=TEXTS, **options)
    expected = mini.embed(TEXTS, dimensions=64)
    np.testing.assert_allclose(reply.embeddings.float_, expected.vectors, atol=1e-4)
    theirs = build_typed_embeddings(reply.embeddings.float_, kinds)
    assert (reply.embeddings.binary, reply.embeddings.ubinary) == (theirs.binary, theirs.ubinary)
    assert np.frombuffer(base64.b64decode(reply.embeddings.base64[0]), "<f4").tolist() == theirs.float[0]
    assert (reply.meta.billed_units.input_tokens, reply.meta.warnings) == (expected.usage.prompt_tokens, [])


def test_cohere_cuts_a_long_text_at_the_end_asked_for_and_says_so(co, mini):
    def embed(**options):
        texts = ["cat " * 600 + "dog " * 600, "cat", "dog"]
        return co.embed(model="mini", texts=texts, input_type="search_document", **options)

    for reply, nearer in ((embed(), 1), (embed(truncate="START"), 2), (embed(max_tokens=4), 1)):
        vectors = np.array(reply.embeddings.float_)
        assert np.argmax(vectors[1:] @ vectors[0]) + 1 == nearer
        assert reply.meta.warnings == ["text 0 was cut to fit"]
    with pytest.raises(cohere.BadRequestError, match="over the model's limit"):
        embed(truncate="NONE")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"texts": ["a"] * 2049}, "over the limit of 2048"),
        ({"texts": TEXTS, "embedding_types": ["int8"]}, "embedding_types"),
        ({"images": ["data:,"]}, "images"),
    ],
)
def test_an_embed_call_past_what_is_served_is_refused(co, mini, options, cause):
    with pytest.raises(cohere.BadRequestError, match=cause):
        co.embed(model="mini", input_type="search_query", **options)


@pytest.mark.slow
def test_coheres_input_type_picks_the_models_own_prompt(co, warm, tmp_path):
    from sentence_transformers import SentenceTransformer

    files = ["*.json", "*.txt", "model.safetensors"]
    folder = shutil.copytree(snapshot_download(MINI, allow_patterns=files), tmp_path / "prompted")
    prompts = {"query": "query: ", "passage": "passage: ", "Clustering": "topic: ", "title": "title: "}
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    with warm("prompted", model=str(folder), engine={"max_num_seqs": 8}):
        reference = SentenceTransformer(str(folder), device="cpu")
        picked = {"search_query": "query", "search_document": "passage", "clustering": "Clustering"}
        for input_type, name in (picked | {"title": "title", "classification": None}).items():
            vectors = co.embed(model="prompted", texts=TEXTS, input_type=input_type).embeddings.float_
            np.testing.assert_allclose(vectors, reference.encode(TEXTS, prompt_name=name), atol=1e-4)
        with pytest.raises(cohere.BadRequestError, match="this model has: query, passage"):
            co.embed(model="prompted", texts=TEXTS, input_type="image")
