"""Labels and scoring on SmolLM2's packed path, against transformers and against the ordinary path."""

import asyncio
import logging
from contextlib import contextmanager

import orjson
import pytest
import pytest_asyncio

from stokehold_core.jobs.requests import GenerateRequest, RowsRequest
from stokehold_core.jobs.results import GenerateResult, RowsResult, with_parsed_logprobs
from stokehold_worker.engine.interface import Context
from stokehold_worker.engine.vllm.generating.one_pass import OnePass
from stokehold_worker.tasks.answers import answer, answer_alone
from stokehold_worker.tasks.rows import answer_rows
from tests.vllm.conftest import CHAT
from tests.vllm.generating.test_language_model_conformance import CAPITALS, EXAMPLES, reference
from tests.vllm.in_process import started
from tests.vllm.language_model import assert_same_choice

pytestmark = [pytest.mark.vllm, pytest.mark.asyncio(loop_scope="module")]

SYSTEM = {"role": "system", "content": "Answer with the name of one city, and with nothing else at all."}
HARNESS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
STORY = "The stokers kept the boilers fed, day and night, and so the ship came home to"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine():
    async with started(CHAT, max_model_len=512, max_num_batched_tokens=256) as engine:
        yield engine


def result(fields):
    return GenerateResult(model="test", **fields)


async def job(engine, input, by=answer, tenant="default", **params):
    fields, _ = await by(engine, GenerateRequest.parse(input, params), Context("job", tenant=tenant))
    return orjson.loads(orjson.dumps(fields))


async def task(engine, inputs, row_params=None, **params):
    """Each row's result, or its error's message."""
    ended, rows = [], RowsRequest("generate", inputs, params, row_params)
    fields = await answer_rows(engine, engine._model, rows, Context("task", 9), ended.append)
    assert sum(ended) == len(inputs)
    sent = orjson.loads(orjson.dumps(fields, option=orjson.OPT_NON_STR_KEYS))
    outputs = map(with_parsed_logprobs, RowsResult(model="test", **sent).outputs)
    return [
        result(output) if output else fields["errors"][row]["message"] for row, output in enumerate(outputs)
    ]


@contextmanager
def only_packed(engine):
    """Gives a function that tells how many tokens have run since."""
    batcher = engine._one_pass.path.batcher
    before = batcher.tokens
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine._llm, "generate", None)
        yield lambda: batcher.tokens - before


def assert_as_transformers(chosen, input, labels):
    assert_same_choice(chosen, reference().label_masses(reference().ids_of(input), labels))


