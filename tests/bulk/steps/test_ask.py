"""Several questions for each row. The fake engine answers with its prompt."""

import json

import pandas as pd
import pytest

from stokehold import InvalidRequest
from tests.bulk.command import command
from tests.bulk.files import TOO_LONG, column, jsonl, parquet, records
from tests.bulk.reading import open_input, rows_of
from tests.bulk.steps.test_chunking import words

GENERATE = {"model": "m", "task": "generate"}
ASK = {"who": "{text} Who?", "why": "{text} Why, {name}?"}
DOCUMENTS = ["a" * 200, "b" * 200]


@pytest.mark.parametrize("name", ["out", "out.jsonl", "out.csv"])
def test_each_question_has_a_column_and_each_row_stays_one(fleet, tmp_path, name):
    source = parquet(
        tmp_path / "a.parquet", text=[f"t{n}" for n in range(41)], name=list(map(str, range(41)))
    )
    summary = fleet.client.run(source, tmp_path / name, ask=ASK, keep="text", **GENERATE)
    assert (summary.rows, summary.ok, summary.prompt_tokens, summary.notes) == (41, 41, 41 * 5, [])
    rows = records(tmp_path / name)
    assert [(row["text"], row["who"], row["why"]) for row in rows] == [
        (f"t{n}", f" t{n} Who?", f" t{n} Why, {n}?") for n in range(41)
    ]
    assert {(int(row["prompt_tokens"]), int(row["completion_tokens"])) for row in rows} == {(5, 5)}


def test_a_question_that_fails_fails_its_row_and_the_other_answers_stay(fleet, tmp_path):
    source = jsonl(
        tmp_path / "a.jsonl",
        {"text": "a", "name": "b", "sampling_params": {"max_tokens": 1, "n": 2}},
        {"text": "a", "name": TOO_LONG},
        "not JSON",
        {"name": "b"},
        {"text": "c", "name": "d"},
    )
    summary = fleet.client.run(source, tmp_path / "out.jsonl", ask=ASK, **GENERATE)
    short, long, broken, missing, last = records(tmp_path / "out.jsonl")
    assert (summary.ok, summary.failed) == (2, 3)
    assert (short["who"], short["why"], short["finish_reason"]) == (" a", " a", "length")
    assert {name: len(choices) for name, choices in short["choices"].items()} == {"who": 2, "why": 2}
    assert (long["who"], long["why"]) == (" a Who?", None) and long["error"].startswith("why: ")
    assert "line 3" in broken["error"] and "line 4: text is missing" in missing["error"]
    assert (last["why"], last["error"], last["choices"]) == (" c Why, d?", None, None)
    cut = {"retry_failed": True, "truncate_prompt_tokens": -1, "ask": ASK}
    fleet.client.run(source, tmp_path / "out.jsonl", **cut, **GENERATE)
    assert column(tmp_path / "out.jsonl", "truncated") == [False, True, False, False, False]


@pytest.mark.parametrize("update", [False, True])
def test_a_null_spoils_only_the_questions_that_use_it(fleet, tmp_path, update):
    cut = {"max_tokens": 1, "truncate_prompt_tokens": 1}
    source = jsonl(
        tmp_path / "a.jsonl",
        {"text": "a", "name": None},
        {"text": "b", "name": "c", "sampling_params": cut},
        {"text": TOO_LONG, "name": "d"},
        {"text": "e", "name": "f"},
    )
    ask = {"why": "{name} Why?", "who": "{text} Who?"}
    fleet.client.run(source, tmp_path / "out", ask=ask, update=update, batch_size=10, **GENERATE)
    null, short, long, whole = rows = records(tmp_path / "out")
    assert (null["why"], null["who"], null["prompt_tokens"]) == (None, " a Who?", 2)
    assert null["error"] == "why: not asked, since name is missing or null"
    assert ([row["truncated"] for row in rows], short["completion_tokens"]) == (
        [False, True, False, False],
        2,
    )
    assert (long["why"], long["who"], long["error"][:4]) == (" d Why?", None, "who:")
    assert (whole["why"], whole["who"], whole["error"]) == (" f Why?", " e Who?", None)


def test_questions_that_could_not_be_asked_do_not_stop_the_run(fleet, tmp_path):
    rows = [{"text": "a", "name": None}] * 5
    assert fleet.client.run(rows, tmp_path / "out", ask=ASK, stop_after_failures=2, **GENERATE).failed == 5
    assert column(tmp_path / "out", "who") == [" a Who?"] * 5


def test_labels_and_schemas_apply_to_every_question(fleet, tmp_path):
    rows, ask = [{"a": "yes", "b": "no"}, {"a": "no", "b": "maybe"}], {"first": "{a}", "second": "{b}"}
    fleet.client.run(rows, tmp_path / "labels", ask=ask, labels="yes,no", **GENERATE)
    sure, unsure = records(tmp_path / "labels")
    assert (sure["first"], sure["second"], unsure["first"]) == ("yes", "no", "no")
    assert sure["second_probs"]["no"] > 0.9 and unsure["second_coverage"] < 0.1 < unsure["first_coverage"]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    fleet.client.run(
        [{"a": '{"n":1}', "b": '{"n":2}'}], tmp_path / "typed", ask=ask, schema=schema, **GENERATE
    )
    [row] = records(tmp_path / "typed")
    assert (json.loads(row["first"]), row["first_n"], row["second_n"]) == ({"n": 1}, 1, 2)


