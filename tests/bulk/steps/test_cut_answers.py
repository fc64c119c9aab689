"""Answers that max_tokens cut are counted, and run again alone."""

import pytest

from stokehold import InvalidRequest, JobFailed
from stokehold.testing import MemoryFleet
from tests.bulk.files import column, records

ROWS = ["a END", "a b c END", "b END", "a b c d e f g END"]
OPTIONS = {"model": "m", "task": "generate", "stop": " END"}


@pytest.mark.parametrize("option", ["retry_failed", "update"])
def test_only_the_cut_answers_run_again_with_a_larger_limit(fleet, output, option):
    assert [fleet.client.run(ROWS, output, **OPTIONS, max_tokens=2).cut for _ in "12"] == [2, 2]
    for limit, sent, cut in ((5, 2, 1), (9, 1, 0)):
        calls = fleet.engine_calls()
        summary = fleet.client.run(ROWS, output, **OPTIONS, max_tokens=limit, **{option: True})
        assert (fleet.engine_calls() - calls, summary.cut, summary.ok, summary.removed) == (sent, cut, 4, 0)
    assert column(output, "text") == [f" {row.removesuffix(' END')}" for row in ROWS]
    assert fleet.client.run(ROWS, output, **OPTIONS, max_tokens=9).resumed == 4


@pytest.mark.parametrize(
    ("rows", "change"),
    [(ROWS, {"max_tokens": 1}), (ROWS, {"seed": 1}), (ROWS[1:], {}), (ROWS, {"keep": "text"})],
)
def test_a_retry_changes_nothing_but_the_limit(fleet, tmp_path, rows, change):
    fleet.client.run(ROWS, tmp_path / "out", **OPTIONS, max_tokens=2)
    before = records(tmp_path / "out")
    with pytest.raises(InvalidRequest, match="add --update"):
        fleet.client.run(rows, tmp_path / "out", **OPTIONS | {"max_tokens": 5} | change, retry_failed=True)
    assert records(tmp_path / "out") == before


def test_cut_answers_stay_if_the_longer_ones_fail(fleet, tmp_path):
    rows = [*ROWS, "a b c FAIL"]
    with MemoryFleet("m") as never_failing:
        never_failing.client.run(rows, tmp_path / "out", **OPTIONS, max_tokens=2)
    before = records(tmp_path / "out")
    with pytest.raises(JobFailed, match="stays as it was"):
        fleet.client.run(rows, tmp_path / "out", **OPTIONS, max_tokens=9, retry_failed=True)
    assert records(tmp_path / "out") == before


def test_a_kept_column_is_not_counted(fleet, tmp_path):
    rows = [{"text": "a", "finish_reason": "length"}]
    assert fleet.client.run(rows, tmp_path / "out", model="m", task="embed", keep="finish_reason").cut == 0