def assert_same(ours, theirs):
    """Any JSON, with room for rounding."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = (
            [side[key] for key in sorted(side.keys() - {"cached_tokens"})] for side in (ours, theirs)
        )
    if isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-3) if isinstance(theirs, float) else theirs)


@pytest.mark.parametrize(
    ("input", "labels"),
    [
        ([{"role": "user", "content": "Capital of Japan?"}], ["Tokyo", "Thessaloniki"]),
        ("I loved it.\nSentiment:\n", ["positive", "negative", "Negative"]),
        ("The app crashed, so I filed a", ["bug", "bug report"]),
        ("日本の首都は", ["東京", "大阪"]),
    ],
    ids=["chat", "no-space", "nested", "bytes"],
)
async def test_both_paths_give_transformers_probabilities(engine, input, labels):
    with only_packed(engine):
        packed = await job(engine, input, labels=labels)
    assert_as_transformers(result(packed), input, labels)
    assert_same(packed, await job(engine, input, answer_alone, labels=labels))


async def test_a_tasks_rows_share_their_instruction(engine):
    chats = [[SYSTEM, {"role": "user", "content": land}] for land in ("Peru", "Cuba", "Peru", "Iran")]
    with only_packed(engine) as tokens:
        chosen = await task(engine, chats, labels=["Lima", "Paris"])
        assert tokens() < 0.55 * sum(one.usage.prompt_tokens for one in chosen)
    for one, chat in zip(chosen, chats, strict=True):
        assert_as_transformers(one, chat, ["Lima", "Paris"])


async def test_each_row_of_a_task_has_its_own_parameters_path_and_error(engine):
    rows = [
        ("Is fire hot?\n", None),
        (reference().ids_of("Is fire hot?"), None),
        ("Is fire hot?", {"labels": ["true", "false"]}),
        (f"{EXAMPLES}Q: Is snow hot?\n", None),
        ("Is snow hot?\n<think>", {"max_tokens": 2}),
        ("word " * 40, {"truncate_prompt_tokens": 4}),
        ("word " * 600, None),
        ("", None),
        ([10**6], None),
        ("Hi", {"labels": ["a"]}),
    ]
    spaced, bare, own, thought, opened, cut, *errors = await task(
        engine, *map(list, zip(*rows, strict=True)), labels=["yes", "no"], max_tokens=12
    )
    assert_as_transformers(spaced, "Is fire hot?\n", ["yes", "no"])
    assert_as_transformers(bare, "Is fire hot?", ["yes", "no"])
    assert_as_transformers(own, "Is fire hot?", ["true", "false"])
    assert thought.choices[0].reasoning == "I know snow." and opened.choices[0].reasoning
    assert cut.usage.prompt_tokens == 4
    for error, cause in zip(errors, ["over the model's limit", "empty", "vocabulary", "labels"], strict=True):
        assert cause in error


async def test_pruning_runs_a_part_of_a_large_tree_and_keeps_the_probabilities(engine, monkeypatch):
    prompt = "The capital of Japan is the city of"
    labels = [city if land == "Japan" else f"{city}, in {land}" for land, city in CAPITALS.items()]
    with only_packed(engine) as tokens:
        pruned, pruned_tokens = await job(engine, prompt, labels=labels), tokens()
        monkeypatch.setattr("stokehold_worker.engine.labels._NEGLIGIBLE", 0)
        whole = await job(engine, prompt, labels=labels)
        assert pruned_tokens < (tokens() - pruned_tokens) / 2
    assert pruned["label"] == "Tokyo" and min(whole["probs"].values()) > 0
    assert pruned["probs"] == pytest.approx(whole["probs"], abs=0.001)


@pytest.mark.parametrize("has_negligible", [True, False])
async def test_a_task_goes_on_pruning_only_if_its_first_rows_gain(engine, monkeypatch, has_negligible):
    monkeypatch.setattr("stokehold_worker.engine.vllm.generating.one_pass._TRIAL_ROWS", 1)
    monkeypatch.setattr("stokehold_worker.engine.vllm.generating.one_pass._LEAST_PRUNED", 0)
    monkeypatch.setattr("stokehold_worker.engine.labels._NEGLIGIBLE", 0.001 * has_negligible)
    labels = ["Tokyo", "a cheese", "seventeen spoons", "forgetfulness", "whispering loudly"]
    prompts = [f"The {word} of Japan is the city of" for word in ("capital", "heart", "centre", "seat")]
    passes, run = [], engine._one_pass.path.run
    monkeypatch.setattr(engine._one_pass.path, "run", lambda *batch: passes.append(batch[0]) or run(*batch))
    with only_packed(engine):
        rows = await task(engine, prompts, labels=labels)
    assert sum(len(encoded.lengths) == 3 for encoded in passes) == (2 if has_negligible else 1)
    masses = reference().label_masses(reference().ids_of(prompts[-1]), labels)
    shares = {label: mass / sum(masses.values()) for label, mass in masses.items()}
    assert rows[-1].probs == pytest.approx(shares, abs=0.001)


async def test_continuations_sent_as_jobs_run_their_context_once_for_each_tenant(engine):
    prompts = [reference().ids_of(STORY + ending) for ending in (" port.", " a cheese.", " harbour")]
    with only_packed(engine) as tokens:
        scored = await asyncio.gather(*(job(engine, prompt, **HARNESS) for prompt in prompts))
        assert (once := tokens()) < 1.5 * len(prompts[0])
        await asyncio.gather(*(job(engine, prompts[0], tenant=name, **HARNESS) for name in "ab"))
        assert tokens() - once == 2 * len(prompts[0])
    for ids, fields in zip(prompts, scored, strict=True):
        expected = reference().logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()
        assert [step["logprob"] for step in fields["prompt_logprobs"][1:]] == pytest.approx(
            expected, abs=1e-3
        )


async def test_a_task_sends_the_logprobs_of_a_context_once(engine):
    prompts = [f"In 東京, 🐝 {STORY} {ending}" for ending in ("大阪", "大学", "port", "a cheese")]
    fields = await answer_rows(
        engine, engine._model, RowsRequest("generate", prompts, HARNESS), Context("t"), id
    )
    sent = orjson.dumps(fields["logprob_texts"])
    whole = RowsResult(model="test", **orjson.loads(orjson.dumps(fields))).outputs
    assert len(sent) < sum(len(output["prompt_logprobs"]) for output in whole) / 2
    for prompt, output in zip(prompts, whole, strict=True):
        assert "".join(step["token"] for step in orjson.loads(output["prompt_logprobs"])) == prompt


@pytest.mark.parametrize(
    "params",
    [
        HARNESS,
        {"echo": True, "logprobs": 3, "max_tokens": 0},
        {"prompt_logprobs": 0, "max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True},
    ],
    ids=str,
)
async def test_a_scored_prompt_has_the_ordinary_paths_result(engine, params):
    ended = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help you today?"
    prompts = ["In 東京, a bee 🐝 said", "In 東京, a bee 🐝 flew to 大", "x", reference().ids_of(ended)]
    with only_packed(engine):
        scored = await task(engine, prompts, **params)
    for prompt, ours in zip(prompts, scored, strict=True):
        assert_same(ours.model_dump(), result(await job(engine, prompt, answer_alone, **params)).model_dump())
    assert scored[-1].choices[0].finish_reason == ("stop" if params["max_tokens"] else "length")


@pytest.mark.parametrize("params", [{"logit_bias": {7042: 100}}, {"max_tokens": 2}], ids=str)
async def test_scoring_that_asks_for_more_than_the_likeliest_token_gets_it(engine, params):
    plain, asked = [await job(engine, "The sky is", **HARNESS | more) for more in ({}, params)]
    assert plain["text"] != asked["text"]


async def test_generation_and_labels_take_turns(engine):
    """Each goes on while the other has far more left to do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine._one_pass.path.batcher, "_budget", 16)
        patch.setattr(engine._one_pass.path.batcher, "_record", lambda *_: None)
        labelling = asyncio.create_task(task(engine, [f"{n} is" for n in range(500)], labels=["odd", "even"]))
        written = await job(engine, "Once upon a time", max_tokens=4, temperature=0)
        assert not labelling.done()
        labelling.cancel()
    assert written["text"] == reference().tokenizer.decode(
        reference().greedy(reference().ids_of("Once upon a time"), 4)
    )
    writing = asyncio.create_task(job(engine, "Once upon a time", max_tokens=400, ignore_eos=True))
    chosen = [await task(engine, ["The sky is"], labels=["blue", "green"]) for _ in range(3)]
    assert not writing.done() and {one.label for [one] in chosen} == {"blue"}
    writing.cancel()
    await asyncio.wait([labelling, writing])


async def test_logprobs_that_differ_at_start_turn_the_packed_path_off(engine, caplog, monkeypatch):
    generate = engine._llm.generate

    def after_another_token(prompt, *args):
        return generate(prompt | {"prompt_token_ids": [9, *prompt["prompt_token_ids"][1:]]}, *args)

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(engine._llm, "generate", after_another_token)
    assert await OnePass.start(engine._one_pass._serving) is None
    assert "ordinary path, as the packed one differs" in caplog.text


async def test_an_error_in_a_tasks_pass_leaves_its_rows_to_go_alone(engine, monkeypatch):
    monkeypatch.setattr(engine._one_pass, "_choose", None)
    chosen = await task(engine, ["The sky is", "Grass is"], labels=["blue", "green"])
    assert [one.label for one in chosen] == ["blue", "green"]


async def test_after_a_failed_batch_the_ordinary_path_answers(engine, monkeypatch):
    monkeypatch.setattr(engine._one_pass.path.batcher, "failure", RuntimeError("out of memory"))
    assert_as_transformers(
        result(await job(engine, "The sky is", labels=["a", "b"])), "The sky is", ["a", "b"]
    )
    assert len((await job(engine, "The sky is", **HARNESS))["prompt_logprobs"]) == 3
