"""What follows from an output's name: its format, and the folder for its lock, checkpoint and drafts."""

import os
import posixpath

from stokehold.bulk.places import Place
from stokehold.bulk.sinks.csv import CsvSink
from stokehold.bulk.sinks.jsonl import JsonlSink
from stokehold.bulk.sinks.parquet import ParquetSink
from stokehold_core.jobs.errors import InvalidRequest

Sink = JsonlSink | ParquetSink

# Whoever gives one of these does not expect a folder of Parquet.
_OTHER_FORMATS = {
    *("json", "ndjson", "jsonlines", "tsv", "psv", "tab", "txt", "text", "md", "html", "xml", "yaml", "yml"),
    *("xls", "xlsx", "xlsm", "ods", "pdf", "docx"),
    *("arrow", "feather", "ipc", "avro", "orc", "lance", "db", "sqlite", "sqlite3", "duckdb", "sql"),
    *("npy", "npz", "h5", "hdf5", "pkl", "pickle", "pt", "safetensors", "faiss", "bin"),
    *("gz", "bz2", "xz", "zst", "zstd", "lz4", "br", "zip", "tar", "tgz", "7z"),
}


def sink_at(output: Place, *, locked: bool) -> Sink:
    ending = posixpath.splitext(output.name.lower())[1].removeprefix(".")
    state = Place(output.fs, f"{output.path}.run")
    if ending == "jsonl":
        return JsonlSink(output, state, locked=locked)
    assert locked, "only JSONL drops the rows that a stale runner repeats"
    if (output / "_run/checkpoint").exists():  # it stays inside until the run has ended
        return ParquetSink(output, output / "_run")
    # A folder that a run has begun resumes under any name.
    is_begun = output.fs.isdir(output.path) and ((beside(output) or state) / "checkpoint").exists()
    if ending in _OTHER_FORMATS and not is_begun:
        choices = "name a file ending in .jsonl or .csv, or a folder for Parquet"
        raise InvalidRequest(f"{output}: a run does not write .{ending} files; {choices}")
    if ending == "csv" and not is_begun:
        return CsvSink(output, state)
    return ParquetSink(output, beside(output) or output / "_run")


def beside(folder: Place) -> Place | None:
    """The place for a run's own files, since Polars reads no folder that holds anything but the table.

    None for a whole bucket or disk, and where nothing can be written beside the folder.
    """
    path = os.path.realpath(folder.path) if folder.is_local else folder.path
    state = Place(folder.fs, f"{path}.run")
    if not folder.is_local:
        return state if "/" in path else None
    parent = os.path.dirname(path)
    is_closed = os.path.exists(parent) and not os.access(parent, os.W_OK) and not state.exists()
    return None if is_closed or os.path.ismount(path) else state
