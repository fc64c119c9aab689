"""What follows from an output's name: its format, and the folder for its lock, checkpoint and drafts."""

import os
import posixpath
from typing import Literal

from stokehold.bulk.places import Place
from stokehold_core.jobs.errors import InvalidRequest

# Whoever gives one of these does not expect a folder of Parquet.
_OTHER_FORMATS = {
    *("json", "ndjson", "jsonlines", "tsv", "psv", "tab", "txt", "text", "md", "html", "xml", "yaml", "yml"),
    *("xls", "xlsx", "xlsm", "ods", "pdf", "docx"),
    *("arrow", "feather", "ipc", "avro", "orc", "lance", "db", "sqlite", "sqlite3", "duckdb", "sql"),
    *("npy", "npz", "h5", "hdf5", "pkl", "pickle", "pt", "safetensors", "faiss", "bin"),
    *("gz", "bz2", "xz", "zst", "zstd", "lz4", "br", "zip", "tar", "tgz", "7z"),
}


def output_format(output: Place) -> Literal["parquet", "jsonl", "csv"]:
    ending = posixpath.splitext(output.name.lower())[1].removeprefix(".")
    if ending == "jsonl":
        return "jsonl"
    if output.fs.isdir(output.path) and (state_folder(output, is_folder=True) / "checkpoint").exists():
        return "parquet"  # a folder that a run has begun resumes under any name
    if ending in _OTHER_FORMATS:
        choices = "name a file ending in .jsonl or .csv, or a folder for Parquet"
        raise InvalidRequest(f"{output}: a run does not write .{ending} files; {choices}")
    return "csv" if ending == "csv" else "parquet"


def state_folder(output: Place, *, is_folder: bool) -> Place:
    """Beside the output, since Polars reads no folder that holds anything but the table.

    One that has begun inside a folder of Parquet stays there until its run has ended.
    """
    if not is_folder:
        return Place(output.fs, f"{output.path}.run")
    inside = output / "_run"
    return inside if (inside / "checkpoint").exists() else beside(output) or inside


def beside(folder: Place) -> Place | None:
    """None for a whole bucket or disk, and where nothing can be written beside the folder."""
    path = os.path.realpath(folder.path) if folder.is_local else folder.path
    state = Place(folder.fs, f"{path}.run")
    if not folder.is_local:
        return state if "/" in path else None
    parent = os.path.dirname(path)
    is_closed = os.path.exists(parent) and not os.access(parent, os.W_OK) and not state.exists()
    return None if is_closed or os.path.ismount(path) else state
