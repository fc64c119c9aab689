import bz2
import gzip
import json
import lzma

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest
from stokehold.bulk.cells import BATCH_ROWS
from stokehold.bulk.sources.file import zstd
from tests.bulk.files import jsonl, parquet
from tests.bulk.reading import read_rows, save


@pytest.fixture
def read(tmp_path):
    """What a run makes of a file's bytes: each row's prompt, or its error."""

    def read(name, data, **options):
        rows = read_rows(save(tmp_path / name, data), **options)
        assert [row["row"] for row in rows] == list(range(1, len(rows) + 1))
        return [row.get("input") or row["error"] for row in rows]

    return read


CSV = 'id,text\n1,"café, au lait"\n2,"two\nlines"\n'


@pytest.mark.parametrize(
    "saved",
    [
        CSV,
        "\ufeff" + CSV,
        'id,text\r\n1,"café, au lait"\r\n2,"two\nlines"\r\n',
        'id,text\r1,"café, au lait"\r2,"two\nlines"\r',
        CSV.rstrip(),
        'id;text\n1;café, au lait\n2;"two\nlines"\n',
        'sep=;\nid;text\n1;café, au lait\n2;"two\nlines"\n',
        'id\ttext\n1\tcafé, au lait\n2\t"two\nlines"\n',
        "Export of Monday, all rows\n\n" + CSV,
        "Text\n" + CSV,
        CSV.replace("id,text", " ID , Text "),
        '\nid,text\n\n1,"café, au lait"\n,\n  \n2,"two\nlines"\n\n\n',
        'id,text\n1,"café, au lait",\n2,"two\nlines",\n',
        'id,text,\n1,"café, au lait",\n2,"two\nlines"\n',
        'text\ncafé, au lait\n"two\nlines"\n',
    ],
)
def test_csv_as_people_save_it_reads_like_the_clean_file(read, saved):
    assert read("a.csv", saved) == ["café, au lait", "two\nlines"]


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_line_end_inside_quotes_stays_as_it_is(read, tmp_path, end):
    assert read("a.csv", CSV.replace("\n", end)) == ["café, au lait", f"two{end}lines"]
    assert read_rows(tmp_path / "a.csv", keep="text")[1]["text"] == f"two{end}lines"


def test_a_space_after_each_comma_is_not_text(read):
    assert read("a.csv", '"id", "text"\n1, "a, b"\n2, "c"\n3, d\n') == ["a, b", "c", "d"]


def test_csv_texts_stay_literal(read, tmp_path):
    assert read("a.csv", "id,text\n007,NA\n1e3,null\n,007\n") == ["NA", "null", "007"]
    assert [row["id"] for row in read_rows(tmp_path / "a.csv", keep="id")] == ["007", "1e3", ""]


def test_a_broken_csv_row_fails_in_its_own_place(read):
    saved = b'id,text\n1,a,b\n\n2,"c\nd"\n3\n4,caf\xe9\n5,e\n6,f,g\n'
    extra = "the header has 2 cells, but this row has 3: check its quotes"
    not_text = "the text is not UTF-8: save the file as UTF-8, or name its encoding"
    assert read("a.csv", saved) == [extra, "c\nd", extra.replace("3", "1"), not_text, "e", extra]


def test_broken_csv_rows_keep_their_places_across_batches(read):
    lines = [f"{n},t{n}" + ",x" * (n % 7 == 0 or abs(n - BATCH_ROWS) < 25) for n in range(2 * BATCH_ROWS)]
    found = read("a.csv", "\n".join(["id,text", *lines]))
    assert [text if text[1].isdigit() else None for text in found] == [
        None if line.endswith("x") else line.split(",")[1] for line in lines
    ]


@pytest.mark.parametrize(
    ("name", "clean"), [("a.txt", "a, b\ncafé\n"), ("a.jsonl", '{"text": "a, b"}\n{"Text": "café"}\n')]
)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace("\n", "\r").rstrip(),
    ],
)
def test_lines_as_people_save_them_read_like_the_clean_file(read, name, clean, resave):
    assert read(name, resave(clean)) == ["a, b", "café"]


