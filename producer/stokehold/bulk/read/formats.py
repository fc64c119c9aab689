"""The kinds of file that a run reads. A new kind is a reader and an entry in this table."""

import posixpath
from collections.abc import Callable
from typing import NamedTuple

from stokehold.bulk.options import RunOptions
from stokehold.bulk.read.arrow_reader import ArrowReader
from stokehold.bulk.read.audio_reader import AudioReader
from stokehold.bulk.read.csv_reader import CsvReader
from stokehold.bulk.read.document_reader import DocumentReader
from stokehold.bulk.read.image_readers import GeotiffReader, ImageReader
from stokehold.bulk.read.json_array_reader import JsonArrayReader, holds_json_array
from stokehold.bulk.read.line_readers import JsonlReader, TextReader
from stokehold.bulk.read.parquet_reader import ParquetReader
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.sheet_reader import SheetReader
from stokehold.bulk.read.sources import CODECS, Source, ending

NO_FORMAT = "its ending names no format"

_DOCUMENTS, _IMAGES, _SCENES, _AUDIO = "--documents", "--images", "--images --task plugin", "--audio"
_EXCEL, _ARROW = "--format excel", "--format arrow"
_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PROSE_ENDINGS = (".md", ".markdown", ".mdx", ".rst", ".txt", ".text")
_IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_AUDIO_ENDINGS = (".wav", ".mp3", ".flac", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aiff", ".mp4", ".webm")


class FileFormat(NamedTuple):
    endings: tuple[str, ...]
    reader: Callable[[Source, RunOptions], Reader]
    option: str | None = None  # without which a folder's files of this kind are left out
    modules: tuple[str, ...] = ()  # of the documents extra


def _plain(reader: Callable[[Source], Reader]) -> Callable[[Source, RunOptions], Reader]:
    return lambda source, _: reader(source)


def _json_reader(source: Source) -> Reader:
    may_be_array = source.format == "json" or _inner_ending(source.name) == ".json"
    return JsonArrayReader(source) if may_be_array and holds_json_array(source) else JsonlReader(source)


FORMATS = {
    "parquet": FileFormat((".parquet", ".pq", ".parq"), _plain(ParquetReader)),
    "jsonl": FileFormat((".jsonl", ".ndjson"), _plain(_json_reader)),
    "json": FileFormat((".json",), _plain(_json_reader)),
    "csv": FileFormat((".csv",), CsvReader),
    "tsv": FileFormat((".tsv",), CsvReader),
    "text": FileFormat((".txt", ".text"), _plain(TextReader)),
    "excel": FileFormat(
        _WORKBOOK_ENDINGS, SheetReader, _EXCEL, ("python_calamine_plus", "xlfmt", "xlrd", "anydoc")
    ),
    "arrow": FileFormat((".arrow", ".arrows", ".feather", ".ipc"), _plain(ArrowReader), _ARROW),
    "document": FileFormat(_PROSE_ENDINGS, _plain(DocumentReader), _DOCUMENTS),
    "html": FileFormat(
        (".html", ".htm"), _plain(DocumentReader), _DOCUMENTS, ("turbohtml", "w3lib", "roman_numerals")
    ),
    "word": FileFormat(
        (".docx",), _plain(DocumentReader), _DOCUMENTS, ("anydoc", "lxml", "mammoth", "roman_numerals")
    ),
    "pdf": FileFormat((".pdf",), _plain(DocumentReader), _DOCUMENTS, ("pypdfium2", "roman_numerals")),
    "image": FileFormat(_IMAGE_ENDINGS, _plain(ImageReader), _IMAGES, ("PIL",)),
    "pages": FileFormat((".pdf",), _plain(ImageReader), _IMAGES, ("pypdfium2", "PIL")),
    "geotiff": FileFormat((".tif", ".tiff"), _plain(GeotiffReader), _SCENES),
    "audio": FileFormat(_AUDIO_ENDINGS, _plain(AudioReader), _AUDIO),
}


def format_of(name: str, options: RunOptions) -> str | None:
    """How this run reads the file, if it does."""
    asked = _option_in(options)
    if options.format and not asked:
        return options.format
    return next((format for format in _formats_of(name) if FORMATS[format].option == asked), None)


def why_left_out(name: str, options: RunOptions) -> str:
    ways = [
        f"with {option}" if option else f"without {_option_in(options)}"
        for option in (FORMATS[format].option for format in _formats_of(name))
    ]
    return f"it is read {', or '.join(ways)}" if ways else NO_FORMAT


def asking_for(name: str, options: RunOptions) -> RunOptions:
    """To name report.pdf or *.xlsx is to ask for that kind of file."""
    formats = _formats_of(name)
    if options.format or _option_in(options) or not formats:
        return options
    option = FORMATS[formats[0]].option
    if option == _DOCUMENTS:
        return options.changed(documents=True)
    if option == _IMAGES:
        return options.changed(images=True)
    if option == _AUDIO:
        return options.changed(audio=True)
    return options.changed(format=formats[0]) if option else options


def _option_in(options: RunOptions) -> str | None:
    if options.images:
        return _SCENES if options.task == "pool" else _IMAGES
    if options.audio:
        return _AUDIO
    if options.documents:
        return _DOCUMENTS
    return FORMATS[options.format].option if options.format else None


def _formats_of(name: str) -> list[str]:
    own = _inner_ending(name)
    return [format for format, entry in FORMATS.items() if own in entry.endings]


def _inner_ending(name: str) -> str:
    is_packed = ending(name) in CODECS or ending(name) == ".zip"
    return ending(posixpath.splitext(name)[0] if is_packed else name)
