"""The kinds of file that a run reads. A new format is a reader and an entry in this table."""

import os
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from stokehold.bulk.places import Location
from stokehold.bulk.sources.columnar import ArrowReader, ParquetReader
from stokehold.bulk.sources.csv import CsvReader
from stokehold.bulk.sources.documents import DocumentReader, GeotiffReader, ImageReader, RecordingReader
from stokehold.bulk.sources.file import File, Reading, inner_ending
from stokehold.bulk.sources.lines import JsonReader, TextReader
from stokehold.bulk.sources.reader import Reader
from stokehold.bulk.sources.workbook import WorkbookReader
from stokehold_core.extras import require_modules
from stokehold_core.jobs.errors import InvalidRequest

NO_FORMAT = "its ending names no format"
TABLES = ("parquet", "jsonl", "json", "csv", "tsv", "text", "excel", "arrow")  # which a user may name

# A folder's files of these kinds are left out, unless the user asks for the kind.
_ASKED_FOR_BY = {
    "documents": "--documents",
    "scenes": "--images --task plugin",
    "images": "--images",
    "audio": "--audio",
    "excel": "--format excel",
    "arrow": "--format arrow",
}
_DISTRIBUTIONS = {"PIL": "pillow", "anydoc": "firecrawl-anydoc"}  # by module, where the names differ
_version = cache(version)  # each look-up takes milliseconds


class Format(NamedTuple):
    endings: str
    reader: type[Reader]
    kind: str | None = None
    modules: str = ""  # that it needs of the documents extra


FORMATS = {
    "parquet": Format(".parquet .pq .parq", ParquetReader),
    "jsonl": Format(".jsonl .ndjson", JsonReader),
    "json": Format(".json", JsonReader),
    "csv": Format(".csv", CsvReader),
    "tsv": Format(".tsv", CsvReader),
    "text": Format(".txt .text", TextReader),
    "excel": Format(
        ".xlsx .xlsm .xlsb .xls .ods", WorkbookReader, "excel", "python_calamine_plus xlfmt xlrd anydoc"
    ),
    "arrow": Format(".arrow .arrows .feather .ipc", ArrowReader, "arrow"),
    "prose": Format(".md .markdown .mdx .rst .txt .text", DocumentReader, "documents"),
    "html": Format(".html .htm", DocumentReader, "documents", "turbohtml w3lib roman_numerals"),
    "word": Format(".docx", DocumentReader, "documents", "anydoc lxml mammoth roman_numerals"),
    "pdf": Format(".pdf", DocumentReader, "documents", "pypdfium2 roman_numerals"),
    "image": Format(".png .jpg .jpeg .webp .gif .bmp .tif .tiff", ImageReader, "images", "PIL"),
    "pages": Format(".pdf", ImageReader, "images", "pypdfium2 roman_numerals PIL"),
    "geotiff": Format(".tif .tiff", GeotiffReader, "scenes"),
    "audio": Format(".wav .mp3 .flac .ogg .oga .opus .m4a .aac .aiff .mp4 .webm", RecordingReader, "audio"),
}
_ENDINGS = {name: format.endings.split() for name, format in FORMATS.items()}


def kind_of(reading: Reading) -> str | None:
    """What the user asked for: whole files of some kind, or tables of one format."""
    if reading.images:
        return "scenes" if reading.scenes else "images"
    return "audio" if reading.audio else "documents" if reading.documents else reading.format


def kind_named_by(data: Any) -> dict[str, Any]:
    """To name report.pdf or *.xlsx is to ask for that kind of file. Gives the option that does so."""
    if not isinstance(data, str | os.PathLike):
        return {}
    place = Location.at(data)
    kind = next((FORMATS[format].kind for format in _formats_of(place.name)), None)
    if kind is None or place.fs.isdir(place.path):
        return {}
    return {"format": kind} if kind in TABLES else {kind: True}


def format_of(name: str, reading: Reading) -> str:
    """How this run reads the file: empty if it does not."""
    kind = kind_of(reading)
    if kind and kind not in _ASKED_FOR_BY:
        return kind
    return next((format for format in _formats_of(name) if FORMATS[format].kind == kind), "")


def why_left_out(name: str, reading: Reading) -> str:
    ways = [
        f"with {_ASKED_FOR_BY[kind]}" if kind else f"without {_ASKED_FOR_BY[kind_of(reading) or '']}"
        for kind in (FORMATS[format].kind for format in _formats_of(name))
    ]
    return f"it is read {', or '.join(ways)}" if ways else NO_FORMAT


def _formats_of(name: str) -> list[str]:
    own = inner_ending(name)
    return [format for format, endings in _ENDINGS.items() if own in endings]


def libraries_for(files: list[File]) -> dict[str, str]:
    """The version of each that these files need. Refuses them if one is missing."""
    modules = sorted({module for file in files for module in FORMATS[file.format].modules.split()})
    require_modules(*modules)
    names = (_DISTRIBUTIONS.get(module, module) for module in ("stokehold", *modules))
    return {name: _version(name) for name in names}


def open_readers(files: list[File]) -> list[Reader]:
    """A table that cannot be opened borrows the columns of one that can. With none, the run is refused."""
    readers = [FORMATS[file.format].reader(file) for file in files]
    columns = next((reader.columns for reader in readers if reader.columns), [])
    for reader in (reader for reader in readers if reader.fault):
        if not columns:
            raise InvalidRequest(f"{reader.name}: {reader.fault}")
        reader.columns = columns
    return readers
