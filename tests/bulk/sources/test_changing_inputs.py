"""An input that is saved during its run gives one version, or a stop that says that it changed."""

import json
import os
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest
from stokehold.bulk.sources import Source
from tests.bulk.alone import open_source, read_alone, texts_of
from tests.bulk.documents import workbook
from tests.bulk.files import column
from tests.bulk.reading import save

ROWS = 20_000


def write(path, version):
    """In place, and always with the same size."""
    texts = [f"{version} {number:0100}" for number in range(ROWS)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=4096, compression="none")
    elif path.suffix == ".feather":
        pa.feather.write_feather(pa.table({"text": texts}), path, "uncompressed", chunksize=4096)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.txt", "\n".join(texts))
    else:
        save(path, json.dumps(texts) if path.suffix == ".json" else "\n".join(["text", *texts]))
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.json", "a.zip", "a.parquet", "a.feather"])
def test_a_file_that_is_saved_in_place_stops_its_run(tmp_path, name):
    batches = open_source(write(tmp_path / name, "old")).batches(["text"])
    texts = texts_of([next(batches)])
    write(tmp_path / name, "new")
    with pytest.raises(InvalidRequest, match=f"{name} changed during the run"):
        texts.extend(text for batch in batches for text in texts_of([batch]))
    assert not any(text.startswith("new") for text in texts)


def test_a_change_stops_the_run_also_where_arrow_reports_it_as_its_own_error(tmp_path, monkeypatch):
    def as_before_arrow_27(reader, index):
        try:
            return get_batch(reader, index)
        except InvalidRequest as error:
            raise OSError(f"Failed to read message body, error IOError: {error}") from None

    get_batch = pa.RecordBatchFileReader.get_batch
    monkeypatch.setattr(pa.RecordBatchFileReader, "get_batch", as_before_arrow_27)
    test_a_file_that_is_saved_in_place_stops_its_run(tmp_path, "a.feather")


def test_a_run_that_a_change_stopped_is_updated_to_the_new_version(fleet, tmp_path):
    path, output = save(tmp_path / "a.csv", "text\nold"), tmp_path / "out.jsonl"
    options = {"model": "m", "task": "generate", "echo": True, "stop": " "}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InvalidRequest, match="changed during the run"):
        read = Source.batches
        patch.setattr(Source, "batches", lambda *given: save(path, "text\nnew") and read(*given))
        fleet.client.run(path, output, **options)
    assert fleet.client.run(path, output, update=True, **options).ok == 1
    assert column(output, "text") == ["new"]


def test_a_file_that_is_replaced_while_it_is_open_gives_its_old_rows(tmp_path):
    batches = open_source(write(tmp_path / "a.csv", "old")).batches(["text"])
    first = next(batches)
    os.replace(write(tmp_path / "b.csv", "new"), tmp_path / "a.csv")
    assert [text[:3] for text in texts_of([first, *batches])] == ["old"] * ROWS


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.md"])
def test_a_file_that_is_replaced_before_its_turn_stops_the_run(tmp_path, name):
    old, new = (workbook(A=[["text"], [text]]) if "xlsx" in name else f"text\n{text}" for text in "ab")
    source = open_source(save(tmp_path / name, old))
    os.replace(save(tmp_path / "draft", new), tmp_path / name)
    with pytest.raises(InvalidRequest, match=f"{name} changed during the run"):
        list(source.batches(["text"]))


@pytest.mark.parametrize("time", [0, 1])
def test_an_old_or_linked_file_is_not_taken_for_a_changed_one(tmp_path, time):
    (tmp_path / "in").mkdir()
    os.utime(save(tmp_path / "a.txt", "a"), (time, time))
    (tmp_path / "in" / "b.txt").symlink_to(tmp_path / "a.txt")
    for input in ("a.txt", "in", "in/b.txt", "in/*.txt"):
        assert read_alone(tmp_path / input) == ["a"]


@pytest.mark.parametrize("is_listed_again", [False, True])
def test_an_object_that_is_replaced_on_s3_stops_the_run(s3, is_listed_again):
    fs, path = fsspec.url_to_fs(f"{s3}/in/a.txt")
    fs.pipe_file(path, b"old")
    source = open_source(f"{s3}/in")
    fs.call_s3("put_object", Bucket=path.split("/")[0], Key=path.split("/", 1)[1], Body=b"new")
    if is_listed_again:
        fs.invalidate_cache()
    with pytest.raises(InvalidRequest, match=r"a\.txt changed during the run"):
        list(source.batches(["text"]))
