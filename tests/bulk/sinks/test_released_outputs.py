"""Outputs that a release began are finished and updated by today's code, unless their rows are wrong."""

import json
import shutil
from pathlib import Path

import fsspec
import polars
import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest
from tests.bulk.files import column, parquet, records, texts
from tests.bulk.samples.write import OF_EVERY_RELEASE, RUNS
from tests.released import RELEASES

FIRST, LATER = RELEASES[:2]


@pytest.fixture
def begun_by(fleet, tmp_path):
    """Unpacks a release's samples. Gives a function that runs one again, with no limit."""

    def run(name, **changes):
        source, options = RUNS[name]
        return fleet.client.run(tmp_path / source, tmp_path / name, **options | {"limit": None} | changes)

    def begun_by(commit):
        shutil.unpack_archive(Path(__file__).parents[1] / "samples" / f"{commit}.zip", tmp_path)
        return run

    return begun_by


def afresh(fleet, output):
    source, options = RUNS[output.name]
    fresh = output.with_name(f"fresh-{output.name}")
    as_it_began = {"chat": False} if options["task"] == "generate" and "system" not in options else {}
    fleet.client.run(output.with_name(source), fresh, **as_it_began | options | {"limit": None})
    return records(fresh)


def files_of(output):
    return {path: path.read_bytes() for path in [output, *output.rglob("*")] if path.is_file()}


@pytest.mark.parametrize(
    ("commit", "name"),
    [
        *((commit, name) for commit in RELEASES for name in OF_EVERY_RELEASE if name[0] == "v"),
        (FIRST, "v.json"),
    ],
)
def test_an_output_resumes_in_the_format_that_it_began_in(fleet, begun_by, tmp_path, commit, name):
    run, was_folder = begun_by(commit), (tmp_path / name).is_dir()
    summary = run(name)
    assert (summary.resumed, summary.ok, (tmp_path / name).is_dir()) == (2, 5, was_folder)
    assert column(tmp_path / name, "id") == list("abcab")
    vectors = [
        json.loads(cell) if type(cell) is str else cell for cell in column(tmp_path / name, "embedding")
    ]
    assert vectors == [pytest.approx(vector) for vector in fleet.client.embed("m", texts(5)).result().vectors]
    assert run(name).resumed == 5


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize("commit", RELEASES)
def test_a_folder_holds_only_the_table_once_a_run_has_ended(begun_by, tmp_path, commit, update):
    assert begun_by(commit)("vectors", update=update).resumed == 2
    names = {path.name.partition(".")[2] or path.name for path in (tmp_path / "vectors").iterdir()}
    assert names == {"_SUCCESS", "train.parquet"}
    assert len(polars.read_parquet(tmp_path / "vectors")) == 5


@pytest.mark.parametrize("name", ["scores", "scores.jsonl"])
@pytest.mark.parametrize("commit", RELEASES)
def test_an_output_goes_on_with_the_columns_that_it_began_with(begun_by, tmp_path, commit, name):
    assert begun_by(commit)(name).resumed == 2
    rows = records(tmp_path / name)
    metas = [json.loads(row["meta"]) if type(row["meta"]) is str else row["meta"] for row in rows]
    assert [meta[f"key{number}"] for number, meta in enumerate(metas)] == [0, 1, 2, 3, 4]
    assert len({tuple(row) for row in rows}) == 1
    if name == "scores":
        assert len({str(pq.read_schema(part)) for part in (tmp_path / name).glob("*.parquet")}) == 1


def test_an_output_whose_kept_values_were_rounded_is_refused(begun_by):
    with pytest.raises(InvalidRequest, match=r"cannot go on .*'id'"):
        begun_by(FIRST)("rounded")


