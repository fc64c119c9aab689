"""What templates and system messages make of a row."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stokehold import InvalidRequest
from stokehold.bulk.batch import NOT_ASKED
from stokehold.bulk.cells import BATCH_ROWS
from stokehold.bulk.sending.prefixes import sort_keys
from tests.bulk.files import jsonl, parquet
from tests.bulk.reading import open_input, read_texts, rows_of, save
from tests.bulk.steps.test_chunking import words

GENERATE = {"model": "m", "task": "generate"}


def filled(template, data):
    """Each row's prompt, or why it has none."""
    return read_texts(data, template=template)


@pytest.mark.parametrize(
    ("table", "text"),
    [
        (pd.DataFrame({"x": np.float32([0.1])}), "0.1"),
        (pd.DataFrame({"x": pd.array([0.1], "Float32")}), "0.1"),
        (pd.DataFrame({"x": pd.Categorical(np.float32([0.1]))}), "0.1"),
        (pd.DataFrame({"x": np.float16([0.1])}), "0.1"),
        (pl.DataFrame({"x": np.float32([[0.1, 2]])}), "[0.1, 2.0]"),
        (pa.table({"x": pa.array([{"a": 0.1}], pa.struct({"a": pa.float32()}))}), "{'a': 0.1}"),
        (pa.table({"x": [0.1 + 0.2]}), "0.30000000000000004"),
        (pa.table({"x": pa.array([0], pa.decimal128(10, 8))}), "0.00000000"),
        (pd.DataFrame({"x": pd.period_range("2024-01", periods=1, freq="M")}), "2024-01"),
        ([{"x": np.float32(0.1)}], "0.1"),
    ],
)
def test_a_value_in_a_template_reads_as_its_user_sees_it(table, text):
    assert filled("is {x}", table) == [f"is {text}"]


@pytest.mark.parametrize(
    "null", [pd.NaT, pd.NA, np.float32("nan"), np.datetime64("NaT", "s"), Decimal("NaN")]
)
def test_each_librarys_null_is_a_null(null):
    assert filled("is {x}", [{"x": null}]) == ["x is missing or null"]


def system_messages(data, system, **options):
    inputs = read_texts(data, system=system, **GENERATE | options)
    return [input if isinstance(input, str) else input[0]["content"] for input in inputs]


@pytest.mark.parametrize(
    ("system", "sent"),
    [
        ("You are a {persona}", "You are a pirate"),
        ("{Persona}, a {persona}", "pirate, a pirate"),
        ('Answer {"as": {persona}}', 'Answer {"as": pirate}'),
        ('{persona}: {"a": 1} {other} {} {{persona}} }{', 'pirate: {"a": 1} {other} {} {{persona}} }{'),
        ("{braces} {persona}", "{persona} pirate"),
    ],
)
def test_a_system_message_takes_columns_and_keeps_its_other_braces(tmp_path, system, sent):
    source = parquet(tmp_path / "a.parquet", text=["Hi"], persona=["pirate"], braces=["{persona}"])
    assert system_messages(source, system) == [sent]


def test_a_null_in_a_system_message_fails_its_row(tmp_path):
    source = parquet(tmp_path / "a.parquet", text=["Hi", "Hi"], persona=[None, 7])
    assert system_messages(source, "Be {persona}") == ["persona is missing or null", "Be 7"]


def test_a_key_that_only_late_rows_have_is_not_left_in_a_system_message_unnoticed(tmp_path):
    rows = [{"text": "Hi"}] * 2 * BATCH_ROWS + [{"text": "Hi", "persona": "pirate"}, {"text": "Hi"}]
    *_, late, without = system_messages(jsonl(tmp_path / "a.jsonl", *rows), "Be {persona}")
    assert "names persona, which the first rows lack" in late and without == "Be {persona}"


def test_a_file_that_lacks_the_system_messages_column_is_refused(tmp_path):
    save(tmp_path / "a.csv", "text,persona\nHi,pirate\n")
    save(tmp_path / "b.csv", "text\nHi\n")
    with pytest.raises(InvalidRequest, match=r"b\.csv: .*persona"):
        system_messages(tmp_path, "Be {persona}")


def test_a_system_message_takes_a_partitions_column(tmp_path):
    parquet(tmp_path / "lang=French" / "a.parquet", text=["Hi"])
    assert system_messages(tmp_path, "Answer in {lang}") == ["Answer in French"]


def test_a_value_that_is_not_text_spoils_only_the_questions_that_use_it(tmp_path):
    source = parquet(tmp_path / "a.parquet", text=["Hi"], name=[b"\xff"])
    [[asked, not_asked]] = read_texts(source, ask={"a": "{text}?", "b": "{name}?"}, **GENERATE)
    assert asked == "Hi?" and "not UTF-8" in not_asked[NOT_ASKED]


def test_every_question_has_the_rows_system_message(tmp_path):
    source = parquet(tmp_path / "a.parquet", text=["Hi"], persona=["pirate"])
    ask = {"a": "{text}?", "b": "{text}!"}
    [chats] = read_texts(source, system="{persona}", ask=ask, **GENERATE)
    assert [[message["content"] for message in chat] for chat in chats] == [
        ["pirate", "Hi?"],
        ["pirate", "Hi!"],
    ]


def test_chunks_leave_room_for_the_rows_system_message(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", {"text": "a b c d", "persona": "very old pirate "})
    input = open_input(source, room=words(room=5), system="{persona}", chunk_tokens=100, **GENERATE)
    assert [row["input"][1]["content"] for row in rows_of(input)] == ["a b", "c d"]


def test_rows_are_sorted_by_their_filled_system_messages(tmp_path):
    rows = [{"text": f"q{number}", "persona": letter * 300} for number, letter in enumerate("aba")]
    [prepared] = open_input(jsonl(tmp_path / "a.jsonl", *rows), system="{persona}", **GENERATE).left_to_do()
    first, second, third = sort_keys(prepared)
    assert first == third != second


def test_an_update_runs_the_rows_whose_system_message_has_changed(fleet, tmp_path):
    for personas in ("ab", "ac"):
        source = parquet(tmp_path / "a.parquet", text=["Hi", "Hi"], persona=list(personas))
        summary = fleet.client.run(source, tmp_path / "out", system="{persona}", update=True, **GENERATE)
    assert (summary.ok, summary.resumed) == (2, 1)
