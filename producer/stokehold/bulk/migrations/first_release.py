"""Whether the rows that release 0.1 read are the rows that are read today. If not, its run cannot resume."""

import csv
import io
from collections.abc import Collection
from itertools import islice

import orjson

from stokehold.bulk.cells import fold
from stokehold.bulk.sources import Source
from stokehold.bulk.sources.csv import MAX_ROW_LENGTH, CsvReader, is_blank
from stokehold.bulk.sources.csv_header import DELIMITERS
from stokehold.bulk.sources.file import File
from stokehold.bulk.sources.isolated.titles import HEADER_LINES
from stokehold.bulk.sources.lines import JsonReader
from stokehold.bulk.sources.reader import explaining

READER_VERSION = 2
_OLD_DELIMITERS = "\x1f" + DELIMITERS  # the first stood for none


def misreading(source: Source, old_files: Collection[str], named: list[str], reads: list[str]) -> str | None:
    """`named` are the columns that the user named, and `reads` are all that the run may use."""
    for name in source.files:
        reader, fault = source.readers.get(name), None
        with explaining(name):
            if name not in old_files:
                fault = "it did not read this file, which is new, or in a linked folder or an archive"
            elif isinstance(reader, CsvReader):
                fault = _csv_fault(reader, reads)
            elif isinstance(reader, JsonReader) and reader.is_array:
                fault = "it took each line of the array for a row"
            elif isinstance(reader, JsonReader):
                fault = _jsonl_fault(reader, named)
        if fault:
            return f"the release that began it read {name} otherwise: {fault}"
    return None


def _jsonl_fault(reader: JsonReader, columns: list[str]) -> str | None:
    for cells in reader.read(columns) if columns else ():
        for name in columns:
            try:
                orjson.dumps(cells.values(name))
            except orjson.JSONEncodeError:
                return f"it rounded the integers of over 64 bits in {name!r}"
    return None


def _csv_fault(reader: CsvReader, columns: list[str]) -> str | None:
    header, (above, delimiter) = reader.header, _old_header(reader.file)
    if above != header.start or (len(header.columns) > 1 and delimiter != header.delimiter):
        return f"it took line {above + 1} for the header, split at {delimiter!r}"
    used = [index for index, name in enumerate(header.columns) if fold(name) in map(fold, columns)]
    for number, record in enumerate(reader.row_records(), 1):
        # It made every line end LF, and forgave broken quotes. One that is left open swallows the blank line.
        lines = io.StringIO("".join(record.lines).rstrip("\r\n") + "\n\n", newline=None)
        (old, *rest), new = csv.reader(lines, delimiter=delimiter), record.cells or []
        if header.is_padded and len(new) == len(header.columns):  # it unpadded even the inside of quotes
            old = [cell.lstrip(" ").replace("\r", "") for cell in new]
        is_same_row = rest == [[]] and len(old) == len(new) and not is_blank(old, len(header.columns))
        if not is_same_row or any(old[at] != new[at] for at in used if at < len(new)):
            return f"it changed the quotes, spaces or line ends in row {number}"
    return None


def _old_header(file: File) -> tuple[int, str]:
    """It split each line into as many cells as it could, and took the wider of the first two that fit."""
    head = [line[: 2**16] for line in islice(file.text(MAX_ROW_LENGTH, newline=None), HEADER_LINES)]
    splits = []
    for number, line in enumerate(head):
        ways = [(number, own, next(csv.reader([line], delimiter=own), [])) for own in _OLD_DELIMITERS]
        splits.append(max(ways, key=lambda way: len(way[2])))
    fitting = [split for split in splits if file.reading.fits([cell.strip(' "') for cell in split[2]])]
    return max(fitting[:2] or splits[:1], key=lambda split: len(split[2]))[:2]
