"""Generation through the client, Redis and a worker, on a small real model."""

import json
import re

import pytest

from stokehold import InvalidRequest, JobCancelled
from tests.vllm.conftest import PATIENCE

pytestmark = pytest.mark.vllm

COUNT = "One, two,"
SHORT = {"temperature": 0, "max_tokens": 5}
FIVE_TOKENS = " three, four, five"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LONG = "word " * 2000
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(autouse=True)
def _the_engine_lives(chat):
    restarts = chat.worker().restarts
    yield
    assert (chat.worker().state, chat.worker().restarts) == ("ready", restarts)


def text_of(events, index=0):
    return "".join(event.text for event in events if event.index == index)


def test_a_prompt_is_completed_and_the_result_names_the_weights(chat):
    from huggingface_hub import try_to_load_from_cache

    result = chat.generate(COUNT, SHORT)
    assert (result.text, result.choices[0].finish_reason) == (FIVE_TOKENS, "length")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (4, 5)
    commit, choices, adapters = re.split("[-+]", result.revision)
    assert f"/snapshots/{commit}/" in try_to_load_from_cache(chat.source, "config.json")
    assert choices and adapters


def test_with_no_max_tokens_an_answer_runs_to_its_end_or_the_contexts(chat):
    answer = chat.generate(QUESTION, temperature=0)
    assert "Paris" in answer.text
    assert answer.choices[0].finish_reason == "stop"
    assert chat.generate([7] * 1000, ignore_eos=True).usage.completion_tokens == 24


def test_parameters_as_text_and_by_either_route_act_as_the_typed_ones(chat):
    as_text = {"temperature": "0", "max_tokens": "5", "ignore_eos": "false"}
    assert chat.generate(COUNT, as_text).text == FIVE_TOKENS
    assert chat.generate(COUNT, json.dumps(as_text)).text == FIVE_TOKENS
    assert chat.generate(COUNT, json.dumps(as_text), max_tokens=1).text == " three"


@pytest.mark.parametrize(
    ("stop", "text"),
    [("four,", " three, "), (["four,"], " three, "), (None, FIVE_TOKENS), ([], FIVE_TOKENS)],
)
def test_no_part_of_a_stop_string_leaks(chat, stop, text):
    events, streamed = chat.stream(COUNT, SHORT, stop=stop)
    assert text_of(events) == streamed.text == chat.generate(COUNT, SHORT, stop=stop).text == text
    assert streamed.choices[0].stop_reason == ("four," if stop else None)


@pytest.mark.parametrize("switch", [{"echo": True}, {"exclude_input_in_output": False}])
def test_echo_adds_the_prompt_once(chat, switch):
    events, streamed = chat.stream(COUNT, SHORT | switch)
    assert text_of(events) == streamed.text == COUNT + FIVE_TOKENS
    assert chat.generate(COUNT, SHORT | switch).text == COUNT + FIVE_TOKENS


def test_a_seed_of_zero_repeats_and_unseeded_jobs_differ(chat):
    def five(**params):
        jobs = [chat.client.generate("chat", "A", temperature=1.5, max_tokens=6, **params) for _ in range(5)]
        return {job.result(PATIENCE).text for job in jobs}

    assert len(five(seed=0)) == 1
    assert len(five()) == 5


@pytest.mark.parametrize("input", [COUNT, QUESTION], ids=["prompt", "conversation"])
def test_a_stream_adds_up_to_the_unstreamed_result(chat, input):
    params = {"n": 2, "seed": 1, "temperature": 1.5, "max_tokens": 5, "logprobs": 2, "prompt_logprobs": 1}
    events, streamed = chat.stream(input, params)
    whole = chat.generate(input, params)
    assert streamed.usage == whole.usage
    assert whole.choices[0].text != whole.choices[1].text
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert text_of(events, ours.index) == ours.text == theirs.text
        pieces = [entry for event in events if event.index == ours.index for entry in event.logprobs or ()]
        assert pieces == ours.logprobs
        assert [entry.logprob for entry in pieces] == pytest.approx(
            [e.logprob for e in theirs.logprobs], abs=1e-3
        )
        assert all(len(entry.top) == 2 and entry.top[0].logprob >= entry.logprob for entry in pieces)
    assert len(streamed.prompt_logprobs) == len(whole.prompt_logprobs) == whole.usage.prompt_tokens
    assert whole.prompt_logprobs[0].logprob is None
    assert whole.prompt_logprobs[1].logprob < 0


def test_the_direct_route_and_vllms_serving_layer_agree(chat):
    params = {"seed": 3, "temperature": 1.2, "top_k": 9, "max_tokens": 6, "logprobs": 1, "echo": True}
    direct, served = chat.generate(COUNT, params), chat.generate(COUNT, params, extra={"user": "any"})
    assert (direct.choices, direct.usage) == (served.choices, served.usage)
    assert direct.prompt_logprobs == served.prompt_logprobs


