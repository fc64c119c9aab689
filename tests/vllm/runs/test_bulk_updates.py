"""A real model's cut answers and refusals, as a run's output meets them."""

import pytest

from stokehold import JobFailed
from tests.bulk.files import column, records

pytestmark = pytest.mark.vllm

ROWS = ["One, two, three,", "The capital of France is", "Once upon a time, there"]


def test_a_larger_limit_runs_only_the_cut_answers_and_a_refused_one_costs_none(chat, tmp_path):
    def run(name, **options):
        given = {"model": chat.name, "task": "generate", "chat": False, "temperature": 0, "stop": [".", ","]}
        return chat.client.run(ROWS, tmp_path / name, **given, **options)

    first = run("out", max_tokens=3)
    before = records(tmp_path / "out")
    assert 0 < first.cut == column(tmp_path / "out", "finish_reason").count("length") < len(ROWS)
    for wrong in (
        {"max_tokens": 3, "logprobs": 500, "update": True},
        {"max_tokens": 5000, "retry_failed": True},
    ):
        with pytest.raises(JobFailed, match="stays as it was"):
            run("out", **wrong)
    assert records(tmp_path / "out") == before
    assert run("out", max_tokens=12, retry_failed=True).resumed == len(ROWS) - first.cut
    run("fresh", max_tokens=12)
    assert (
        column(tmp_path / "out", "text")
        == column(tmp_path / "fresh", "text")
        != [row["text"] for row in before]
    )
