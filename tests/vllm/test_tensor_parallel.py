"""One model split between two ranks, on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.supervisor.processes import descendants, is_gone
from tests.vllm.kills import assert_kill_9_loses_no_job_and_leaves_no_descendant, worker_of

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = "distilbert/distilgpt2"  # its twelve heads can be halved
ENGINE = {"tensor_parallel_size": 2, "dtype": "float32", "max_model_len": 128, "max_num_seqs": 8}
PROMPTS = ("The capital of France is", "Once upon a time, there was", "def add(a, b):")
TOKENS = 16


def as_transformers_answers(prompt):
    tokenizer, network = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    given = tokenizer(prompt, return_tensors="pt")
    with torch.no_grad():
        written = network.generate(**given, max_new_tokens=TOKENS, do_sample=False)
    return tokenizer.decode(written[0, given.input_ids.shape[1] :])


def ranks_of(model):
    return [process for process in worker_of(model).children(recursive=True) if "Worker" in process.name()]


def test_two_ranks_answer_as_transformers_does_outlast_a_killed_rank_and_leave_no_process(warm):
    with warm("halved", model=MODEL, engine=ENGINE) as model:
        for prompt in PROMPTS:
            answer = model.generate(prompt, max_tokens=TOKENS, temperature=0)
            assert answer.text == as_transformers_answers(prompt)

        _, second = ranks_of(model)
        assert_kill_9_loses_no_job_and_leaves_no_descendant(
            model, second, "1, 2, 3, 4, 5, 6,", {"max_tokens": 48}
        )

        assert len(ranks_of(model)) == 2 and model.worker().restarts == 1
        processes = descendants(model.supervisor)
    assert [process for process in processes if not is_gone(process)] == []