@pytest.mark.parametrize("name", ["index", "index.jsonl"])
@pytest.mark.parametrize("commit", RELEASES)
def test_an_update_carries_over_the_rows_of_unchanged_files(fleet, begun_by, tmp_path, commit, name):
    run = begun_by(commit)
    parquet(tmp_path / "files" / "b.parquet", id=["b", "c"], text=["edited", "added"])
    assert [run(name, update=True).resumed for _ in "12"] == [1, 3]
    vectors = fleet.client.embed("m", ["a", "edited", "added"]).result().vectors
    assert column(tmp_path / name, "embedding") == [pytest.approx(vector) for vector in vectors.tolist()]


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize(
    ("commit", "name", "done"),
    [
        *((commit, "answers", 1) for commit in RELEASES),
        *((LATER, name, 2) for name in ("flat", "classes", "cells", "plain-page")),
    ],
)
def test_rows_that_were_right_stay(fleet, begun_by, tmp_path, commit, name, done, update):
    assert begun_by(commit)(name, update=update).resumed == done
    for row, fresh in zip(records(tmp_path / name), afresh(fleet, tmp_path / name), strict=True):
        assert row.items() <= fresh.items()


@pytest.mark.parametrize(
    ("commit", "name", "cause", "carried"),
    [
        *((commit, "truncated", "cut the template", 1) for commit in RELEASES),
        *((commit, "system", "system's columns", 0) for commit in RELEASES),
        (LATER, "labels", "guessed the probabilities", 0),
        (LATER, "nested", "a schema's defaults", 0),
        (LATER, "shown.jsonl", "row 2 of sheet.xlsx is not what it was", 1),
        (LATER, "struck-page", "row 2 of struck.html is not what it was", 1),
    ],
)
def test_rows_that_are_now_read_or_answered_otherwise_are_refused_and_an_update_mends_them(
    fleet, begun_by, tmp_path, commit, name, cause, carried
):
    run, output = begun_by(commit), tmp_path / name
    before = files_of(output)
    with pytest.raises(InvalidRequest, match=f"{cause}.*add --update"):
        run(name)
    assert files_of(output) == before
    assert run(name, update=True).resumed == carried
    assert records(output) == afresh(fleet, output)
    assert run(name).resumed == len(records(output))


def test_an_update_that_a_release_left_half_done_keeps_its_answers(fleet, begun_by, tmp_path):
    calls = fleet.engine_calls()
    assert (begun_by(LATER)("half-updated", update=True).resumed, fleet.engine_calls()) == (5, calls)
    assert records(tmp_path / "half-updated") == afresh(fleet, tmp_path / "half-updated")


def test_a_folder_on_s3_resumes_and_then_holds_only_the_table(fleet, begun_by, s3, tmp_path):
    begun_by(LATER)
    store, (source, options) = fsspec.filesystem("s3"), RUNS["vectors"]
    store.put(str(tmp_path / "vectors"), f"{s3}/vectors", recursive=True)
    assert [fleet.client.run(tmp_path / source, f"{s3}/vectors", **options).resumed for _ in "12"] == [2, 5]
    assert {path.rpartition("/")[2].partition(".")[2] for path in store.find(f"{s3}/vectors/")} == {
        "",
        "train.parquet",
    }
    assert not store.find(f"{s3}/vectors/_run/")


def test_a_model_that_had_no_revision_may_have_been_another(begun_by, tmp_path):
    run, checkpoint = begun_by(LATER), tmp_path / "vectors" / "_run" / "checkpoint"
    checkpoint.write_text(json.dumps(json.loads(checkpoint.read_text()) | {"revisions": {}}))
    with pytest.raises(InvalidRequest, match="had revision unknown and now has fake; add --update"):
        run("vectors")
    assert run("vectors", update=True).resumed == 0


def test_a_swap_that_a_release_left_half_done_is_finished_and_its_answers_judged(begun_by, tmp_path):
    run, output = begun_by(LATER), tmp_path / "labels"
    update, parts = output / "_run" / "update", list(output.glob("*.parquet"))
    (update / "next").mkdir(parents=True)
    for part in parts:
        part.rename(update / "next" / part.name)
    origin = json.loads((output / "_run" / "checkpoint").read_text())
    (update / "journal").write_text(json.dumps({"files": [part.name for part in parts], "origin": origin}))
    with pytest.raises(InvalidRequest, match=r"guessed the probabilities.*add --update"):
        run("labels")
    assert column(output, "row") == [1, 2]
