"""Random tables come back as they were written, and random bytes are read or refused."""

import csv
import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from stokehold import InvalidRequest
from tests.bulk.alone import open_source, read_alone
from tests.bulk.reading import read_rows, save

seeded = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)

PIECES = [
    *',;\t|"\n\r \\\x1f\x85\u2028\ufeff',
    *("\r\n", '""', "text", "prompt", ";text;", "|input|", "NA", "007", "é", "😀", "a", "word"),
]
cells = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=8)


@st.composite
def tables(draw, cells=cells):
    """Each has the columns `id` and `text`, and perhaps `tag`, in any order."""
    texts = draw(st.lists(cells, min_size=1, max_size=12))
    columns = {"id": [f"r{number}" for number in range(len(texts))], "text": texts}
    if draw(st.booleans()):
        columns["tag"] = [draw(cells) for _ in texts]
    return {name: columns[name] for name in draw(st.permutations(list(columns)))}


def records(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def with_csv(table, path, delimiter=",", encoding="utf-8", **options):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter, **options).writerows(
            [table, *zip(*table.values(), strict=True)]
        )


def with_json(table, path):
    save(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records(table)))


def with_pandas(table, path, **options):
    pd.DataFrame(table).to_csv(path, index=False, lineterminator="\r\n", **options)


def with_arrow(table, path, delimiter=","):
    pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(delimiter=delimiter))


WRITERS = {
    "stdlib.csv": with_csv,
    "stdlib-semicolons.csv": lambda table, path: with_csv(table, path, ";", "utf-8-sig"),
    "stdlib-quoted.tsv": lambda table, path: with_csv(table, path, "\t", quoting=csv.QUOTE_ALL),
    "stdlib.jsonl": with_json,
    "pandas.csv.gz": with_pandas,
    "pandas-bars.csv.zip": lambda table, path: with_pandas(table, path, sep="|"),
    "pandas.jsonl": lambda table, path: pd.DataFrame(table).to_json(path, orient="records", lines=True),
    "pandas.parquet": lambda table, path: pd.DataFrame(table).to_parquet(path),
    "arrow.csv": with_arrow,
    "arrow.tsv": lambda table, path: with_arrow(table, path, "\t"),
    "arrow.parquet": lambda table, path: pq.write_table(pa.table(table), path, row_group_size=5),
}


def assert_same(rows, table):
    assert [row["row"] for row in rows] == list(range(1, len(table["id"]) + 1))
    assert [row.get("input", "") for row in rows] == table["text"]
    assert {name: [row[name] for row in rows] for name in table} == table


@pytest.mark.parametrize("name", WRITERS)
@seeded
@given(table=tables())
def test_a_table_is_read_as_it_was_written(tmp_path, name, table):
    WRITERS[name](table, tmp_path / name)
    assert_same(read_rows(tmp_path / name, keep=list(table)), table)


@seeded
@given(texts=st.lists(cells.filter(str.strip), min_size=1, max_size=12))
def test_a_table_of_one_column_is_read_as_it_was_written(tmp_path, texts):
    with_csv({"text": texts}, tmp_path / "a.csv")
    assert [row.get("input") for row in read_rows(tmp_path / "a.csv")] == texts


@settings(seeded, max_examples=100)
@given(table=tables(cells.filter(lambda cell: not ("\t" in cell and re.search("[\r\n]", cell)))))
def test_a_tsv_quoted_only_where_it_must_be_is_read_as_it_was_written(tmp_path, table):
    with_csv(table, tmp_path / "a.tsv", "\t")
    assert_same(read_rows(tmp_path / "a.tsv", keep=list(table)), table)


SPEECH = ['"Hi" she said', '"Never, she said', 'a pipe of 12"', "plain", "a; text; b", 'say "no" now', ""]


@seeded
@given(table=tables(st.sampled_from(SPEECH)))
def test_a_tsv_joined_with_tabs_is_read_as_it_was_written(tmp_path, table):
    lines = ["\t".join(row) for row in [table, *zip(*table.values(), strict=True)]]
    assert_same(read_rows(save(tmp_path / "a.tsv", "\n".join(lines)), keep=list(table)), table)


