"""What holds on vLLM, sentence-transformers and the fake engine alike, so that tests on the fake are true.

Nothing here may depend on what a model writes: each test compares answers with each other.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from stokehold import InvalidRequest
from tests.support import fake_model

PROMPT = "1, 2, 3, 4, 5, 6,"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 6}
LONG = "word " * 2000
TOO_LONG = r"has 20\d\d tokens, over the model's limit of \d+ tokens.*truncate_prompt_tokens"
QUERY, DOCUMENTS = "what do bees make", ["Trains run on rails.", "Bees make honey.", "Rain falls."]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
# The real model is small, so it must be made to call the tool and pushed to end its turn.
CALL_A_TOOL = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {2: 100}, "temperature": 0}


@pytest.fixture(scope="module")
def fake(warm):
    weather = {"name": "weather", "arguments": {"city": "Paris"}}
    engine = {"max_model_len": 256, "dimensions": 64, "replies": {"France": [weather]}}
    with warm("fake", **fake_model(engine, loras={"noise": "."})) as model:
        yield model


@pytest.fixture(params=["fake", pytest.param("vllm", marks=pytest.mark.vllm)])
def model(request):
    """model("chat") is that shared real model, or the fake in its place."""
    return lambda name: request.getfixturevalue("fake" if request.param == "fake" else name)


@pytest.fixture(
    params=["fake", *(pytest.param(real, marks=pytest.mark.vllm) for real in ("", "library_"))],
    ids=["fake", "vllm", "library"],
)
def pooler(request):
    """As `model`, for "mini" and "rank", which sentence-transformers runs too."""
    return lambda name: request.getfixturevalue("fake" if request.param == "fake" else request.param + name)


def joined(events, index=0):
    """One choice, as a reader of its stream puts it together."""
    own = [event for event in events if event.index == index]
    return SimpleNamespace(
        text="".join(event.text for event in own),
        logprobs=[entry for event in own for entry in event.logprobs or ()],
        tool_calls=[call for event in own for call in event.tool_calls or ()],
        ends=[(event.finish_reason, event.stop_reason) for event in own if event.finish_reason],
    )


def test_max_tokens_ends_each_choice_and_usage_counts_them_all(model):
    one, two = (model("chat").generate(PROMPT, GREEDY, n=n, temperature=1, ignore_eos=True) for n in (1, 2))
    assert [(choice.index, choice.finish_reason) for choice in two.choices] == [(0, "length"), (1, "length")]
    assert (one.usage.completion_tokens, two.usage.completion_tokens) == (6, 12)
    assert two.usage.prompt_tokens == one.usage.prompt_tokens > 0
    assert two.text == two.choices[0].text
    [choice] = one.choices
    assert (choice.logprobs, choice.tool_calls, choice.stop_reason, one.prompt_logprobs) == (None,) * 4


def test_a_stream_adds_up_to_its_result_and_each_choice_ends_once(model):
    events, result = model("chat").stream(PROMPT, GREEDY, n=2, temperature=1, logprobs=2)
    for choice in result.choices:
        streamed = joined(events, choice.index)
        assert (streamed.text, streamed.logprobs) == (choice.text, choice.logprobs)
        assert streamed.ends == [(choice.finish_reason, None)]


def test_each_token_has_a_logprob_and_the_alternatives_asked_for(model):
    result = model("chat").generate(PROMPT, GREEDY, logprobs=2)
    entries = result.choices[0].logprobs
    assert "".join(entry.token for entry in entries) == result.text
    for entry in entries:
        best, second = entry.top
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert 0 >= best.logprob >= second.logprob


@pytest.mark.parametrize("params", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}], ids=str)
def test_the_prompts_logprobs_spell_the_prompt_and_the_first_has_none(model, params):
    result = model("chat").generate(PROMPT, GREEDY | params)
    first, *rest = result.prompt_logprobs
    assert len(result.prompt_logprobs) == result.usage.prompt_tokens
    assert "".join(entry.token for entry in result.prompt_logprobs) == PROMPT
    assert first.logprob is None
    assert all(entry.logprob <= 0 for entry in rest)


def test_echo_puts_the_prompt_first_and_does_not_count_it(model):
    plain = model("chat").generate(PROMPT, GREEDY)
    events, echoed = model("chat").stream(PROMPT, GREEDY, echo=True)
    assert joined(events).text == echoed.text == PROMPT + plain.text
    assert echoed.usage.completion_tokens == plain.usage.completion_tokens


def test_echo_with_no_tokens_gives_the_prompt_alone(model):
    result = model("chat").generate(PROMPT, echo=True, max_tokens=0)
    assert (result.text, result.choices[0].finish_reason) == (PROMPT, "length")
    assert result.usage.completion_tokens == 0


@pytest.mark.parametrize("included", [False, True])
def test_a_stop_string_that_spans_tokens_cuts_the_text_exactly(model, included):
    whole = model("chat").generate(PROMPT, GREEDY).text
    start = whole.index(",")
    stop = whole[start : start + 3]  # the end of one word, a space and the start of the next
    events, result = model("chat").stream(PROMPT, GREEDY, stop=stop, include_stop_str_in_output=included)
    assert joined(events).text == result.text == whole[:start] + (stop if included else "")
    [choice] = result.choices
    assert joined(events).ends == [(choice.finish_reason, choice.stop_reason)] == [("stop", stop)]


def test_a_tool_call_has_openais_shape_whole_and_streamed(model):
    events, streamed = model("chat").stream(QUESTION, CALL_A_TOOL, max_tokens=100)
    for result in (streamed, model("chat").generate(QUESTION, CALL_A_TOOL, max_tokens=100)):
        [call] = result.choices[0].tool_calls
        assert (call.keys(), call["type"]) == ({"id", "type", "function"}, "function")
        assert call["function"]["name"] == "weather"
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
        assert (result.text, result.choices[0].finish_reason) == ("", "tool_calls")
    [call], pieces = streamed.choices[0].tool_calls, joined(events).tool_calls
    assert {piece["index"] for piece in pieces} == {0}
    assert (pieces[0]["id"], pieces[0]["function"]["name"]) == (call["id"], "weather")
    assert (
        "".join(piece["function"].get("arguments") or "" for piece in pieces) == call["function"]["arguments"]
    )


def test_a_call_of_the_tool_that_was_named_ends_with_stop(model):
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = model("chat").generate(QUESTION, CALL_A_TOOL, tool_choice=named, max_tokens=100).choices
    assert (len(choice.tool_calls), choice.finish_reason) == (1, "stop")


@pytest.mark.parametrize("params", [{}, {"tools": TOOLS, "tool_choice": "none"}], ids=["no tools", "none"])
def test_no_tool_is_called_unless_one_is_on_offer(model, params):
    result = model("chat").generate(QUESTION, GREEDY | params)
    assert result.text
    assert result.choices[0].tool_calls is None


def test_every_message_of_a_conversation_counts_in_its_usage(model):
    system = {"role": "system", "content": "Be brief. " * 30}
    short, long = (model("chat").generate(messages, GREEDY) for messages in (QUESTION, [system, *QUESTION]))
    assert long.usage.prompt_tokens > short.usage.prompt_tokens + 30


def test_a_prompt_keeps_its_end_when_cut_unless_the_other_side_is_named(model):
    def kept(**side):
        result = model("chat").generate(
            "a b c d", GREEDY, truncate_prompt_tokens=2, prompt_logprobs=0, **side
        )
        return "".join(entry.token for entry in result.prompt_logprobs).split()

    assert kept() == kept(truncation_side="left") == ["c", "d"]
    assert kept(truncation_side="right") == ["a", "b"]


def test_a_long_prompt_is_refused_with_its_length_and_the_cure(model):
    with pytest.raises(InvalidRequest, match=TOO_LONG):
        model("chat").generate(LONG)


@pytest.mark.parametrize(("name", "kind"), [("mini", "embed"), ("rank", "pool")])
def test_a_long_text_is_refused_with_its_place_its_length_and_the_cure(pooler, name, kind):
    with pytest.raises(InvalidRequest, match=rf"\[1\].*{TOO_LONG}"):
        getattr(pooler(name), kind)(["cat", LONG])


def test_only_a_models_own_adapters_can_be_named(model):
    assert model("chat").generate(PROMPT, GREEDY, lora="noise", ignore_eos=True).usage.completion_tokens == 6
    with pytest.raises(InvalidRequest, match="did you mean 'noise'"):
        model("chat").generate(PROMPT, GREEDY, lora="noisy")


def test_vectors_are_unit_float32_rows_in_the_order_of_their_texts(pooler):
    result = pooler("mini").embed(["a cat", "a dog", "a cat"])
    cat, dog, cat_again = result.vectors
    assert result.vectors.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(result.vectors, axis=1), 1, atol=1e-4)
    np.testing.assert_allclose([cat, dog], [cat_again, *pooler("mini").embed("a dog").vectors], atol=1e-4)
    assert cat @ dog < 0.99
    assert result.usage.prompt_tokens == 3 * pooler("mini").embed("a cat").usage.prompt_tokens


def test_a_vector_is_shortened_before_it_is_normalised_and_never_lengthened(pooler):
    [raw], [short] = (
        pooler("mini").embed("cat", p).vectors for p in ({"normalize": False}, {"dimensions": 32})
    )
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(short, raw[:32] / np.linalg.norm(raw[:32]), atol=1e-4)
    with pytest.raises(InvalidRequest, match=str(len(raw))):
        pooler("mini").embed("cat", dimensions=len(raw) + 1)


def test_a_text_keeps_its_start_when_cut(pooler):
    cut = pooler("mini").embed([f"{'cat ' * 8}dog", f"{'cat ' * 8}bee"], truncate_prompt_tokens=4)
    np.testing.assert_allclose(*cut.vectors, atol=1e-4)
    assert cut.usage.prompt_tokens == 8


def test_pooling_to_embed_gives_the_embedding(pooler):
    pooled = pooler("mini").pool(["a cat"], task="embed")
    np.testing.assert_allclose(pooled.data, pooler("mini").embed("a cat").vectors, atol=1e-4)


def test_texts_are_classified_when_no_task_is_named(pooler):
    result = pooler("rank").pool(["a cat", "a dog"])
    assert result.task == "classify"
    assert [item.keys() for item in result.data] == [{"label", "probs"}] * 2


def test_rerank_sorts_the_scores_and_keeps_the_best(pooler):
    pairs = {"query": QUERY, "documents": DOCUMENTS}
    scored, ranked = pooler("rank").pool(pairs), pooler("rank").pool(pairs, task="rerank", top_n=2)
    best_first = sorted(enumerate(scored.data), key=lambda item: -item[1])
    assert ranked.data == [{"index": i, "score": pytest.approx(s, abs=1e-3)} for i, s in best_first[:2]]
    assert (scored.task, ranked.data[0]["index"]) == ("score", 1)


def test_a_pairs_length_includes_its_query(pooler):
    short, long = (pooler("rank").pool({"query": query, "documents": DOCUMENTS}) for query in ("bees", QUERY))
    assert long.usage.prompt_tokens == short.usage.prompt_tokens + 3 * len(DOCUMENTS)


def test_a_task_that_takes_texts_refuses_a_query(pooler):
    with pytest.raises(InvalidRequest, match="classify takes texts and no query"):
        pooler("rank").pool({"query": QUERY, "documents": DOCUMENTS}, task="classify")


def test_a_text_keeps_its_end_when_the_left_is_cut(pooler):
    texts = [f"dog {'cat ' * 8}", f"bee {'cat ' * 8}"]
    cut = pooler("mini").embed(texts, truncate_prompt_tokens=4, truncation_side="left")
    np.testing.assert_allclose(*cut.vectors, atol=1e-4)
    assert cut.truncated == [0, 1]


def test_every_model_counts_its_tokens_and_turns_them_back_into_text(pooler):
    counted = (
        pooler("mini").pool({"prompt": "bees make honey"}, task="tokenize", add_special_tokens=False).data
    )
    assert counted["count"] == len(counted["tokens"]) == 3
    assert pooler("mini").pool({"tokens": counted["tokens"]}, task="detokenize").data == {
        "prompt": "bees make honey"
    }
