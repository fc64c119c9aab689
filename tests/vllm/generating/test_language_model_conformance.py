"""SmolLM2 answers as it does under transformers, in float32: greedy text, logprobs and labels."""

import math
from functools import cache

import httpx
import pytest

from stokehold import generate_signature
from tests.support import plain_app
from tests.vllm.conftest import CHAT, PATIENCE
from tests.vllm.language_model import Reference, assert_same_choice

pytestmark = pytest.mark.vllm

JAPAN = [{"role": "user", "content": "What is the capital of Japan?"}]
CAPITALS = {
    "Japan": "Tokyo", "France": "Paris", "Germany": "Berlin", "Italy": "Rome", "Spain": "Madrid",
    "Portugal": "Lisbon", "Greece": "Athens", "Egypt": "Cairo", "Russia": "Moscow", "China": "Beijing",
    "Thailand": "Bangkok", "Kenya": "Nairobi", "Peru": "Lima", "Cuba": "Havana", "Ireland": "Dublin",
    "Austria": "Vienna", "Poland": "Warsaw", "Hungary": "Budapest", "Norway": "Oslo", "Sweden": "Stockholm",
    "Finland": "Helsinki", "Denmark": "Copenhagen", "Iran": "Tehran", "Iraq": "Baghdad",
}  # fmt: skip


@cache
def reference():
    return Reference(CHAT)


