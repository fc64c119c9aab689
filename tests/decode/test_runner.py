"""Bursts in vLLM's real GPU runner, sampler and front end, against transformers. Triton is interpreted."""

import json
import string
import subprocess
import sys

import pytest

from tests.vllm import tiny_models

pytestmark = pytest.mark.vllm
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("triton")

LENGTH = 14


def greedy(network, prompt, **options):
    """The answer's tokens, and the logprobs of the whole vocabulary at each of them."""
    output = network.generate(
        torch.tensor([prompt]),
        max_new_tokens=LENGTH,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1)


def alternating(prompt, length):
    """Allows letters and digits in turn, and after `length` of them the end."""
    tokenizer = tiny_models.tokenizer()
    kinds = [tokenizer.convert_tokens_to_ids(list(kind)) for kind in (string.ascii_lowercase, string.digits)]

    def allowed(_, ids):
        written = len(ids) - len(prompt)
        return kinds[written % 2] if written < length else [tokenizer.eos_token_id]

    return allowed


def test_answers_in_bursts_are_those_of_transformers(tmp_path):
    torch.manual_seed(0)
    network = transformers.LlamaForCausalLM.from_pretrained(tiny_models.base_model(tmp_path))
    for weight in network.parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, 0.2)  # large enough that attention and positions matter
    network.save_pretrained(tmp_path)
    decode = tiny_models.tokenizer().decode

    # Each answer crosses from one block of the cache to the next, at its own offset.
    prompts = [list(range(10 + number, 30 + 2 * number))[:31] for number in range(20)]
    right = [greedy(network, prompt) for prompt in prompts]
    right[1] = greedy(network, prompts[1], repetition_penalty=5.0)
    params = [{"max_tokens": LENGTH, "ignore_eos": True} for _ in prompts]
    params[0]["logprobs"], params[1]["repetition_penalty"], params[2]["max_tokens"] = 2, 5.0, 5
    for number, length in ((18, 4), (19, 12)):  # a grammar ends at its own place in a burst
        params[number] = {"max_tokens": LENGTH, "regex": f"([a-z][0-9]){{{length // 2}}}"}
        right[number] = greedy(
            network, prompts[number], prefix_allowed_tokens_fn=alternating(prompts[number], length)
        )
    # Two stop strings in one burst, of which the later is listed first.
    stopped, first, second = next(
        (number, *places[:2])
        for number, (ids, _) in enumerate(right[3:18], 3)
        if len(places := [at for at in range(2, 9) if decode(ids[at]).isalnum() and ids[at] not in ids[:at]])
        > 1
    )
    stops = [decode(right[stopped][0][at]) for at in (second, first)]
    params[stopped] |= {"stop": stops, "logprobs": 0}

    requests = json.dumps(list(zip(prompts, params, strict=True)))
    command = [sys.executable, "-m", "tests.decode.interpreted", tmp_path, requests]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    ran = json.loads(printed.splitlines()[-1])

    assert ran["steps"] < LENGTH - 2
    lengths = {2: 5, 18: 5, 19: 13, stopped: first + 1}
    expected = [ids[: lengths.get(number)] for number, (ids, _) in enumerate(right)]
    assert [answer["ids"] for answer in ran["answers"]] == expected
    assert ran["answers"][stopped]["stop"] == stops[1]
    for number, alternatives in ((0, 2), (stopped, 1)):
        best = right[number][1][: len(expected[number])].topk(alternatives)
        assert ran["answers"][number]["logprobs"] == [
            pytest.approx(dict(zip(map(str, ids), values, strict=True)), abs=1e-3)
            for ids, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
