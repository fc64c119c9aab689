"""A small input never costs much. Each is read in a process with a cap on its memory and CPU time."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from stokehold.bulk.row_sizes import row_bytes
from stokehold.bulk.sending.cutting import cut_into_tasks
from tests.bulk.alone import open_source
from tests.bulk.documents import workbook
from tests.bulk.reading import open_input, save

CAPPED = """
import json, resource, sys
from itertools import islice
from pathlib import Path
from stokehold import InvalidRequest
from stokehold.bulk.child import Children
from stokehold.bulk.sources import isolated, reader
from tests.bulk.alone import open_source

def mebibytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) // 1024

resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
reader._extractors = Children(isolated.extract, memory_bytes=2**27)  # which open workbooks
path, column, batches = json.loads(sys.argv[1])
before = mebibytes("VmHWM:")
try:
    read = islice(open_source(path).batches([column]), batches)
    outcome = sum(len(batch.cells.values(column)) for batch in read)
except InvalidRequest as refusal:
    outcome = str(refusal)
print(json.dumps([outcome, mebibytes("VmHWM:") - before]))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")


def read_capped(path, column="text", batches=None):
    """The number of rows or the refusal, and by how many MiB the reading raised the peak of memory."""
    command = [sys.executable, "-c", CAPPED, json.dumps([str(path), column, batches])]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))


def repeated_documents():
    documents = [f"document {number} " * 9_100 for number in range(8)]  # 100 kB each
    return pa.DictionaryArray.from_arrays(np.arange(4096, dtype=np.int32) % 8, documents)


def in_lists(values):
    return pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32), values)


def as_messages(texts):
    return in_lists(pa.StructArray.from_arrays([pa.repeat("user", len(texts)), texts], ["role", "content"]))


@pytest.mark.parametrize(
    ("name", "column", "shape", "options"),
    [
        ("a.parquet", "text", lambda texts: texts, {"store_schema": False}),
        ("a.parquet", "text", lambda texts: texts, {}),
        ("a.parquet", "text", in_lists, {"store_schema": False}),
        ("a.parquet", "messages", as_messages, {}),
        ("a.feather", "text", lambda texts: texts, {}),
    ],
)
def test_a_table_that_repeats_long_texts_is_read_in_bounded_memory(tmp_path, name, column, shape, options):
    write = pq.write_table if name == "a.parquet" else pa.feather.write_feather
    write(pa.table({column: shape(repeated_documents())}), tmp_path / name, **options)
    assert (tmp_path / name).stat().st_size < 50_000
    rows, mebibytes = read_capped(tmp_path / name, column, batches=1)
    assert 0 < rows < 400
    assert mebibytes < 250


TEXTS = pa.array(["a" * 1000, None, "b" * 3000, "c"])