def asked(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("input", ["Once upon a time", JAPAN], ids=["prompt", "conversation"])
def test_greedy_text_and_its_logprobs(chat, input):
    result = chat.generate(input, temperature=0, max_tokens=8, logprobs=3, return_token_ids=True)
    [choice], prompt = result.choices, reference().ids_of(input)
    written = reference().greedy(prompt, 8)
    assert (choice.prompt_token_ids, choice.token_ids) == (prompt, written)
    assert result.text == reference().tokenizer.decode(written, skip_special_tokens=True)
    steps = reference().logprobs(prompt + written)[len(prompt) - 1 : -1]
    for ours, step in zip(choice.logprobs, steps, strict=True):
        assert [other.logprob for other in ours.top] == pytest.approx(step.topk(3).values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("input", "labels", "best"),
    [
        (JAPAN, ["Tokyo", "Thessaloniki"], "Tokyo"),
        ("The capital of Peru is the city of", ["Lima", "Lisbon", "London"], "Lima"),
        ("I loved it.\nSentiment:\n", ["positive", "negative", "Negative"], None),
        ("I loved it. Tag:", ["review_good", "review_bad", "other"], None),
        ("7, 8, 9,", [str(number) for number in range(1, 11)], "10"),
        ("The app crashed, so I filed a", ["bug", "bug report"], "bug report"),
        ("日本の首都は", ["東京", "大阪", "🐝", "می\u200cروم"], None),
    ],
    ids=["chat", "space", "no-space", "alike", "numbers", "nested", "bytes"],
)
def test_each_label_has_its_own_probability(chat, input, labels, best):
    result = chat.generate(input, labels=labels, temperature=2)
    assert_same_choice(result, reference().label_masses(reference().ids_of(input), labels))
    assert best in (None, result.label)
    assert len(set(result.probs.values())) == len(labels)
    assert result.usage.prompt_tokens == len(reference().ids_of(input))


def test_a_thousand_labels(chat):
    """Words of one token keep the tree small, while its root takes many requests."""
    vocabulary = reference().tokenizer.get_vocab()
    words = sorted(token[1:] for token in vocabulary if token[0] == "Ġ" and token[1:].istitle())
    labels = [word for word in words if word in vocabulary and word.isascii() and word != "Paris"][:999]
    prompt = "The capital of France is"
    result = chat.generate(prompt, labels=[*labels, "Paris"])
    assert len(result.probs) == 1000
    assert_same_choice(result, reference().label_masses(reference().ids_of(prompt), [*labels, "Paris"]))


def test_an_adapter_changes_the_probabilities(chat):
    plain, adapted = (chat.generate("Yes or", labels=["yes", "no"], lora=lora) for lora in (None, "noise"))
    assert plain.coverage != pytest.approx(adapted.coverage, rel=1e-3)


def test_labels_are_the_same_by_stream_signature_and_http(chat, gateway_url):
    prompt, labels = "The sky is", ["blue", "green"]
    events, result = chat.stream(prompt, labels=labels)
    signature = generate_signature("chat", prompt, labels=labels)
    with plain_app(chat.redis_url) as app:
        by_celery = app.signature(dict(signature)).delay().get(PATIENCE)
    body = {"model": "chat", "prompt": prompt, "labels": labels}
    [by_http] = httpx.post(f"{gateway_url}/v1/completions", json=body, timeout=PATIENCE).json()["choices"]
    for answer in (events[-1].model_dump(), by_celery, by_http):
        assert (answer["text"], answer["label"]) == ("blue", "blue")
        assert answer["probs"] == pytest.approx(result.probs, abs=1e-4)
        assert answer["coverage"] == pytest.approx(result.coverage, abs=1e-4)


def test_labels_leave_the_logprobs_of_other_jobs_in_the_batch_alone(chat):
    job = chat.client.generate("chat", "One, two,", stream=True, max_tokens=12, temperature=0, logprobs=2)
    choosing = chat.client.generate("chat", "Hi", labels=["a b c d e f", "g h i j k l"], priority="high")
    choosing.result(PATIENCE)
    for step in job.result(PATIENCE).choices[0].logprobs:
        assert step.top[0].token == step.token and math.exp(step.top[1].logprob) > 0


EXAMPLES = "".join(
    f"Q: Is {thing} hot?\n<think>I know {thing}.</think>\n{answer}\n"
    for thing, answer in [("fire", "yes"), ("ice", "no"), ("lava", "yes")]
)


@pytest.mark.parametrize("opening", ["", "<think>"], ids=["by-the-model", "by-the-prompt"])
def test_a_label_is_scored_after_the_thinking(chat, opening):
    prompt = f"{EXAMPLES}Q: Is snow hot?\n{opening}"
    result = chat.generate(prompt, labels=["yes", "no"], max_tokens=20)
    assert (result.choices[0].reasoning, result.choices[0].finish_reason) == ("I know snow.", "stop")
    thought = reference().ids_of(f"{EXAMPLES}Q: Is snow hot?\n<think>I know snow.</think>\n")
    assert_same_choice(result, reference().label_masses(thought, ["yes", "no"]))


def test_thinking_that_reaches_max_tokens_is_closed_and_says_so(chat):
    result = chat.generate("Is snow hot?\n<think>", labels=["yes", "no"], max_tokens=2)
    assert result.choices[0].finish_reason == "length" and result.choices[0].reasoning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input_for", "least"),
    [
        ("The capital of {} is the city of".format, 24),
        (lambda land: asked(f"What is the capital of {land}?"), 18),
    ],
    ids=["prompts", "conversations"],
)
def test_capitals_are_chosen_among_two_dozen(chat, input_for, least):
    cities = list(CAPITALS.values())
    jobs = [chat.client.generate("chat", input_for(land), labels=cities) for land in CAPITALS]
    assert sum(job.result(PATIENCE).label == city for job, city in zip(jobs, cities, strict=True)) >= least


@pytest.mark.parametrize("review", ["Wonderful, and a joy to use.", "A waste of money."])
def test_a_chats_labels_count_with_capitals_and_coverage_shows_how_little_they_held(chat, review):
    question, labels = asked(f"Is this review positive or negative?\n{review}"), ["positive", "negative"]
    result = chat.generate(question, labels=labels)
    assert_same_choice(result, reference().label_masses(reference().ids_of(question), labels))
    assert result.coverage < 0.1
