"""Markdown, HTML, PDF, Word and text files as documents."""

import gzip
import os
import runpy
import sys
import zipfile

import psutil
import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest, StokeholdError
from stokehold.bulk.child import Children
from stokehold.bulk.sources import isolated, reader
from tests.bulk.alone import open_source, read_alone, texts_of
from tests.bulk.documents import locked_pdf, pdf, word
from tests.bulk.reading import open_input, read_texts, rows_of, save
from tests.support import eventually

PAGE = """<html><head><meta charset="windows-1252"><style>p {color: red}</style>
<script>hidden()</script></head>
<body><h1>Café</h1><p>Fish &amp; <b>chi</b>ps</p></body></html>"""


def by_source(rows):
    return {row["source"]: " ".join((row.get("input") or row["error"]).split()) for row in rows}


def test_each_file_is_one_row_with_its_path_and_its_text(tmp_path):
    files = {
        "a.md": "\ufeff# Title\n\nOne.\n",
        "b.html": PAGE.encode("cp1252"),
        "c/d.PDF": pdf("First page.", "Second page."),
        "e.docx": word("Dear reader,", "Grüße.", table=["left", "right"]),
        "f.txt.gz": gzip.compress(b"one\ntwo\n"),
        "g.csv": "text\nrow\n",
    }
    for name, content in files.items():
        save(tmp_path / name, content)
    input = open_input(tmp_path, documents=True)
    rows = rows_of(input)
    assert by_source(rows) == {
        "a.md": "# Title One.",
        "b.html": "Café Fish & chips",
        "c/d.PDF": "First page. Second page.",
        "e.docx": "Dear reader, Grüße. left | right",
        "f.txt.gz": "one two",
    }
    assert [row["page"] for row in rows] == [None, None, 1, None, None]
    assert input.left_out == {"g.csv": "it is read without --documents"}


def test_a_folder_keeps_its_rows_unless_documents_are_asked_for(tmp_path):
    save(tmp_path / "a.txt", "one\ntwo\n")
    for name in ("b.pdf", "c.xlsx", "d.png", "e.arrow", "f.exe"):
        save(tmp_path / name, "x")
    input = open_input(tmp_path)
    assert [row["input"] for row in rows_of(input)] == ["one", "two"]
    assert input.left_out == {
        "b.pdf": "it is read with --documents, or with --images",
        "c.xlsx": "it is read with --format excel",
        "d.png": "it is read with --images",
        "e.arrow": "it is read with --format arrow",
        "f.exe": "its ending names no format",
    }


def test_a_document_that_is_named_or_matched_needs_no_option(tmp_path):
    path = save(tmp_path / "a.md", "one\ntwo")
    assert read_texts(path) == read_texts(tmp_path / "*.md") == ["one\ntwo"]
    assert read_texts(path, format="text") == ["one", "two"]


def test_documents_are_read_from_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for number in range(20):
            archive.writestr(f"{number:02}.pdf", pdf(f"Number {number}."))
    assert read_texts(tmp_path / "all.zip", documents=True) == [f"Number {number}." for number in range(20)]


def test_a_bad_file_fails_its_own_row_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 2**20)
    bad = {
        "scan.pdf": (pdf("", ""), "it has no text: if the PDF is a scan"),
        "cut.pdf": (pdf("text")[:200], "it is damaged"),
        "locked.pdf": (locked_pdf(), "it has a password"),
        "cut.docx": (word("text")[:999], "it is damaged"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(600), "it has a password"),
        "empty.md": (b"", "it is empty"),
        "latin.md": ("é".encode("latin-1"), "the text is not UTF-8"),
        "large.md.gz": (gzip.compress(b"a" * 2**21), "it is over the limit of 1 MiB"),
        "cut.md.gz": (gzip.compress(b"a" * 999)[:-9], "it cannot be read"),
    }
    for name, (content, _) in bad.items():
        save(tmp_path / name, content)
    (tmp_path / "link.md").symlink_to("nowhere")
    save(tmp_path / "z.pdf", pdf("Whole.", "", "Whole."))
    source = open_source(tmp_path, documents=True)
    rows = dict(zip(source.files, texts_of(source.batches(["text"])), strict=True))
    assert rows.pop("z.pdf").split() == ["Whole.", "Whole."]
    assert "check that it is there" in rows.pop("link.md")
    assert {name: error[: len(bad[name][1])] for name, error in rows.items()} == {
        name: reason for name, (_, reason) in bad.items()
    }
    assert source.notes() == ["z.pdf: these pages have no text, and may be scans: 2"]


