"""Labels on engines of their own: one with a packed path, and one that speculates and can think."""

import json

import httpx
import pyarrow as pa
import pytest

from stokehold_core.jobs.results import GenerateResult
from tests.vllm import tiny_models
from tests.vllm.conftest import CHAT, PATIENCE
from tests.vllm.language_model import Reference, assert_same_choice

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

TEMPLATE = (
    "{{ messages[-1].content }}<think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"
)
QUESTION, LABELS = [{"role": "user", "content": "abababab"}], ["ab", "abc", "é"]


@pytest.fixture(scope="module")
def thinker(warm, tmp_path_factory):
    folder = tiny_models.base_model(tmp_path_factory.mktemp("thinker"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    engine = {"max_num_seqs": 4, "reasoning_parser": "deepseek_r1", "speculative_config": ngram}
    with warm("thinker", model=str(folder), engine=engine) as model:
        yield model


def test_thinking_is_turned_off_where_the_template_allows(thinker):
    reference, result = Reference(thinker.source), thinker.generate(QUESTION, labels=LABELS)
    assert result.choices[0].reasoning is None
    prompt = reference.ids_of(QUESTION, enable_thinking=False)
    assert_same_choice(result, reference.label_masses(prompt, LABELS))


def test_a_request_that_asks_for_thinking_is_scored_after_it(thinker):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 6}
    reference, result = Reference(thinker.source), thinker.generate(QUESTION, thinking, labels=LABELS)
    prompt = reference.ids_of(QUESTION)
    thought = reference.greedy(prompt, 6)
    assert result.choices[0].reasoning == reference.tokenizer.decode(thought)
    closed = prompt + thought + reference.plain_ids("</think>")
    assert_same_choice(result, reference.label_masses(closed, LABELS))


def test_jobs_http_and_runs_label_and_score_on_the_packed_path(warm, gateway_url, tmp_path):
    reference, labels = Reference(CHAT), ["blue", "green"]
    prompts = ["Seen from the hill, the sky is", "Seen from the hill, the grass is"]
    harness = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    body = {"model": "plain", "prompt": list(map(reference.ids_of, prompts))} | harness
    line = {
        "custom_id": "1",
        "method": "POST",
        "url": "/v1/completions",
        "body": body | {"prompt": prompts[0]},
    }
    (tmp_path / "lines.jsonl").write_text(json.dumps(line))
    with warm("plain", model=CHAT, engine={"max_model_len": 256, "max_num_seqs": 4}) as plain:
        table, options = pa.table({"prompt": prompts}), {"model": "plain", "task": "generate", "chat": False}
        jobs = [plain.generate(prompt, labels=labels) for prompt in prompts]
        labelled = plain.client.map(table, labels=labels, **options).to_pylist()
        scored = plain.client.map(table, params=harness, **options)["prompt_logprobs"].to_pylist()
        by_http = httpx.post(f"{gateway_url}/v1/completions", json=body, timeout=PATIENCE).json()
        plain.client.run(tmp_path / "lines.jsonl", tmp_path / "answers.jsonl")
        assert plain.worker().engine.packed
    by_line = json.loads((tmp_path / "answers.jsonl").read_text())["response"]["body"]
    for row, ids in enumerate(body["prompt"]):
        for chosen in (jobs[row], GenerateResult(model="plain", choices=[], **labelled[row])):
            assert_same_choice(chosen, reference.label_masses(ids, labels))
        expected = pytest.approx(reference.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
        assert [step["logprob"] for step in json.loads(scored[row])[1:]] == expected
        for reply in [by_http, by_line] if row == 0 else [by_http]:
            assert reply["choices"][row]["logprobs"]["token_logprobs"][1:-1] == expected