@seeded
@given(values=st.lists(st.integers(-(2**80), 2**80) | st.floats(allow_nan=False) | st.booleans(), min_size=1))
def test_json_numbers_are_read_exactly(tmp_path, values):
    with_json({"value": values}, tmp_path / "a.jsonl")
    assert [row["input"] for row in read_rows(tmp_path / "a.jsonl", template="{value}")] == list(
        map(str, values)
    )


noise = st.sampled_from([piece.encode() for piece in [*PIECES, *"{}[]:\0"]]) | st.binary(max_size=3)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@settings(seeded, max_examples=300)
@given(
    header=st.sampled_from([b"text", b"id,text", b"id\ttext", b"id, text"]),
    lines=st.lists(st.lists(noise, max_size=6).map(b"".join), max_size=6),
)
def test_no_line_of_a_fuzzed_table_goes_missing(tmp_path, name, header, lines):
    """Each line has a mark, which must turn up in the cells. A failed row stands for its own lines."""
    lines = [b"<%d>" % n + re.sub(rb"[\r\n<]", b"", line) for n, line in enumerate(lines)]
    saved = b"\n".join([header, *lines])
    try:
        source = open_source(save(tmp_path / name, saved))
        columns = source.columns[name]
        batches = [batch.cells for batch in source.batches(columns)]
    except InvalidRequest as refusal:
        assert re.search(rf"{name}: .*(quote|name the delimiter|not UTF-8)", str(refusal))
        assert b'"' in saved or b"\0" in saved[:8] or "delimiter" in str(refusal)
        return
    if "text" not in columns:  # the header was taken for a title, so a run is refused for want of its column
        assert "the header is on line" in source.notes()[0]
        return
    marks = ""
    for cells in batches:
        for index, row in enumerate(cells.data.to_pylist()):
            marks += "x" if index in cells.unreadable else "".join(re.findall(r"<\d+>", str(row)))
    # Only a quote can join the lines after it to a row that has failed.
    may_be_joined = ["x" in marks and b'"' in b"".join(lines[:n]) for n in range(len(lines))]
    patterns = [f"(<{n}>|x){'?' if joined else ''}" for n, joined in enumerate(may_be_joined)]
    assert re.fullmatch("".join(patterns), marks)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@settings(seeded, max_examples=100)
@given(body=st.lists(noise))
def test_each_line_of_a_fuzzed_file_is_one_row(tmp_path, name, body):
    saved = b'{"text": "a"}\n' + b"".join(body)
    lines = [line for line in saved.splitlines() if line.decode(errors="replace").strip()]
    assert len(read_rows(save(tmp_path / name, saved))) == len(lines)


@pytest.mark.parametrize("name", ["pandas.csv.gz", "pandas-bars.csv.zip", "arrow.parquet"])
@settings(seeded, max_examples=100)
@given(edits=st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_in_our_words(tmp_path, name, edits):
    path = tmp_path / name
    WRITERS[name]({"id": ["1", "2"], "text": ["a", "b"]}, path)
    saved = bytearray(path.read_bytes())
    for offset, byte in edits:
        saved[offset % len(saved)] = byte
    try:
        texts = read_alone(save(path, saved))
    except InvalidRequest as refusal:
        assert name in str(refusal)
    else:  # a Parquet file need not have checksums
        assert len(texts) == 2 if name.endswith("parquet") else texts == ["a", "b"]


@pytest.mark.parametrize("texts", [["a", "b"], [[1], [2]]])
def test_no_byte_of_a_parquet_footer_can_crash_the_run(tmp_path, texts):
    path, refusals = tmp_path / "a.parquet", []
    pq.write_table(pa.table({"id": ["1", "2"], "text": texts}), path, store_schema=False)
    saved = path.read_bytes()
    for at in range(len(saved) - pq.read_metadata(path).serialized_size - 8, len(saved)):
        try:
            read_alone(save(path, saved[:at] + b"\0" + saved[at + 1 :]))
        except InvalidRequest as refusal:
            refusals.append(str(refusal))
    assert any("histogram size mismatch" in refusal for refusal in refusals)
