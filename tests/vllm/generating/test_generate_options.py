"""The options that evaluation harnesses and other clients of `vllm serve` send, on a small real model."""

import json

import httpx
import pytest

from stokehold import InvalidRequest
from stokehold_gateway.local import LocalGateway
from tests.gateway.support import events_of, said
from tests.vllm.conftest import PATIENCE

pytestmark = pytest.mark.vllm

COUNT = "One, two,"
SHORT = {"temperature": 0, "max_tokens": 5}
QUESTION = said("What is the capital of France?")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def http(chat, tmp_path_factory):
    fleet = json.loads(chat.supervisor.fleet_file.read_text())
    with (
        LocalGateway(chat.redis_url, fleet, tmp_path_factory.mktemp("gateway")) as gateway,
        httpx.Client(base_url=gateway.wait_until_ready().url, timeout=PATIENCE) as http,
    ):
        yield http


@pytest.fixture(scope="module")
def tokenizer(chat):
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(chat.source)


def answer(http, path, **body):
    return http.post(path, json={"model": "chat"} | body).raise_for_status().json()


def test_a_prompt_with_extra_and_no_max_tokens_runs_to_its_end(chat):
    result = chat.generate("1, 2, 3, 4,", temperature=0, stop=" 12", extra={"user": "ann"})
    assert result.usage.completion_tokens > 16
    assert result.text.endswith("10, 11,")


def test_max_tokens_0_with_echo_gives_only_the_prompts_logprobs(http):
    body = {"prompt": ["one two", "a b c"], "echo": True, "logprobs": 1}
    reply, longer = (answer(http, COMPLETE, **body, max_tokens=count) for count in (0, 1))
    assert [choice["text"] for choice in reply["choices"]] == body["prompt"]
    assert reply["usage"]["completion_tokens"] == 0
    for choice, other in zip(reply["choices"], longer["choices"], strict=True):
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert (first, choice["finish_reason"]) == (None, "length")
        assert rest == pytest.approx(other["logprobs"]["token_logprobs"][1:-1], abs=1e-3)


@pytest.mark.parametrize(
    ("input", "last", "kept"), [(COUNT, " four", " three,"), (QUESTION, " of", "The capital")]
)
def test_more_than_four_stop_strings_all_count(chat, input, last, kept):
    assert chat.generate(input, SHORT, stop=[*"@#$%^&", last]).text == kept


def test_stop_strings_never_pass_through_the_check_of_vllms_request_model():
    from pydantic import Field
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    from stokehold_core.jobs.requests import GenerateRequest
    from stokehold_worker.engine.interface import Context
    from stokehold_worker.engine.vllm.generating.generation import _GenerateCall
    from stokehold_worker.engine.vllm.generating.sampling import sampling_fields

    class AsInNewerReleases(CompletionRequest):
        stop: list[str] = Field([], max_length=4)

    request = GenerateRequest.parse("a", {"stop": list("abcdef")})
    call = _GenerateCall(None, request, Context("job"), None)
    body = call.body(AsInNewerReleases, sampling_fields(request.params) | {"prompt": "a"})
    assert body.to_sampling_params(5).stop == list("abcdef")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETE, {"prompt": "word " * 2000}),
        (COMPLETE, {"prompt": "a", "max_tokens": 5000}),
        (CHAT, {"messages": said("word " * 2000)}),
        (CHAT, {"messages": said("word " * 300_000)}),
        (CHAT, {"messages": QUESTION, "chat_template_kwargs": {"notes": "word " * 300_000}}),
    ],
)
def test_an_over_long_prompt_is_context_length_exceeded(http, path, body):
    assert http.post(path, json={"model": "chat"} | body).json()["error"]["code"] == "context_length_exceeded"


def test_a_cache_salt_keeps_prompts_apart_and_opens_no_other_tenants(chat):
    prompt = list(range(2000, 2140))
    callers = [("ann", "x"), ("ann", "x"), ("ann", "y"), ("ann", None), ("bob", "x")]
    results = [chat.generate(prompt, max_tokens=1, tenant=name, cache_salt=salt) for name, salt in callers]
    assert [result.usage.cached_tokens > 0 for result in results] == [False, True, False, False, False]


def test_token_ids_and_the_prompts_text_come_back_whole_and_streamed(http, tokenizer):
    body = {"messages": QUESTION, "return_token_ids": True, "return_prompt_text": True, **SHORT}
    reply = answer(http, CHAT, **body)
    [choice] = reply["choices"]
    assert tokenizer.decode(choice["token_ids"]) == choice["message"]["content"]
    assert tokenizer.decode(reply["prompt_token_ids"], skip_special_tokens=False) == reply["prompt_text"]
    assert QUESTION[0]["content"] in reply["prompt_text"]
    with http.stream("POST", CHAT, json={"model": "chat", "stream": True} | body) as stream:
        *chunks, _ = (event.data for event in events_of(stream))
    assert [id for chunk in chunks for id in chunk["choices"][0].get("token_ids", ())] == choice["token_ids"]
    assert [c["prompt_token_ids"] for c in chunks if "prompt_token_ids" in c] == [reply["prompt_token_ids"]]
    assert "token_ids" not in answer(http, CHAT, messages=QUESTION, **SHORT)["choices"][0]


def test_logprobs_can_be_of_chosen_tokens_and_be_named_by_id(http):
    options = {"logprobs": 2, "logprob_token_ids": [100, 200], "return_tokens_as_token_ids": True}
    [choice] = answer(http, COMPLETE, prompt=COUNT, return_token_ids=True, **options, **SHORT)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in choice["token_ids"]]
    assert all({"token_id:100", "token_id:200"} <= top.keys() for top in choice["logprobs"]["top_logprobs"])
    assert len(choice["prompt_token_ids"]) == 4


def test_logprobs_of_a_token_that_does_not_exist_are_refused(chat):
    with pytest.raises(InvalidRequest, match="logprob_token_ids"):
        chat.generate(COUNT, SHORT, logprobs=1, logprob_token_ids=[999_999])