def test_token_ids_and_a_conversation_are_the_text_that_they_stand_for(chat):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(chat.source)
    rendered = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    answers = [chat.generate(input, SHORT) for input in (QUESTION, rendered, tokenizer.encode(rendered))]
    assert len({(answer.text, answer.usage.prompt_tokens) for answer in answers}) == 1


@pytest.mark.parametrize("input", [LONG, [{"role": "user", "content": LONG}]], ids=["prompt", "conversation"])
def test_an_over_long_input_is_cut_on_request_and_else_refused_with_its_length(chat, input):
    forty = chat.generate(input, truncate_prompt_tokens=40, max_tokens=1, logprobs=0)
    most = chat.generate(input, truncate_prompt_tokens=-1, logprobs=0)
    assert (forty.usage.prompt_tokens, most.usage.prompt_tokens) == (40, 1023)
    assert forty.choices[0].logprobs != most.choices[0].logprobs
    with pytest.raises(InvalidRequest, match=r"has 20\d\d tokens, over the model's limit of 1024"):
        chat.generate(input)


@pytest.mark.parametrize(
    ("side", "kept"), [(None, "word word last"), ("left", "word word last"), ("right", "first word word")]
)
def test_a_cut_conversation_loses_only_some_of_the_users_text(chat, side, kept):
    def prompt_of(text, **params):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        return (
            chat.generate(messages, max_tokens=1, return_token_ids=True, **params).choices[0].prompt_token_ids
        )

    wanted = prompt_of(kept if side == "right" else f" {kept}")
    assert prompt_of(f"first {LONG}last", truncate_prompt_tokens=len(wanted), truncation_side=side) == wanted


def test_a_seed_gives_the_same_answer_beside_other_jobs_and_for_a_prompt_that_is_read_in_parts(chat):
    def sampled(**params):
        return chat.generate("word " * 300, seed=2, temperature=2, max_tokens=4, **params).text

    alone = sampled(cache_salt="first")
    other = chat.client.generate("chat", COUNT, temperature=2, ignore_eos=True, stream=True)
    next(other.stream(timeout=PATIENCE))
    try:
        assert sampled(cache_salt="second") == sampled(cache_salt="second") == alone
    finally:
        other.cancel()


def test_truncation_keeps_the_side_that_is_not_named(chat):
    def kept(**side):
        result = chat.generate("a b c d", truncate_prompt_tokens=2, max_tokens=1, prompt_logprobs=0, **side)
        return "".join(entry.token for entry in result.prompt_logprobs)

    assert (kept(), kept(truncation_side="left"), kept(truncation_side="right")) == (" c d", " c d", "a b")


def test_structured_output_follows_its_schema(chat):
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    answer = chat.generate(QUESTION, temperature=0, max_tokens=40, response_format=format)
    assert json.loads(answer.text) == {"city": "Paris"}
    assert chat.generate(COUNT, SHORT, structured_outputs={"choice": ["yes", "no"]}).text in ("yes", "no")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_tool_call_is_the_same_streamed_or_not(chat, choice):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    # A model this small must be pushed to end its turn.
    params = {"tools": [strict], "tool_choice": choice, "temperature": 0, "logit_bias": {2: 100}}
    params |= {"max_tokens": 100}
    events, streamed = chat.stream(QUESTION, params)
    whole = chat.generate(QUESTION, params)
    for result in (streamed, whole):
        [call] = result.choices[0].tool_calls
        assert (call["type"], call["function"]["name"], bool(call["id"])) == ("function", "weather", True)
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
    assert (streamed.text, streamed.usage) == (whole.text, whole.usage)
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason
    pieces = [call["function"].get("arguments", "") for event in events for call in event.tool_calls or ()]
    assert "".join(pieces) == streamed.choices[0].tool_calls[0]["function"]["arguments"]


def test_a_lora_adapter_changes_only_the_jobs_that_name_it(chat):
    adapted = chat.client.generate("chat", COUNT, temperature=0, ignore_eos=True, lora="noise", stream=True)
    first = next(adapted.stream(timeout=PATIENCE))
    in_the_same_batch = chat.generate(COUNT, SHORT)
    assert adapted.cancel()
    assert in_the_same_batch.text == FIVE_TOKENS
    assert not FIVE_TOKENS.startswith(first.text)
    assert chat.generate(QUESTION, SHORT, lora="noise").text != chat.generate(QUESTION, SHORT).text


