"""Whether the rows that release 0.1 read are the rows that are read today. If not, its run cannot resume."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest

import orjson

from stokehold.bulk.cells import find, fold
from stokehold.bulk.sources import Source
from stokehold.bulk.sources.file import File
from stokehold.bulk.sources.lines import JsonArrayReader, JsonlReader
from stokehold.bulk.sources.reader import refusing
from stokehold.bulk.sources.tables.csv import CsvReader, is_blank
from stokehold.bulk.sources.tables.csv_header import DELIMITERS
from stokehold.bulk.sources.tables.titles import HEADER_LINES

READER_VERSION = 2
_OLD_NO_DELIMITER = "\x1f"


def misreading(source: Source, old_files: Collection[str], named: list[str], reads: list[str]) -> str | None:
    """`named` are the columns that the user named, and `reads` are all that the run may use."""
    for name in source.files:
        reader, fault = source.readers.get(name), None
        with refusing(name):
            if name not in old_files:
                fault = "it did not read this file, which is new, or in a linked folder or an archive"
            elif isinstance(reader, CsvReader):
                fault = _csv_fault(reader, reads)
            elif isinstance(reader, JsonArrayReader):
                fault = "it took each line of the array for a row"
            elif isinstance(reader, JsonlReader):
                fault = _jsonl_fault(reader, named)
        if fault:
            return f"the release that began it read {name} otherwise: {fault}"
    return None


def _jsonl_fault(reader: JsonlReader, columns: list[str]) -> str | None:
    for cells in reader.read(columns) if columns else ():
        for name in columns:
            try:
                orjson.dumps(cells.values(name))
            except orjson.JSONEncodeError:
                return f"it rounded the integers of over 64 bits in {name!r}"
    return None


def _csv_fault(reader: CsvReader, columns: list[str]) -> str | None:
    above, delimiter, cells = _old_header(reader.file)
    is_padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    header = reader.header
    if above != header.start or (len(header.columns) > 1 and delimiter != header.delimiter):
        return f"it took line {above + 1} for the header, split at {delimiter!r}"
    used = {fold(name) for name in columns if find(name, reader.columns)}
    positions = [index for index, name in enumerate(reader.columns) if fold(name) in used]
    old_rows = _old_rows(reader.file, above, delimiter, len(cells), is_padded)
    for number, (old, record) in enumerate(zip_longest(old_rows, reader.row_records()), 1):
        if old is None or record is None or record.cells is None or len(old) != len(record.cells):
            return f"it found other rows, from row {number}"
        if any(old[at] != record.cells[at] for at in positions if at < len(old)):
            return f"it changed the quotes, spaces or line ends in row {number}"
    return None


def _old_header(file: File) -> tuple[int, str, list[str]]:
    """It split each line into as many cells as it could, and took the wider of the first two that fit."""
    with file.open_text(newline=None) as text:
        head = [line[: 2**16] for line in islice(text, HEADER_LINES)]
    splits = []
    for number, line in enumerate(head):
        ways = [(number, delimiter, _split(line, delimiter)) for delimiter in _OLD_NO_DELIMITER + DELIMITERS]
        splits.append(max(ways, key=lambda way: len(way[2])))
    fitting = [split for split in splits if file.reading.fits([cell.strip(' "') for cell in split[2]])]
    return max(fitting[:2] or splits[:1], key=lambda split: len(split[2]))


def _old_rows(file: File, above: int, delimiter: str, width: int, is_padded: bool) -> Iterator[list[str]]:
    """It forgave broken quotes, made every line end LF, and removed padding after splitting the rows."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        with file.open_text(newline=None) as text:
            for line in islice(text, above + 1, None):
                taken.append(line)
                yield line

    try:
        for cells in csv.reader(lines(), delimiter=delimiter):
            if is_padded and len(cells) != width:
                cells = _split("".join(taken), delimiter, padded=True)
            elif is_padded:
                cells = [_unpadded(cell) for cell in cells]
            taken.clear()
            if not is_blank(cells, width):
                yield cells
    except csv.Error:  # a cell over the limit, at which that release stopped too
        return


def _unpadded(cell: str) -> str:
    return "".join(_split(cell, _OLD_NO_DELIMITER, padded=True)) if cell.startswith(" ") else cell


def _split(line: str, delimiter: str, *, padded: bool = False) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded), [])
    except csv.Error:
        return [line]