FAULTY = """
import ctypes

def extract(content, **arguments):
    if content == b"crash":
        ctypes.string_at(0)
    if content == b"hang":
        ctypes.PyDLL(None).pause()  # in native code, holding the interpreter's lock
    return {"value": [[content.decode()], 0]}
"""


def test_a_library_that_crashes_or_hangs_fails_only_that_file(tmp_path, monkeypatch):
    faulty = runpy.run_path(str(save(tmp_path / "faulty.py", FAULTY)))["extract"]
    monkeypatch.setattr(reader, "_extractors", Children(faulty, seconds=2))
    for number, text in enumerate(["one", "crash", "two", "hang", "three"]):
        save(tmp_path / "in" / f"{number}.md", text)
    one, crash, two, hang, three = read_alone(tmp_path / "in", documents=True)
    assert (one, two, three) == ("one", "two", "three")
    assert crash.startswith("it crashed the library")
    assert hang == "reading it took over the limit of 2 seconds"


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited on Linux")
@pytest.mark.slow
def test_a_small_file_that_unpacks_past_the_memory_limit_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_extractors", Children(isolated.extract, memory_bytes=100 * 2**20))
    save(tmp_path / "a.md.gz", gzip.compress(b"a" * 60 * 2**20, 1))
    save(tmp_path / "b.md", "Fine.")
    too_large, fine = read_alone(tmp_path, documents=True)
    assert "the limit of 100 MiB of memory" in too_large
    assert fine == "Fine."


def test_extraction_leaves_no_process_behind_and_is_spared_the_runs_ctrl_c(tmp_path):
    def extractors_alive():
        return [child for child in psutil.Process().children() if child.pid not in before]

    before = {child.pid for child in psutil.Process().children()}
    for number in range(100):
        save(tmp_path / f"{number}.md", "text")
    rows = open_source(tmp_path, documents=True).batches(["text"])
    next(rows)
    groups = [os.getpgid(child.pid) for child in extractors_alive()]
    assert groups
    assert os.getpgid(0) not in groups
    del rows
    eventually(lambda: not extractors_alive())


def test_a_missing_extra_is_named_before_any_row(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(StokeholdError, match="its documents extra"):
        open_input(save(tmp_path / "a.pdf", "x"))


def test_a_run_resumes_and_an_update_sends_only_the_edited_chunk(fleet, tmp_path):
    folder, output = tmp_path / "in", tmp_path / "out"
    save(folder / "a.pdf", pdf("One two three. Four five six.", "Seven eight."))
    save(folder / "b.md", "Nine ten.\n\nEleven twelve thirteen.")
    save(folder / "c.pdf", "not a PDF")
    options = {"model": "m", "task": "embed", "documents": True, "chunk_tokens": 4, "keep": "text"}

    def run(**more):
        return fleet.client.run(folder, output, **options | more)

    assert run(limit=2).ok == 2
    summary = run()
    assert (summary.resumed, summary.ok, summary.failed) == (2, 5, 1)
    with pytest.raises(InvalidRequest, match="chunk_tokens was 4 and is now 5"):
        run(chunk_tokens=5)
    save(folder / "b.md", "Nine ten.\n\nEleven was edited.")
    assert run(update=True).prompt_tokens == 3
    columns = ["source", "page", "chunk", "start", "end", "text"]
    rows = pq.read_table(output).sort_by([("source", "ascending"), ("row", "ascending")]).select(columns)
    assert [tuple(row.values()) for row in rows.to_pylist()] == [
        ("a.pdf", 1, 0, 0, 14, "One two three."),
        ("a.pdf", 1, 1, 15, 29, "Four five six."),
        ("a.pdf", 2, 2, 31, 43, "Seven eight."),
        ("b.md", None, 0, 0, 9, "Nine ten."),
        ("b.md", None, 1, 11, 29, "Eleven was edited."),
        ("c.pdf", None, None, None, None, None),
    ]