def test_map_adds_the_columns_to_a_frame(fleet):
    frame = pd.DataFrame({"text": ["a", "b"], "name": ["c", "d"], "who": [1, 2]}, index=[7, 3])
    answered = fleet.client.map(frame, ask=ASK, **GENERATE)
    assert answered.loc[3, ["text", "input_who", "who", "why"]].tolist() == ["b", 2, " b Who?", " b Why, d?"]


def test_other_questions_refuse_a_resume_and_never_take_old_answers_in_an_update(fleet, tmp_path):
    source, output = parquet(tmp_path / "a.parquet", text=["a"], name=["b"]), tmp_path / "out"
    fleet.client.run(source, output, ask=ASK, **GENERATE)
    parquet(source, text=["new", "a"], name=["c", "b"])
    assert fleet.client.run(source, output, ask=ASK, update=True, **GENERATE).resumed == 1
    assert column(output, "why") == [" new Why, c?", " a Why, b?"]
    swapped = {"why": ASK["who"], "who": ASK["why"]}
    with pytest.raises(InvalidRequest, match="ask was"):
        fleet.client.run(source, output, ask=swapped, **GENERATE)
    assert fleet.client.run(source, output, ask=swapped, update=True, **GENERATE).resumed == 0
    assert column(output, "why") == [" new Who?", " a Who?"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ask": ["{text} Who?"]}, "NAME=TEMPLATE"),
        ({"ask": ["{text} Is 1=1?"]}, "is not a name"),
        ({"ask": ["a={text}", "a={text}?"]}, "two questions are called 'a'"),
        ({"ask": {"a": "{text}", "A": "{text}?"}}, "two columns called 'a'"),
        ({"ask": {"error": "{text}"}}, "two columns called 'error'"),
        ({"ask": {"a": ""}}, "a has no template"),
        ({"ask": {"a": "Who?"}}, "ask a: template: it names no column"),
        ({"ask": {"a": "{txet}"}}, "txet"),
        ({"ask": {"a": "{text}"}, "template": "{text}"}, "ask excludes"),
        ({"ask": {"a": "{text}"}, "task": "embed"}, "ask needs task generate"),
        ({"ask": {f"q{n}": "{text}" for n in range(101)}}, "100 questions at most"),
    ],
)
def test_wrong_questions_are_refused(fleet, tmp_path, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        fleet.client.run(["a"], tmp_path / "out", **GENERATE | options)


@pytest.mark.parametrize(
    ("options", "documents", "warns"),
    [
        ({"ask": {"a": "Who? {text}", "b": "Why? {text}"}}, DOCUMENTS, True),
        ({"ask": {"a": "Read: {text} Who?", "b": "Read: {text} Why?"}}, DOCUMENTS, False),
        ({"template": "{question} {text}"}, DOCUMENTS * 2, True),
        ({"template": "{text} {question}"}, DOCUMENTS * 2, False),
        ({"template": "{question} {text}"}, DOCUMENTS, False),
        ({"template": "Summarise: {text}"}, DOCUMENTS * 2, False),
    ],
)
def test_the_summary_says_when_a_question_comes_before_its_document(
    fleet, tmp_path, options, documents, warns
):
    rows = [{"text": text, "question": f"q{number}"} for number, text in enumerate(documents)]
    notes = fleet.client.run(rows, tmp_path / "out", **options, **GENERATE).notes
    assert ["put {text} first" in note for note in notes] == [True] * warns


def test_the_command_takes_several_questions_and_tells_of_the_cache(fleet, tmp_path):
    source, output = parquet(tmp_path / "a.parquet", text=DOCUMENTS), tmp_path / "out.jsonl"
    with command(
        fleet.url, source, "-o", output, "--ask", "a=1=1? {text}", "--ask", "b=Why? {text}"
    ) as process:
        said, notes = process.communicate()
    assert "0 of 8 prompt tokens came from the cache" in said
    assert "question before the document" in notes
    assert column(output, "a") == [f" 1=1? {text}" for text in DOCUMENTS]


def test_chunks_leave_room_for_the_longest_question(tmp_path):
    source, ask = jsonl(tmp_path / "a.jsonl", {"text": "a b c d e f"}), {"x": "{text} ?", "y": "{text} 1 2 3"}
    rows = rows_of(open_input(source, room=words(room=5), task="generate", ask=ask, chunk_tokens=100))
    assert [row["input"] for row in rows] == [[f"{c} ?", f"{c} 1 2 3"] for c in ("a b", "c d", "e f")]
