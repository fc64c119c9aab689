"""Which answers of an earlier release count as wrong, where the samples of the fake engine cannot show it."""

import pyarrow as pa
import pydantic
import pytest

from stokehold.bulk.migrations.outputs import fault_of_every_row, faults_of_rows
from stokehold.bulk.sinks.checkpoint import Origin

CUT_LATER = '[{"finish_reason":"stop"},{"finish_reason":"length"}]'
STORED = pa.table(
    {
        "row": [0, 1, 2, 3],
        "truncated": [False, True, False, False],
        "finish_reason": ["stop", "stop", "stop", "length"],
        "choices": pa.array([None, None, CUT_LATER, CUT_LATER], pa.json_()),
    }
)
ALL, SOME = [0, 1, 2, 3], [1, 2]
OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}


class Answer(pydantic.BaseModel):
    a: int


def wrong_rows(settings, answers_version=1, has_validators=False):
    earlier = Origin(settings={"task": "generate"} | settings, answers_version=answers_version)
    if fault_of_every_row(earlier, Origin(settings={}, has_validators=has_validators)):
        return ALL
    masks = [rows for _, rows in faults_of_rows(earlier, STORED)]
    return sorted({row for rows in masks for row in STORED.filter(rows)["row"].to_pylist()})


@pytest.mark.parametrize(
    ("settings", "wrong"),
    [
        ({}, SOME),
        ({"task": "embed"}, []),
        ({"task": "embed", "params.truncation_side": "left"}, [1]),
        ({"audio": True, "params.transcription": {"language": "en"}}, SOME),
        ({"audio": True, "params.transcription": {"timestamps": True}}, ALL),
        ({"audio": True, "template": "Stokehold"}, ALL),
        ({"schema": {"properties": {"a": OPTIONAL, "b": {"default": 1}}}}, SOME),
        ({"schema": {"properties": {"a": {}}, "allOf": [{"properties": {"b": {}}}]}}, ALL),
    ],
)
def test_only_the_corrected_answers_are_wrong(settings, wrong):
    assert wrong_rows(settings) == wrong
    assert wrong_rows(settings, answers_version=2) == []


def test_a_pydantic_models_validators_were_not_applied():
    assert wrong_rows({"schema": Answer.model_json_schema()}, has_validators=True) == ALL