def test_a_listed_extra_option_takes_effect(chat):
    stuck = {"logit_bias": {100: 100}, "max_tokens": 12}
    detect = {"repetition_detection": {"min_pattern_size": 1, "max_pattern_size": 1, "min_count": 3}}
    assert chat.generate(COUNT, stuck).usage.completion_tokens == 12
    assert chat.generate(COUNT, stuck, extra=detect).usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("input", "params", "cause"),
    [
        (COUNT, {"logit_bias": {"999999": 1}}, "logit_bias holds token id 999999"),
        (QUESTION, {"stop_token_ids": [999999], "min_tokens": 2}, "stop_token_ids holds token id 999999"),
        (COUNT, {"allowed_token_ids": [999999]}, "allowed_token_ids holds token id 999999"),
        ([5, 999999], {}, "the input holds token id 999999"),
        (COUNT, {"bad_words": [" "]}, "blank word"),
        (COUNT, {"bad_words": [f"w{n}" for n in range(200)]}, "bad_words is over the limit"),
        (COUNT, {"max_tokens": 5000}, "max_tokens is 5000"),
        (COUNT, {"logprobs": 500}, "greater than max allowed"),
        (COUNT, {"structured_outputs": {"regex": "a\0b"}}, "NUL"),
        (COUNT, {"structured_outputs": {"json": {"type": "nonesuch"}}}, "nonesuch"),
        (QUESTION, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (QUESTION, {"tools": [{"type": "function"}]}, "tools.0.function"),
        (QUESTION, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "(?i)chat.template"),
        ([{"role": "user", "content": {"text": "Hi"}}], {}, r"input\[0\].content"),
        ([{"role": "user", "content": LONG * 200}], {"truncate_prompt_tokens": 8}, "2000000 characters"),
        (QUESTION, {"truncate_prompt_tokens": 8}, "cannot be cut to 8 tokens"),
        (COUNT, {"labels": [f"{n}{'龘' * 900}" for n in range(50)]}, "over the limit of 100000 tokens"),
        (COUNT, {"lora": "noisy"}, "did you mean 'noise'"),
        (COUNT, {"extra": {"vllm_xargs": {}}}, "allow_extra"),
        (COUNT, {"extra": {"cache_salt": "theirs"}}, "cannot set 'cache_salt'"),
        (QUESTION, {"extra": {"request_id": "theirs"}}, "cannot set 'request_id'"),
    ],
)
def test_bad_input_is_refused_by_name(chat, input, params, cause):
    with pytest.raises(InvalidRequest, match=cause):
        chat.generate(input, params)


def test_a_chat_model_refuses_other_kinds_of_job(chat):
    for submit in (chat.embed, chat.pool):
        with pytest.raises(InvalidRequest, match="generate"):
            submit("cat")


def test_tenants_share_no_cached_prompts(chat):
    prompt = list(range(1000, 1140))
    tenants = ["ann", "ann", "bob", None]
    cached = [chat.generate(prompt, max_tokens=1, tenant=tenant).usage.cached_tokens for tenant in tenants]
    assert [count > 0 for count in cached] == [False, True, False, False]


def test_an_interactive_job_passes_bulk_work_that_waits_in_the_engine(chat):
    three_batches = {"n": 48, "max_tokens": 16, "ignore_eos": True, "stream": True}
    bulk = chat.client.generate("chat", COUNT, three_batches, priority="bulk")
    next(bulk.stream(timeout=PATIENCE))
    chat.generate(COUNT, max_tokens=1, priority="high")
    assert bulk.cancel(), "the bulk job had finished first"


@pytest.mark.parametrize("tools", [None, [WEATHER]], ids=["plain", "parsed"])
def test_cancel_after_the_first_token_frees_the_engine(chat, tools):
    a_whole_batch_for_minutes = {"n": 16, "ignore_eos": True, "stream": True, "tools": tools}
    job = chat.client.generate("chat", QUESTION, a_whole_batch_for_minutes)
    events = job.stream(timeout=PATIENCE)
    next(events)
    assert job.cancel()
    with pytest.raises(JobCancelled):
        list(events)
    after = chat.generate(COUNT, SHORT, priority="low")
    assert after.text == FIVE_TOKENS
    # Behind 16 sequences of a thousand tokens, five tokens would take a hundred times longer than alone.
    assert after.engine_seconds < 30 * chat.generate(COUNT, SHORT).engine_seconds


def test_no_prompt_or_answer_reaches_the_log(chat):
    chat.generate("Zanzibar?", structured_outputs={"choice": ["Zanzibar!"]})
    with pytest.raises(InvalidRequest):
        chat.generate([{"role": "user", "content": "Zanzibar " * 2000}])
    assert "vllm" in chat.supervisor.log()
    assert "Zanzibar" not in chat.supervisor.log()


def test_the_log_says_why_an_engine_does_not_decode_fast(chat):
    assert "chat decodes as stock vLLM does, as it has no NVIDIA GPU" in chat.supervisor.log()
