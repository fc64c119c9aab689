"""Fast decoding on a GPU with FlashAttention 3 and 60 GB, compiled and with CUDA graphs: `make test-gpu`.

The model has an 8B model's width and random weights, whose answers hang on every token before them.
"""

import json
import re
from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.support.remote import Remote
from tests.gpu.engines import PATIENCE, Engine, prompts, random_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
ENGINE = {
    "max_model_len": 2048,
    "max_num_seqs": 256,
    "gpu_memory_utilization": 0.15,
    "kv_cache_memory_bytes": 2**31,  # 43,000 tokens
}
TRACED = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=12, **SHAPE)


@pytest.fixture(scope="module")
def engines(folder):
    tables = [{"model": str(folder), "engine": ENGINE, "fast_decode": fast} for fast in (True, False)]
    remotes = [Remote(Engine, table) for table in tables]
    try:
        for remote in remotes:
            remote.wait(PATIENCE)
        yield remotes
    finally:
        for remote in remotes:
            remote.kill()


def generate(engine, requests):
    return engine.send("generate", requests).wait(PATIENCE)


def answers(engine, requests):
    return [generation.choices[0] for generation in generate(engine, requests)]


@contextmanager
def making_use_of(engine, *ways):
    before = engine.send("counts").wait(PATIENCE)
    yield
    after = engine.send("counts").wait(PATIENCE)
    assert all(after[way] > before[way] for way in ways), after


def scored(stock, given, chosen):
    """By stock vLLM, as prompts: each token's logprob, and how far that lies below the likeliest's."""
    params = {"max_tokens": 1, "prompt_logprobs": 1}
    whole = [(prompt + answer.token_ids, params) for prompt, answer in zip(given, chosen, strict=True)]
    steps = [
        step
        for prompt, generation in zip(given, generate(stock, whole), strict=True)
        for step in generation.prompt_logprobs[len(prompt) :]
    ]
    return np.array([[step.logprob, step.top[0].logprob - step.logprob] for step in steps]).T


def logprobs_of(chosen):
    return np.array([step.logprob for answer in chosen for step in answer.logprobs])


def in_float32(network, given, chosen):
    exact = []
    for prompt, answer in zip(given, chosen, strict=True):
        ids = torch.tensor([prompt + answer.token_ids], device="cuda")
        with torch.inference_mode():
            logprobs = network(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        exact += logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0].tolist()
    return np.array(exact)


@pytest.mark.parametrize(("system", "document"), [(0, 500), (400, 300), (0, 0)])
def test_greedy_answers_are_as_near_to_stock_vllm_and_to_float32_as_stock_is(
    engines, folder, system, document
):
    fast, stock = engines
    given = prompts(system + document, system, document, 20)
    requests = [(prompt, TRACED | {"temperature": 0, "max_tokens": 64}) for prompt in given]
    with making_use_of(fast, "bursts", "singles", *(["sharing"] if document else [])):
        chosen = {"fast": answers(fast, requests)[::2], "stock": answers(stock, requests)[::2]}
    # In a full batch, stock vLLM adds up attention as it does for a prompt, so both round alike. With few
    # sequences it computes attention in parts, as sharing does.
    few = [requests[start : start + 8 : 2] for start in range(0, len(requests), 8)]
    chosen["stock, in fours"] = [answer for some in few for answer in answers(stock, some)]
    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cuda"
    )
    gap, error, given = {}, {}, given[::2]
    for side, theirs in chosen.items():
        gap[side] = scored(stock, given, theirs)[1].mean()
        error[side] = np.abs(logprobs_of(theirs) - in_float32(network, given, theirs)).mean()
    wrong_prompts = [other[:-10] + prompt[-10:] for prompt, other in zip(given, given[::-1], strict=True)]
    gap["after another prefix"] = scored(stock, wrong_prompts, chosen["fast"])[1].mean()
    print(f"\nmean gap {json.dumps(gap)}; mean error against float32 {json.dumps(error)}")
    assert error["fast"] <= 1.1 * error["stock"]
    # After short prompts stock vLLM may round just as it does for a prompt, and then has no gap at all.
    stock_gap = max(gap["stock"], gap["stock, in fours"], error["stock"] / 50)
    assert gap["fast"] <= 2 * stock_gap < gap["after another prefix"] / 10


def test_answers_stay_right_through_preemption_and_to_the_end_of_the_context(engines):
    fast, stock = engines
    given = prompts(1, 1500, 200, 20)
    with making_use_of(fast, "bursts", "sharing", "preempted"):
        chosen = answers(fast, [(prompt, TRACED) for prompt in given])
    assert {(len(answer.token_ids), answer.finish_reason) for answer in chosen} == {(2048 - 1720, "length")}
    for answer in chosen:  # scoring needs room for a token of its own
        del answer.token_ids[-1], answer.logprobs[-1]
    differences = np.abs(logprobs_of(chosen[-32:]) - scored(stock, given[-32:], chosen[-32:])[0])
    assert differences.mean() < 0.1
    assert differences.max() < 1


def test_seeds_stops_and_grammars_mean_what_they_do_in_stock_vllm(engines):
    """A few tokens are far likelier than the rest, and hot enough that rounding hardly ever picks another."""
    fast, stock = engines
    few = list(range(1000, 1020))
    common = TRACED | {"allowed_token_ids": few, "temperature": 2.0, "max_tokens": 30}
    endings = [{"stop_token_ids": few[:1]}, {"stop": ["<1002>", "<1001>"]}, {"presence_penalty": 2.0}]
    requests = [
        (prompt, common | {"seed": number} | endings[number % 3])
        for number, prompt in enumerate(prompts(2, 500, 0, 20))
    ]
    patterns = [f"([a-z][0-9]){{{pairs}}}" for pairs in range(1, 31)]
    grammars = [
        ([5, 6, 7], {"structured_outputs": {"regex": pattern}, "max_tokens": 80}) for pattern in patterns
    ]
    with making_use_of(fast, "bursts", "sharing"):
        both = answers(fast, requests + grammars)
    ours, constrained = both[: len(requests)], both[len(requests) :]
    for answer, pattern in zip(constrained, patterns, strict=True):
        assert re.fullmatch(pattern, answer.text) and answer.finish_reason == "stop"
    for answer, (_, params) in zip(ours, requests, strict=True):
        stops = {1000} if "stop_token_ids" in params else {1001, 1002} if "stop" in params else set()
        assert stops.isdisjoint(answer.token_ids[:-1])
        assert (answer.finish_reason == "stop") == (answer.token_ids[-1] in stops)
        assert [step.token for step in answer.logprobs] == [f"token_id:{id}" for id in answer.token_ids]
    theirs = answers(stock, requests)
    equal = [
        (one.token_ids, one.text) == (other.token_ids, other.text)
        for one, other in zip(ours, theirs, strict=True)
    ]
    print(f"\nseeded answers that are equal: {np.mean(equal):.2f}")
    assert np.mean(equal) > 0.6