def test_a_bad_line_fails_alone_and_names_its_line(read):
    saved = b'{"text": "a"}\n\n{"text":\n[1]\n{"other": 1}\n{"text": "\xff"}\n{"text": "b"}\n'
    first, *errors, last = read("a.jsonl", saved)
    assert (first, last) == ("a", "b")
    causes = [
        "line 3: not valid JSON",
        "line 4: not a JSON object",
        "line 5: text is",
        "line 6: the text is not",
    ]
    assert all(error.startswith(cause) for error, cause in zip(errors, causes, strict=True))


@pytest.mark.parametrize(("name", "text"), [("a.csv", "id,text\n1,café\n"), ("a.txt", "café\n")])
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_can_be_named(read, name, text, encoding):
    assert read(name, text.encode(encoding), encoding=encoding) == ["café"]


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
@pytest.mark.parametrize(("name", "text"), [("a.CSV", b"text\nhi\n"), ("a.jsonl", b'{"text": "hi"}')])
def test_compressed_files_are_read(read, ending, compress, name, text):
    assert read(f"{name}.{ending}", compress(text)) == ["hi"]


def test_zstd_with_the_largest_window_is_read(read):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})  # as `zstd --long=31`
    assert read("a.txt.zst", packer.compress(b"hi\n") + packer.flush()) == ["hi"]


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("a.txt", "hi".encode("utf-16"), "not UTF-8"),
        ("a.csv", "id,body\n1,a\n", r"no column is called .* \(columns: id, body\)"),
        ("a.csv", "text,text\na,b\n", "two columns are called 'text'"),
        ("a.json", json.dumps({"text": "a"}, indent=1), "one JSON object on each line"),
        ("a.json", json.dumps({"text": "a", "b": [{}]}, indent=1), "one JSON object on each line"),
        ("a.parquet", "text\na\n", "a.parquet cannot be read"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "cannot be read"),
        ("a.txt.zst", zstd.compress(b"a\n" * 99)[:-2], "cannot be read"),
        ("a.txt.zst", b"plain text", "cannot be read"),
        ("a.odt", "PK", "names no format"),
        ("a.xlsx", "PK", "a.xlsx: it is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, name, saved, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(name, saved)


@pytest.mark.parametrize(
    ("name", "saved"), [("a.csv", "text\n"), ("a.csv", ""), ("a.jsonl", "\n"), ("a.txt", "")]
)
def test_an_empty_file_gives_an_empty_output(read, name, saved):
    assert read(name, saved) == []


@pytest.mark.parametrize(
    ("pattern", "sources"),
    [
        ("", ["a.parquet", "b/c.parquet", "d[1].jsonl"]),
        ("**/*.parquet", ["a.parquet", "b/c.parquet"]),
        ("d[1].jsonl", ["d[1].jsonl"]),
    ],
)
def test_a_folder_or_glob_names_each_rows_file(tmp_path, pattern, sources):
    folder = tmp_path / "in"
    for name in ("a.parquet", "b/c.parquet", "_temporary/e.parquet", ".f.parquet"):
        parquet(folder / name, text=["one", "two"])
    jsonl(folder / "d[1].jsonl", {"text": "one"}, {"text": "two"})
    (folder / "README.md").write_text("not data")
    places = [(row["source"], row["row"]) for row in read_rows(folder / pattern)]
    assert places == [(source, row) for source in sources for row in (1, 2)]


def test_input_and_output_may_be_on_any_file_system(fleet, tmp_path):
    fs, root = fsspec.filesystem("memory"), f"memory:/{tmp_path}"
    fs.pipe_file(f"{root}/in/a.txt.gz", gzip.compress(b"a\nb\nc\n"))
    for output in ("out", "out.jsonl"):
        fleet.client.run(f"{root}/in", f"{root}/{output}", model="m", task="generate", limit=1)
        summary = fleet.client.run(f"{root}/in", f"{root}/{output}", model="m", task="generate")
        assert (summary.resumed, summary.ok) == (1, 3)
    assert pq.read_table(f"{tmp_path}/out", filesystem=fs)["text"].to_pylist() == [" a", " b", " c"]
    lines = fs.cat_file(f"{root}/out.jsonl").splitlines()
    assert [json.loads(line)["text"] for line in lines] == [" a", " b", " c"]
