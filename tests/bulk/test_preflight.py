"""What is refused before a model loads, when only the model can tell its task."""

from types import SimpleNamespace

import pytest

from stokehold import InvalidRequest
from stokehold.bulk.builder import sink_for
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preflight import check_run

MODELS = {"m": SimpleNamespace(name="m", source="m", allow_extra=())}
FIRST = {"model": "m", "column": "text"}


@pytest.fixture
def check(tmp_path):
    def check(row, **given):
        options = RunOptions.of(given)
        return check_run([row], sink_for(tmp_path / "out", options), options, MODELS)["m"]

    return check


@pytest.mark.parametrize("names", ["text", "messages", "data", "query document"])
def test_the_usual_columns_of_any_task_will_do(check, names):
    assert check(dict.fromkeys(names.split(), "some words"), model="m").prompt_tokens


def test_a_column_that_no_task_reads_is_refused(check):
    with pytest.raises(InvalidRequest, match="no column is called"):
        check({"body": "a"}, model="m")


def test_a_step_may_read_what_an_unknown_task_would_add(check):
    later = {"model": "m", "when": "first_score > 0.5", "template": "{first_label}"}
    assert check({"text": "a"}, steps={"first": FIRST, "later": later}).prompt_tokens
    with pytest.raises(InvalidRequest, match=r"step later: .*first_label"):
        check({"text": "a"}, steps={"first": FIRST | {"max_tokens": 5}, "later": later})
