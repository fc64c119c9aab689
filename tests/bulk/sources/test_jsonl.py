import json
import math

import pytest

from tests.bulk.files import jsonl
from tests.bulk.reading import read_rows, read_texts, save


def test_nan_in_a_column_that_is_not_used_does_not_matter(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", {"text": "a", "score": math.nan, "range": [-math.inf, math.inf]})
    assert read_texts(source) == ["a"]


@pytest.mark.parametrize("options", [{}, {"template": "passage: {text}"}])
def test_nan_for_a_text_is_a_missing_text(tmp_path, options):
    source = jsonl(tmp_path / "a.jsonl", {"text": math.nan})
    assert read_texts(source, **options) == ["line 1: text is missing or null"]


@pytest.mark.parametrize(
    "bad", [{"data": {"x": [1.5, math.nan]}}, {"data": {"x": 1}, "pooling_params": {"dimensions": math.inf}}]
)
def test_nan_inside_what_is_sent_fails_its_row(tmp_path, bad):
    source = jsonl(tmp_path / "a.jsonl", bad, {"data": {"x": [1.5, None]}})
    error = "line 1: the row holds NaN or infinity, which JSON cannot carry"
    assert read_texts(source, task="pool") == [error, {"x": [1.5, None]}]


def test_values_are_read_exactly(tmp_path):
    ids = [2**64, 2**64 + 1, -(10**30), 1.5, True, 1, "a\r\nb"]
    source = jsonl(tmp_path / "a.jsonl", *({"id": id} for id in ids))
    assert read_texts(source, template="{id}") == list(map(str, ids))


def test_only_cr_and_lf_end_a_line(tmp_path):
    text = "a\u2028b\u2029c\x85d"
    assert read_texts(save(tmp_path / "a.jsonl", json.dumps({"text": text}, ensure_ascii=False))) == [text]
    assert read_texts(save(tmp_path / "a.txt", text)) == [text]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 100_000 + "]" * 100_000, "recursion limit"),
        ("1" * 100_000, "number out of range"),
        ("[" + "[]," * 2**22 + "[]]", "over the limit of 4,194,304 commas and brackets"),
    ],
    ids=["deep", "long", "wide"],
)
def test_a_line_that_would_be_costly_to_parse_fails_alone(tmp_path, value, cause):
    bad, good = read_rows(jsonl(tmp_path / "a.jsonl", f'{{"text": "a", "x": {value}}}', {"text": "b"}))
    assert cause in bad["error"]
    assert good["input"] == "b"


@pytest.mark.parametrize(
    ("line", "key"),
    [('{"text": "a", "text": "b"}', "text"), ('{"text": "a", "meta": {"id": 1, "\\u0069d": 2}}', "id")],
)
def test_a_key_that_is_given_twice_fails_its_row(tmp_path, line, key):
    bad, good = read_rows(jsonl(tmp_path / "a.jsonl", line, {"text": "c", "meta": {"text": "d"}}))
    assert bad["error"].startswith("line 1: ") and f'duplicate key "{key}"' in bad["error"]
    assert good["input"] == "c"
