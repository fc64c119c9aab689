import json
import shutil

import pytest

from stokehold import InvalidRequest
from tests.bulk.files import TOO_LONG, column, jsonl, parquet, records, texts


@pytest.fixture(params=["out", "out.jsonl"])
def output(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def generate(fleet):
    return lambda source, output, **options: fleet.client.run(
        source, output, **{"model": "m", "task": "generate"} | options
    )


def test_a_line_cut_in_half_is_done_again_and_finished_rows_are_not(fleet, generate, tmp_path):
    source, output = parquet(tmp_path / "a.parquet", text=texts(20)), tmp_path / "out.jsonl"
    generate(source, output, limit=10)
    output.write_bytes(output.read_bytes()[:-50])
    calls = fleet.engine_calls()
    summary = generate(source, output)
    assert (summary.rows, summary.ok, summary.resumed, fleet.engine_calls() - calls) == (20, 20, 9, 11)
    assert column(output, "text") == [f" {text}" for text in texts(20)]


def test_a_limit_counts_across_files_and_may_change(generate, tmp_path, output):
    for name in "ab":
        parquet(tmp_path / "in" / f"{name}.parquet", text=texts(3))
    assert [generate(tmp_path / "in", output, limit=limit).rows for limit in (0, 4, 2, None)] == [0, 4, 4, 6]
    assert column(output, "row") == [1, 2, 3, 1, 2, 3]


def test_failed_rows_alone_are_run_again(fleet, generate, output):
    rows = ["a", TOO_LONG, "b", "FAIL"]
    generate(rows, output)
    calls = fleet.engine_calls()
    summary = generate(rows, output, retry_failed=True, truncate_prompt_tokens=-1, max_tokens=None)
    assert (summary.ok, summary.failed, summary.resumed, fleet.engine_calls() - calls) == (3, 1, 2, 2)
    assert [bool(text) for text in column(output, "text")] == [True, True, True, False]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_tokens": 3}, "params.max_tokens was None and is now 3"),
        ({"template": "say {text}"}, "template was None"),
        ({"keep": "text"}, "keep was"),
        ({"task": "embed"}, "task was 'generate'"),
    ],
)
def test_changed_settings_are_refused_unless_the_output_is_overwritten(generate, output, change, cause):
    generate(["a", "b"], output, limit=1)
    with pytest.raises(InvalidRequest, match=cause):
        generate(["a", "b"], output, **change)
    assert len(records(output)) == 1
    assert generate(["a", "b"], output, **change, overwrite=True).resumed == 0
    assert column(output, "row") == [1, 2]


@pytest.mark.parametrize("hashed_bytes", [0, 2**26])
def test_a_changed_input_file_is_refused(generate, tmp_path, monkeypatch, hashed_bytes):
    monkeypatch.setattr("stokehold.bulk.sources.file._HASHED_BYTES", hashed_bytes)
    source = jsonl(tmp_path / "a.jsonl", {"text": "a"}, {"text": "b"})
    generate(source, tmp_path / "out", limit=1)
    assert generate(source, tmp_path / "out").resumed == 1
    with pytest.raises(InvalidRequest, match=r"the input a\.jsonl has changed"):
        generate(jsonl(source, {"text": "x"}, {"text": "b"}), tmp_path / "out")


@pytest.mark.parametrize("changed", [["x", "b"], ["a"], []])
def test_changed_data_is_refused(generate, output, changed):
    generate(["a", "b"], output)
    with pytest.raises(InvalidRequest, match="cannot go on"):
        generate(iter(changed), output)
    assert column(output, "text") == [" a", " b"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"version": 2}, "format version 2"),
        ({"revisions": {"m": "old"}}, "had revision old and now has fake"),
    ],
)
def test_another_format_version_or_model_revision_is_refused(generate, tmp_path, edit, cause):
    generate(["a"], tmp_path / "out")
    checkpoint = tmp_path / "out.run" / "checkpoint"
    checkpoint.write_text(json.dumps(json.loads(checkpoint.read_text()) | edit))
    with pytest.raises(InvalidRequest, match=cause):
        generate(["a"], tmp_path / "out")


def test_a_moved_input_and_output_still_resume(generate, tmp_path):
    generate(parquet(tmp_path / "x" / "a.parquet", text=texts(3)), tmp_path / "x" / "out", limit=1)
    shutil.copytree(tmp_path / "x", tmp_path / "y")
    assert generate(tmp_path / "y" / "a.parquet", tmp_path / "y" / "out").resumed == 1


@pytest.mark.parametrize("name", ["a.jsonl", "./a.jsonl", "link.jsonl", "."])
def test_the_input_is_never_the_output(generate, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    before = jsonl(tmp_path / "a.jsonl", {"text": "a"}).read_bytes()
    (tmp_path / "link.jsonl").symlink_to("a.jsonl")
    with pytest.raises(InvalidRequest, match="is, or holds, the input"):
        generate("a.jsonl", name, overwrite=True)
    assert (tmp_path / "a.jsonl").read_bytes() == before


def test_an_output_inside_the_input_folder_is_not_read_back(generate, tmp_path, output):
    parquet(tmp_path / "a.parquet", text=texts(3))
    assert [generate(tmp_path, output).rows for _ in range(2)] == [3, 3]
