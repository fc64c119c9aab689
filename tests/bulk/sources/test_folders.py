import gzip
import io
import os
import zipfile

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from stokehold import InvalidRequest
from tests.bulk.files import parquet
from tests.bulk.reading import open_input, read_rows, read_texts, rows_of, save

HIDDEN, DOCUMENT = "its name starts with . or _", "it is read with --documents"


def found(input):
    return {row["source"]: row["input"] for row in rows_of(input)}


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


def test_each_file_of_a_folder_is_read_or_named(tmp_path):
    folder = tmp_path / "in"
    for name in ("a.txt", "why?.txt", "real/b.txt", "notes.md", "_SUCCESS", ".git/c.txt", "../far/d.txt"):
        save(folder / name, name)
    (folder / "linked").symlink_to(tmp_path / "far")
    (folder / "again").symlink_to(folder / "real")
    (folder / "real" / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.txt")
    input = open_input(folder)
    assert list(found(input)) == ["a.txt", "linked/d.txt", "real/b.txt", "why?.txt"]
    assert input.left_out == {
        ".git": HIDDEN,
        "_SUCCESS": HIDDEN,
        "again": "it is the same folder as real",
        "notes.md": DOCUMENT,
        "pipe.txt": "it is a pipe or a device",
        "real/loop": "it is the same folder as the input",
    }


def test_a_folder_with_nothing_to_read_says_what_it_holds(tmp_path):
    with pytest.raises(InvalidRequest, match=f"has no files .*; a.md: {DOCUMENT}"):
        open_input(save(tmp_path / "a.md", "a").parent)


def test_a_broken_link_is_refused(tmp_path):
    (save(tmp_path / "a.txt", "a").parent / "b.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(InvalidRequest, match=r"b\.txt cannot be read: check that it is there"):
        open_input(tmp_path)


def test_a_subfolder_that_may_not_be_listed_is_refused(tmp_path, monkeypatch):
    save(tmp_path / "a.txt", "a")
    locked, scandir = save(tmp_path / "locked" / "b.txt", "b").parent, os.scandir

    def forbid(path):  # permissions would not stop root
        if path == str(locked):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", forbid)
    with pytest.raises(InvalidRequest, match=r"that this user may read it .*locked"):
        open_input(tmp_path)


@pytest.mark.parametrize("protocol", ["file", "memory"])
@pytest.mark.parametrize(
    ("pattern", "sources", "left_out"),
    [
        ("*.txt", ["a.txt"], []),
        ("lang=*", ["lang=de/c.txt", "lang=en/b.txt", "lang=en/deep/d.txt"], ["lang=en/_SUCCESS"]),
        ("*/*.txt", ["lang=de/c.txt", "lang=en/b.txt"], ["_temporary"]),
        ("**/d*", ["lang=en/deep/d.txt"], None),
    ],
)
def test_a_glob_reads_the_files_and_folders_that_it_matches(tmp_path, protocol, pattern, sources, left_out):
    fs = fsspec.filesystem(protocol, auto_mkdir=True)
    names = ["a.txt", "lang=en/b.txt", "lang=de/c.txt", "lang=en/deep/d.txt", "lang=en/_SUCCESS"]
    fs.pipe({f"{tmp_path}/{name}": b"a" for name in [*names, "_temporary/e.txt"]})
    input = open_input(f"{protocol}://{tmp_path}/{pattern}")
    assert list(found(input)) == sources
    assert left_out in (None, list(input.left_out))


@pytest.mark.parametrize("pattern", ["*/a.txt", "**/a.txt"])
def test_a_glob_goes_through_a_linked_folder(tmp_path, pattern):
    save(tmp_path / "in" / "real" / "a.txt", "near")
    (tmp_path / "in" / "linked").symlink_to(save(tmp_path / "far" / "a.txt", "far").parent)
    assert read_texts(tmp_path / "in" / pattern) == ["far", "near"]


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_partitions_are_the_columns_that_arrow_wrote(tmp_path, format):
    table = pa.table(
        {"text": list("abc"), "lang": ["en", "a/b c", None], "year": [2024, 7, 7], "zip": ["007", "10", "10"]}
    )
    keys = ["lang", "year", "zip"]
    ds.write_dataset(table, tmp_path, format=format, partitioning=keys, partitioning_flavor="hive")
    rows = sorted(read_rows(tmp_path, keep=keys), key=lambda row: row["input"])
    assert [{key: row[key] for key in keys} for row in rows] == table.select(keys).to_pylist()


@pytest.mark.parametrize(
    ("name", "saved"), [("a.csv", "Title\nid,text\n1,a"), ("a.jsonl", '{"text": "a"}'), ("a.txt", "a")]
)
def test_a_template_may_name_a_partition(tmp_path, name, saved):
    save(tmp_path / "_lang=en" / name, saved)
    assert read_texts(tmp_path, template="{_lang}: {text}") == ["en: a"]


def test_a_partition_hides_neither_the_input_nor_a_files_own_column(tmp_path):
    parquet(tmp_path / "prompt=v2" / "lang=en" / "a.parquet", text=["a"], lang=["own"])
    [row] = read_rows(tmp_path, task="generate", keep="lang")
    assert (row["input"], row["lang"]) == ("a", "own")


def test_a_kept_partition_is_not_taken_for_the_input(tmp_path):
    parquet(tmp_path / "prompt=v2" / "a.parquet", text=["a"])
    with pytest.raises(InvalidRequest, match="name the input's column"):
        read_rows(tmp_path, task="generate", keep="prompt")
    [row] = read_rows(tmp_path, task="generate", keep="prompt", column="text")
    assert (row["input"], row["prompt"]) == ("a", "v2")


def test_shards_may_differ_in_their_columns(tmp_path):
    parquet(tmp_path / "a.parquet", id=pa.array([1], pa.int32()), text=["a"])
    parquet(tmp_path / "b.parquet", Text=pa.array(["b"]).dictionary_encode(), tag=["pet"], id=[2**40])
    rows = read_rows(tmp_path, keep="id,tag")
    assert [(row["input"], row["id"], row["tag"]) for row in rows] == [("a", 1, None), ("b", 2**40, "pet")]


def test_a_parquet_string_that_is_not_text_fails_only_its_row(tmp_path):
    texts = pa.array([b"a", b"caf\xe9", b"c"]).view(pa.string())
    first, bad, last = read_texts(parquet(tmp_path / "a.parquet", text=texts))
    assert (first, last) == ("a", "c")
    assert bad.startswith("the text is not UTF-8")


@pytest.mark.parametrize("name", ["all.zip", "all.csv.zip"])
def test_each_member_of_an_archive_is_read_or_named(tmp_path, name):
    members = {"a.csv": "text\na", "x/": "", "x/b.txt.gz": gzip.compress(b"b"), "c.md": "", "__MACOSX/d": ""}
    input = open_input(save(tmp_path / name, zipped(members.items())))
    assert found(input) == {f"{name}/a.csv": "a", f"{name}/x/b.txt.gz": "b"}
    assert input.left_out == {f"{name}/__MACOSX": HIDDEN, f"{name}/c.md": DOCUMENT}


def test_an_archive_of_one_file_goes_by_its_own_name(tmp_path):
    save(tmp_path / "a.csv.zip", zipped([("__MACOSX/._a.csv", "junk"), ("a", "text\na")]))
    assert found(open_input(tmp_path)) == {"a.csv.zip": "a"}


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_two_members_of_one_name_are_refused(tmp_path):
    with pytest.raises(InvalidRequest, match=r"2 files called a\.zip/a\.txt"):
        open_input(save(tmp_path / "a.zip", zipped([("a.txt", "a"), ("a.txt", "b")])))


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "lz4"])
def test_joined_compressed_files_are_read_to_the_end_and_cut_ones_refused(tmp_path, codec):
    def packed(text):
        sink = pa.BufferOutputStream()
        with pa.CompressedOutputStream(sink, codec) as stream:
            stream.write(text)
        return sink.getvalue().to_pybytes()

    path = tmp_path / f"a.txt.{'gz' if codec == 'gzip' else codec}"
    assert read_texts(save(path, packed(b"a\n") + packed(b"b\n"))) == ["a", "b"]
    with pytest.raises(InvalidRequest, match="cannot be read: check that it is whole"):
        read_rows(save(path, path.read_bytes()[:-3]))


def test_a_data_frame_that_arrow_cannot_hold_is_refused_in_our_words():
    with pytest.raises(InvalidRequest, match="give each column one type"):
        open_input(pd.DataFrame({"text": ["a", "b"], "id": [1, "two"]}))