@pytest.mark.parametrize(
    "column",
    [
        TEXTS.dictionary_encode(),
        TEXTS.cast(pa.string_view()),
        TEXTS.cast(pa.large_binary()),
        TEXTS.cast(pa.json_()),
        as_messages(TEXTS.dictionary_encode()),
        pa.MapArray.from_arrays(range(5), list("abcd"), TEXTS),
    ],
    ids=lambda column: str(column.type),
)
def test_a_rows_size_is_that_of_its_decoded_values(column):
    sizes = row_bytes(pa.record_batch({"text": column})[1:])
    assert list(sizes // 100) == [0, 30, 0]


@pytest.mark.parametrize("as_table", [False, True])
def test_data_in_memory_is_cut_by_its_decoded_size(as_table):
    text = "a" * 2**20
    table = pa.table({"text": pa.DictionaryArray.from_arrays([0] * 300, [text])})
    batches = open_source(table if as_table else [text] * 300).batches(["text"])
    assert [len(batch) // 10 for batch in batches] == [12, 12, 4]


def test_an_unused_column_of_a_feather_file_is_not_unpacked(tmp_path):
    unused = pa.ListArray.from_arrays([0, 2**27], np.zeros(2**27, np.int8))
    pa.feather.write_feather(pa.table({"unused": unused, "text": ["a"]}), tmp_path / "a.feather", "zstd")
    rows, mebibytes = read_capped(tmp_path / "a.feather")
    assert rows == 1
    assert mebibytes < 100


@pytest.mark.parametrize(
    ("sheet", "options", "count"),
    [
        ([["text"], ["a"], *[[]] * 399_997, [None] * 25 + ["stray"]], {}, 1),
        ([["text", "unused"], *[["a", "long " * 6000]] * 8000], {}, 8000),
        ([["text"], *[["long " * 6000]] * 8000], {"batches": 1}, 560),
    ],
    ids=["stray", "unused", "repeated"],
)
def test_a_workbook_costs_what_the_run_uses(tmp_path, sheet, options, count):
    rows, mebibytes = read_capped(save(tmp_path / "a.xlsx", workbook(A=sheet)), **options)
    assert rows == count
    assert mebibytes < 120


def test_a_bzip2_zip_is_unpacked_as_far_as_it_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        with archive.open("a.txt", "w") as file:
            file.writelines([b"first\n" * 5000, *[b" " * 2**24] * 10])
        archive.writestr(".padding", np.random.default_rng(0).bytes(50_000))
    rows, mebibytes = read_capped(tmp_path / "a.zip", batches=1)
    assert rows == 4096
    assert mebibytes < 100


def compressed(path, head, block, count):
    with pa.CompressedOutputStream(str(path), "zstd") as stream:
        for piece in [head, *[block] * count]:
            stream.write(piece)
    return path


@pytest.mark.parametrize(
    ("name", "head", "cause", "most"),
    [
        ("a.csv.zst", b"text\n", "row 1, on line 2, is over the limit of 8 MiB", 100),
        ("a.csv.zst", b"", "row 1, on line 2, is over the limit of 8 MiB", 100),
        ("a.jsonl.zst", b'{"text": "', "line 1 is over the limit of 128 MiB", 350),
    ],
)
def test_a_line_of_a_gibibyte_is_refused_before_it_is_held(tmp_path, name, head, cause, most):
    refusal, mebibytes = read_capped(compressed(tmp_path / name, head, b"a" * 2**24, 64))
    assert cause in refusal
    assert mebibytes < most


def test_a_compression_bomb_of_blank_lines_is_refused(tmp_path):
    refusal, mebibytes = read_capped(compressed(tmp_path / "a.txt.zst", b"", b" " * 2**24 + b"\n", 64))
    assert "unpacks to over 10,000 times its size" in refusal
    assert mebibytes < 150


def test_a_zip_bomb_is_refused_unopened(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.txt", b"a" * (2**26 + 1))
    refusal, mebibytes = read_capped(tmp_path / "a.zip")
    assert "unpacks to over 10,000 times its size" in refusal
    assert mebibytes < 30


def test_a_parquet_bomb_is_refused_unopened(tmp_path):
    zeros = pa.ListArray.from_arrays([0, 2**24], np.zeros(2**24, np.int8))
    pq.write_table(pa.table({"text": zeros}), tmp_path / "a.parquet")
    refusal, mebibytes = read_capped(tmp_path / "a.parquet")
    assert "unpacks to over 10,000 times its size" in refusal
    assert mebibytes < 50


@pytest.mark.parametrize("files", [1_000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_files_of_one_line_fill_tasks(tmp_path, files):
    for number in range(files):
        save(tmp_path / f"{number}.txt", f"text {number}\n")
    tasks = list(cut_into_tasks(open_input(tmp_path).left_to_do(), lambda _: (256, 256)))
    assert [len(task) for task in tasks] == [256] * (files // 256) + [files % 256]
    for task in tasks:
        assert [f"{text.split()[1]}.txt" for [(text, _)] in task.asks] == task.table["source"].to_pylist()
