"""Which format an output's name asks for."""

import posixpath
from typing import Literal

from stokehold.bulk.places import Place
from stokehold.bulk.write.state import state_folder
from stokehold_core.jobs.errors import InvalidRequest

OutputFormat = Literal["parquet", "jsonl", "csv"]

# Whoever gives one of these does not expect a folder of Parquet.
_OTHER_FORMATS = {
    *("json", "ndjson", "jsonlines", "tsv", "psv", "tab", "txt", "text", "md", "html", "xml", "yaml", "yml"),
    *("xls", "xlsx", "xlsm", "ods", "pdf", "docx"),
    *("arrow", "feather", "ipc", "avro", "orc", "lance", "db", "sqlite", "sqlite3", "duckdb", "sql"),
    *("npy", "npz", "h5", "hdf5", "pkl", "pickle", "pt", "safetensors", "faiss", "bin"),
    *("gz", "bz2", "xz", "zst", "zstd", "lz4", "br", "zip", "tar", "tgz", "7z"),
}


def output_format(output: Place) -> OutputFormat:
    ending = posixpath.splitext(output.name.lower())[1].removeprefix(".")
    if ending == "jsonl":
        return "jsonl"
    # Release 0.1.0 made a folder under any other name, and such a folder still resumes.
    if output.fs.isdir(output.path) and output.fs.exists(
        (state_folder(output, is_folder=True) / "checkpoint").path
    ):
        return "parquet"
    if ending in _OTHER_FORMATS:
        choices = "name a file ending in .jsonl or .csv, or a folder for Parquet"
        raise InvalidRequest(f"{output}: a run does not write .{ending} files; {choices}")
    return "csv" if ending == "csv" else "parquet"
