"""The formats of output, and where they can be stored."""

import json

import duckdb
import fsspec
import pytest

from stokehold import InvalidRequest
from tests.bulk.files import TOO_LONG, column, jsonl, parquet, records, texts

LINE_ENDS = "a\nb\rc\x0bd\x0ce\x1cf\x1dg\x1eh\x85i\u2028j\u2029k"


def test_a_csv_has_a_header_and_a_line_for_each_row_in_order(fleet, tmp_path):
    output = tmp_path / "out.csv"
    fleet.client.run(["é", TOO_LONG, *texts(100)], output, model="m", task="generate", batch_size=3)
    assert output.read_bytes().startswith("\ufeffsource,row,text,error,".encode())
    assert column(output, "text") == [" é", "", *(f" {text}" for text in texts(100))]
    assert duckdb.sql(f"select row from '{output}' where error is not null").fetchall() == [(2,)]


def test_a_csv_that_was_lost_is_written_again_without_the_engine(fleet, tmp_path):
    output = tmp_path / "out.csv"
    fleet.client.run(texts(5), output, model="m", task="embed")
    whole, calls = output.read_bytes(), fleet.engine_calls()
    output.unlink()
    assert fleet.client.run(texts(5), output, model="m", task="embed").resumed == 5
    assert (output.read_bytes(), fleet.engine_calls()) == (whole, calls)


def test_jsonl_survives_a_reader_that_splits_at_any_line_end(fleet, tmp_path):
    rows = [{"text": "a", "x": LINE_ENDS, LINE_ENDS: 1}]
    fleet.client.run(rows, tmp_path / "plain.jsonl", model="m", task="embed", keep=["x", LINE_ENDS])
    [line] = (tmp_path / "plain.jsonl").read_text().splitlines()
    assert json.loads(line).items() >= {"x": LINE_ENDS, LINE_ENDS: 1}.items()
    request = {"custom_id": LINE_ENDS, "url": "/v1/completions", "body": {"prompt": LINE_ENDS, "echo": True}}
    fleet.client.run(jsonl(tmp_path / "a.jsonl", request), tmp_path / "batch.jsonl", model="m")
    [line] = map(json.loads, (tmp_path / "batch.jsonl").read_text().splitlines())
    assert line["custom_id"] == LINE_ENDS
    assert line["response"]["body"]["choices"][0]["text"].startswith(LINE_ENDS)


@pytest.mark.parametrize("task", ["score", "rerank", "pool"])
def test_scores_are_a_column_of_floats(fleet, tmp_path, task):
    documents = ["bees", "rails", "bees hum", ["bees", "hum"], None]
    rows = [{"query": "bees hum", "document": document} for document in documents]
    fleet.client.run(rows, tmp_path / "out", model="m", task=task)
    query = f"select row, score from '{tmp_path}/out/*.parquet' order by score desc nulls last, row"
    assert duckdb.sql(query).fetchall() == [(3, 1.0), (1, 0.5), (2, 0.0), (4, None), (5, None)]


def test_a_kept_column_called_score_keeps_its_name(fleet, tmp_path):
    rows = [{"query": "bees", "document": "bees", "score": 7}]
    fleet.client.run(rows, tmp_path / "out", model="m", task="score", keep="score")
    [row] = records(tmp_path / "out")
    assert (row["score"], row["output_score"]) == (7, 1.0)


@pytest.mark.parametrize("name", ["out", "out.jsonl", "out.csv"])
def test_a_run_reads_from_s3_writes_to_it_and_resumes(fleet, s3, tmp_path, name):
    store = fsspec.filesystem("s3")
    store.put_file(parquet(tmp_path / "a.parquet", text=[*texts(20), TOO_LONG]), f"{s3}/in/a.parquet")
    store.put_file(jsonl(tmp_path / "b.jsonl", {"text": "last"}), f"{s3}/in/more/b.jsonl")

    def run(**options):
        return fleet.client.run(f"{s3}/in", f"{s3}/{name}", model="m", task="generate", **options)

    assert run(limit=7).ok == 7
    calls = fleet.engine_calls()
    summary = run()
    assert (summary.resumed, summary.ok, summary.failed, fleet.engine_calls() - calls) == (7, 21, 1, 14)
    assert run(retry_failed=True).resumed == 21
    store.get(f"{s3}/{name}", str(tmp_path / name), recursive=True)
    assert [text or None for text in column(tmp_path / name, "text")] == [
        *(f" {text}" for text in texts(20)),
        None,
        " last",
    ]
    assert not [path for path in store.find(s3) if path.endswith((".draft", ".segment", "/lock"))]
    store.pipe_file(f"{s3}/in/more/b.jsonl", b'{"text": "lost"}\n')
    with pytest.raises(InvalidRequest, match="has changed"):
        run()
