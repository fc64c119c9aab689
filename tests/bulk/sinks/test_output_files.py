"""An output's files, with no source, step or fleet: their names, cells, access, damage and lock."""

import csv
import os
import stat

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest
from stokehold.bulk.column_types import exact_json, json_array
from stokehold.bulk.sinks import access
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.output import Contents
from tests.bulk.files import column, jsonl, parquet
from tests.bulk.sinks import test_sinks


def table_of(values, name="x"):
    """A row fails if its value is None."""
    identity = {"source": [""] * len(values), "row": range(1, len(values) + 1)}
    errors = pa.array([None if value is not None else "failed" for value in values], pa.string())
    return pa.table(identity | {name: json_array(values, exact_json), "error": errors})


def opened(place, table, **mode):
    return test_sinks.opened(place, Contents(table.schema, Origin(settings={"task": "embed"})), **mode)


def run(place, values, name="x", **mode):
    """Writes the rows that are missing, last first, as a run may."""
    table = table_of(values, name)
    with opened(place, table, **mode) as output:
        output.write(table.filter(output.missing(table))[::-1])
        output.finish(len(table), is_whole=True)
    return output


@pytest.mark.parametrize("name", ["a.json", "a.tsv", "a.XLSX", "a.jsonl.gz", "a.txt", "a.npy", "a.arrow"])
def test_an_ending_that_promises_another_format_is_refused(tmp_path, name):
    with pytest.raises(InvalidRequest, match=r"a run does not write \.\w+ files; name a file ending in"):
        run(tmp_path / name, ["a"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.parquet", "e5-v1.5", "news.pl"])
def test_any_other_name_is_a_folder_of_parquet(tmp_path, name):
    run(tmp_path / name, ["a"])
    assert pq.read_table(tmp_path / name).num_rows == 1


def test_other_peoples_files_are_left_alone(tmp_path):
    theirs = [parquet(tmp_path / "out" / "part-00000.parquet", text=["theirs"])]
    theirs += [jsonl(tmp_path / name, {"text": "theirs"}) for name in ("out.jsonl", "out.csv")]
    before = [file.read_bytes() for file in theirs]
    for name in ("out", "out.jsonl", "out.csv"):
        with pytest.raises(InvalidRequest, match="data that no run wrote"):
            run(tmp_path / name, ["a"])
    assert [file.read_bytes() for file in theirs] == before


def test_a_csv_holds_no_formula_and_the_summary_says_what_was_changed(tmp_path):
    formulas = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", "\rx", "  =1", "'=1"]
    harmless = ["-5", "+1.5e3", "a=b", "'quoted'", -7.5]
    notes = run(tmp_path / "out.csv", formulas + harmless, name="=x").notes
    assert column(tmp_path / "out.csv", "'=x") == [*(f"'{text}" for text in formulas), *map(str, harmless)]
    assert notes == ["cells that a spreadsheet would run as formulas got an apostrophe first: 9"]


def test_a_csv_has_no_formula_where_it_is_split_at_semicolons(tmp_path):
    formulas = ["a;=1+1", "a; @SUM(A1);b", 'a;"=1"', "a\n=1", "a\r-2+3", "a;- cmd|' /C calc'!A0", ["b;+1"]]
    harmless = ["a;b=c", "a, b; c", "Steps:\n- mix well\n- bake"]
    notes = run(tmp_path / "o.csv", formulas + harmless).notes
    with (tmp_path / "o.csv").open(newline="") as file:
        cells = [cell.lstrip(' "') for row in csv.reader(file, delimiter=";") for cell in row]
    assert [cell[:6] for cell in cells if cell.startswith(tuple("=+-@"))] == ["- mix ", "- bake"]
    assert column(tmp_path / "o.csv", "x")[0] == "a;'=1+1"
    assert column(tmp_path / "o.csv", "x")[len(formulas) :] == harmless
    assert notes[0].endswith(f": {len(formulas)}")


def access_of(path):
    found = path.stat()
    return stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid


@pytest.mark.parametrize("option", ["update", "retry_failed"])
def test_an_output_keeps_its_mode_and_owner_and_so_do_the_copies_of_its_rows(tmp_path, output, option):
    run(output, ["a", None])
    for path in [output, *output.rglob("*.parquet")]:
        path.chmod(0o700 if path.is_dir() else 0o600)
        if os.getuid() == 0:
            os.chown(path, 1234, 4321)
    _, *owner = access_of(output)
    assert run(output, ["a", "b"], **{option: True}).tally.ok == 2
    assert {access_of(path) for path in [*output.glob("*.parquet")] or [output]} == {(0o600, *owner)}
    assert access_of(tmp_path / f"{output.name}.run") == (0o700, *owner)


@pytest.mark.parametrize("option", ["update", "overwrite"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_output_keeps_its_links(tmp_path, name, link, option):
    real = tmp_path / f"real-{name}"
    real.touch(0o600)
    link(real, tmp_path / name)
    run(tmp_path / name, ["a", "b"])
    run(tmp_path / name, ["c", "d", "a"], **{option: True})
    assert real.samefile(tmp_path / name) and access_of(real)[0] == 0o600
    assert column(real, "x") == ["c", "d", "a"]


@pytest.mark.parametrize("option", ["update", "retry_failed"])
def test_a_linked_file_loses_no_row_if_its_copy_breaks_off(tmp_path, monkeypatch, option):
    rows, output = ["a", None, "b"], tmp_path / "out.jsonl"
    run(output, rows)
    os.link(output, tmp_path / "other-name")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(access.shutil, "copyfileobj", lambda *_: 1 / 0)
        run(output, rows, **{option: True})
    assert run(output, rows).resumed >= 2
    assert column(output, "x") == rows and output.samefile(tmp_path / "other-name")


@pytest.mark.parametrize("damage", [os.remove, lambda part: os.truncate(part, 99)])
def test_a_lost_or_damaged_part_is_done_again(tmp_path, damage):
    output = tmp_path / "out"
    run(output, range(5))
    [first_part] = output.glob("*.parquet")
    run(output, range(20))
    damage(first_part)
    assert run(output, range(20)).resumed == 15
    assert column(output, "row") == list(range(1, 21))


@pytest.mark.parametrize("place", ["{}/out", "{}/out.jsonl", "memory:/{}/out"])
def test_a_second_runner_is_locked_out(tmp_path, place):
    output = place.format(tmp_path)
    with opened(output, table_of(["a"])), pytest.raises(InvalidRequest, match="another run is writing"):
        run(output, ["b"], overwrite=True)
    assert run(output, ["b"], overwrite=True).tally.ok == 1


def test_the_lock_of_a_dead_runner_on_an_object_store_lapses(tmp_path):
    fsspec.filesystem("memory").pipe_file(f"{tmp_path}/out.run/lock", b"gone 1000")
    assert run(f"memory:/{tmp_path}/out", ["a"]).tally.ok == 1


@pytest.mark.parametrize("is_adapted", [False, True])
def test_new_adapters_stop_only_a_run_that_uses_one(tmp_path, is_adapted):
    with opened(tmp_path / "out", table_of(["a"])) as output:
        output.check_revision("m", "a+b", is_adapted=is_adapted)
    assert bool(output.earlier().changed_revision("m", "a+c")) == is_adapted


@pytest.mark.parametrize(("settings", "differ"), [({}, False), ({"params.lora": "style"}, True)])
def test_an_earlier_release_used_an_adapter_if_its_parameters_name_one(settings, differ):
    stored = {"version": 1, "settings": {"task": "embed"} | settings, "revisions": {"m": "a+b"}}
    assert bool(Origin.parse(exact_json(stored), None).changed_revision("m", "a+c")) == differ
