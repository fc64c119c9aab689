"""A run never makes a good output worse."""

import json
import shutil

import duckdb
import pandas
import polars
import pytest

from stokehold import InvalidRequest, JobFailed
from stokehold.bulk.places import Location
from tests.bulk.files import TOO_LONG, column, jsonl, records, texts

GREEDY = {"model": "m", "task": "generate", "temperature": 0}


@pytest.fixture
def run(fleet):
    return lambda rows, output, **options: fleet.client.run(rows, output, **GREEDY | options)


def test_a_parameter_that_the_engine_refuses_stops_an_update(run, output):
    run(texts(5), output)
    before = records(output)
    with pytest.raises(
        JobFailed, match=r"stays as it was.* 0 answers of 5, and 5 errors, such as: .*logprobs"
    ):
        run(texts(5), output, logprobs=99, update=True, stop_after_failures=0)
    assert (records(output), run(texts(5), output).resumed) == (before, 5)


def test_an_empty_input_stops_an_update(run, tmp_path, output):
    run(jsonl(tmp_path / "a.jsonl", {"text": "a"}), output)
    with pytest.raises(InvalidRequest, match="stays as it was"):
        run(jsonl(tmp_path / "a.jsonl"), output, update=True)
    assert column(output, "text") == [" a"]


def test_other_settings_cost_no_answer_unless_the_user_agrees(run, tmp_path):
    rows, output = ["a", "b", "c", TOO_LONG], tmp_path / "out"
    run(rows, output, truncate_prompt_tokens=-1)
    with pytest.raises(JobFailed, match=r"(?s)3 answers of 4.*add --stop-after-failures 0"):
        run(rows, output, update=True)
    assert column(output, "error") == [None] * 4
    assert run(rows, output, update=True, stop_after_failures=0).resumed == 3


def test_a_few_edited_rows_may_fail_but_not_most_and_the_rows_that_left_are_counted(run, tmp_path):
    run(texts(6), tmp_path / "out")
    with pytest.raises(JobFailed, match="1 answers of 6"):
        run([*texts(1), *(f"FAIL {n}" for n in range(5))], tmp_path / "out", update=True)
    summary = run([*texts(4), "FAIL"], tmp_path / "out", update=True)
    assert (summary.ok, summary.failed, summary.removed) == (4, 1, 2)


def test_a_carried_row_does_not_keep_an_update_going_while_the_rest_fail_alike(fleet, run, tmp_path):
    run(["a"], tmp_path / "out")
    rows = ["a", *(f"{TOO_LONG} {number}" for number in range(2000))]
    with pytest.raises(JobFailed, match=r"the first \d+ rows all failed alike"):
        run(rows, tmp_path / "out", update=True, stop_after_failures=20)
    assert column(tmp_path / "out", "text") == [" a"]


def test_an_output_is_finished_only_when_it_has_every_row(run, tmp_path):
    output, success = tmp_path / "out", tmp_path / "out" / "_SUCCESS"
    for limit, is_finished in ((10, False), (39, False), (40, True), (None, True)):
        assert (run(texts(40), output, limit=limit).complete, success.exists()) == (is_finished, is_finished)
    with pytest.raises(InvalidRequest, match="has changed"):
        run(iter(["other"]), output)
    assert success.exists()


def rows_by_each_library(output, cache):
    import datasets

    kind = output.suffix.removeprefix(".").replace("jsonl", "json") or "parquet"
    files = {"data_dir" if kind == "parquet" else "data_files": str(output)}
    return [
        getattr(pandas, f"read_{kind}")(output, **({"lines": True} if kind == "json" else {}))["row"],
        getattr(polars, f"read_{kind.replace('json', 'ndjson')}")(output)["row"],
        duckdb.sql(f"from read_{kind}('{output}')").df()["row"],
        datasets.load_dataset(kind, **files, cache_dir=str(cache))["train"]["row"],
    ]


def test_an_output_opens_by_its_plain_path_even_after_an_update_has_stopped(
    run, tmp_path, output, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it would count the use at the hub
    for limit in (1, None):
        run(texts(3), output, limit=limit)
    with pytest.raises(JobFailed):
        run(texts(3), output, logprobs=99, update=True)
    assert [sorted(rows) for rows in rows_by_each_library(output, tmp_path / "cache")] == [[1, 2, 3]] * 4


def test_a_folder_that_was_moved_alone_says_what_it_was_made_from(run, tmp_path):
    source, output = jsonl(tmp_path / "a.jsonl", {"text": "a"}, {"text": "b"}), tmp_path / "out"
    run(source, tmp_path / "old", limit=1, max_tokens=3)
    run(source, output)
    shutil.rmtree(output)
    (tmp_path / "old").rename(output)  # now beside the checkpoint of another output
    with pytest.raises(InvalidRequest, match="max_tokens was 3"):
        run(source, output)
    with pytest.raises(InvalidRequest, match=r"row 1 of a\.jsonl is not what it was"):
        run(jsonl(source, {"text": "x"}, {"text": "b"}), output, max_tokens=3)
    assert run(jsonl(source, {"text": "a"}, {"text": "b"}), output, max_tokens=3).resumed == 1


def test_a_whole_bucket_as_the_output_holds_only_the_table(run, s3):
    assert [run(texts(3), s3, limit=limit).resumed for limit in (2, None)] == [0, 2]
    names = {path.rpartition(".")[2].rpartition("/")[2] for path in Location.at(s3).fs.find(s3)}
    assert names == {"parquet", "_SUCCESS"}


@pytest.mark.parametrize("update", [False, True])
def test_jsonl_is_valid_json_and_the_summary_counts_what_it_cannot_hold(run, tmp_path, update):
    values = [float("nan"), [1.5, float("-inf")], "NaN and Infinity", 2**70]
    summary = run([{"text": "a", "x": x} for x in values], tmp_path / "o.jsonl", keep="x", update=update)
    lines = (tmp_path / "o.jsonl").read_text().splitlines()
    kept = [json.loads(line, parse_constant=pytest.fail)["x"] for line in lines]
    assert kept == [None, [1.5, None], *values[2:]]
    assert summary.notes[-1] == "JSON has no NaN or infinity, so such values were written as null: 2"
