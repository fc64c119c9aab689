"""CSV and TSV, parsed by the standard library. Every cell is text: `NA`, `null` and `007` mean themselves."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

import pyarrow as pa

from stokehold.bulk.cells import Cells, batched, is_text, not_text
from stokehold.bulk.sources.csv_header import NO_DELIMITER, Header, find_header
from stokehold.bulk.sources.isolated.titles import fits
from stokehold.bulk.sources.reader import Reader
from stokehold_core.jobs.errors import InvalidRequest

MAX_ROW_LENGTH = 2**23  # characters
_HEAD_LENGTH = 2**20  # characters in which the header is looked for
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_QUOTING = 'put the whole cell in quotes, and write a quote inside it as ""'


@dataclass(slots=True)
class Record:
    line: int  # the number of its first line
    lines: list[str]  # as they stand in the file
    cells: list[str] | None  # None if its quotes are broken, or it is over the limit


class CsvReader(Reader):
    def open(self) -> None:
        file, reading = self.file, self.file.reading
        # The module's own limit is 128 KiB a cell, and can be set only for the whole process.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
        head = io.StringIO(file.head(_HEAD_LENGTH), newline="").readlines()
        header = find_header(self.name, head, reading.delimiter)
        if header is None and any(map(str.strip, file.text(MAX_ROW_LENGTH, newline=""))):
            raise InvalidRequest(f"{self.name}: its first lines are blank: move the header to the top")
        self.header = header or Header(0, 0, NO_DELIMITER, [])
        self.columns = self.header.columns
        self.schema = pa.schema([(name, pa.string()) for name in self.columns])

        is_tsv = file.format == "tsv" if len(self.columns) == 1 else self.header.delimiter == "\t"
        quotes_all = bool(header) and head[self.header.start].startswith('"')
        self._may_be_unquoted = is_tsv and not quotes_all and reading.format != "csv"
        if any(line.strip() for line in head[: self.header.start]):
            self.notes["title"] = (
                f"the header is on line {self.header.start + 1}; what is above it is left out"
            )

    def read(self, columns: list[str]) -> Iterator[Cells]:
        positions = self.positions(columns)
        names = [self.columns[at] for at in positions]
        for batch in batched(self._rows(positions), itemgetter(0)):
            _, faults, *cells = zip(*batch, strict=True)
            data = pa.record_batch([pa.array(column, pa.string()) for column in cells], names)
            yield Cells(data, {index: fault for index, fault in enumerate(faults) if fault})

    def _rows(self, positions: list[int]) -> Iterator[tuple[Any, ...]]:
        """Each row's length in the file, its fault, and then its cells at these positions."""
        for record in self.row_records():
            text, fault = "".join(record.lines), self._fault(record)
            row: list[Any] = [None] * len(positions)
            if record.cells and not fault:
                row = [record.cells[at] for at in positions]
                if not (text.isascii() or all(map(is_text, row))):
                    row = [cell if is_text(cell) else None for cell in row]
                    fault = not_text(self.file.reading.encoding)
            yield len(text), fault, *row

    def _fault(self, record: Record) -> str | None:
        cells, width = record.cells, len(self.columns)
        if cells is None:
            return f"line {record.line}: a quote does not close at the end of its cell: {_QUOTING}"
        if len(cells) != width and not fits(cells, self.columns):
            return f"the header has {width} cells, but this row has {len(cells)}: check its quotes"
        return None

    def row_records(self) -> Iterator[Record]:
        """The records that are rows. Refuses the file where it cannot tell which line starts the next."""
        rows = empty = first_empty = 0
        for record in self._tsv_records() if self._may_be_unquoted else self._records():
            if record.cells is None:
                self._check_is_one_line(record, rows + 1)
            elif is_blank(record.cells, len(self.columns)):
                if record.cells:
                    empty, first_empty = empty + 1, first_empty or record.line
                    self.notes["empty"] = f"rows of empty cells left out: {empty}, from line {first_empty}"
                continue
            rows += 1
            yield record

    def _check_is_one_line(self, record: Record, row: int) -> None:
        if sum(map(len, record.lines)) > MAX_ROW_LENGTH:
            raise InvalidRequest(
                f"{self.name}: row {row}, on line {record.line}, is over the limit of "
                f"{MAX_ROW_LENGTH >> 20} MiB for a CSV row: check its quotes, or use JSONL or Parquet"
            )
        if len(record.lines) > 1:
            raise InvalidRequest(
                f"{self.name}: a quote in the row on line {record.line} does not close at the end of a cell "
                f"(read as far as line {record.line + len(record.lines) - 1}): {_QUOTING}"
            )

    def _records(self) -> Iterator[Record]:
        lines = islice(self.file.text(MAX_ROW_LENGTH + 1, newline=""), self.header.end, None)
        taken: list[str] = []  # the lines of the record that is being parsed
        length = 0

        def take_line() -> str:
            nonlocal length
            taken.append(next(lines))
            length += len(taken[-1])
            if length > MAX_ROW_LENGTH:
                raise csv.Error
            return taken[-1]

        delimiter, is_padded = self.header.delimiter, self.header.is_padded
        reader = csv.reader(iter(take_line, ""), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
        number = self.header.end + 1
        while True:
            try:
                cells = next(reader)
            except csv.Error:
                cells = None
            except StopIteration:
                return
            yield Record(number, taken, cells)
            number, taken, length = number + len(taken), [], 0

    def _tsv_records(self) -> Iterator[Record]:
        """Spreadsheets quote some cells of a TSV. Most programs never do, so a stray quote is text."""
        for record in self._records():
            if self._fault(record) or (len(record.lines) > 1 and self._joins_rows(record)):
                for number, line in enumerate(record.lines, record.line):
                    yield Record(
                        number, [line], self._tsv_cells(line) if len(line) <= MAX_ROW_LENGTH else None
                    )
            else:
                yield record

    def _joins_rows(self, record: Record) -> bool:
        """Whether the lines where its quote opens and closes are whole rows by themselves."""
        first, last = self._tsv_cells(record.lines[0]), self._tsv_cells(record.lines[-1])
        if not (fits(first, self.columns) and fits(last, self.columns)):
            return False
        lines = f"lines {record.line} to {record.line + len(record.lines) - 1}"
        # With one column any line is a whole row, and one that starts with a tab may be indented text.
        if (len(self.columns) == 1 or not last[0]) and self.file.reading.format != "tsv":
            raise InvalidRequest(
                f"{self.name}: {lines} may hold one quoted cell, or a row each: "
                "give the format csv for one cell, or tsv for a row each"
            )
        self.notes.setdefault(
            "quotes", f"{lines} are a row each; with the format csv, quotes would join them"
        )
        return True

    def _tsv_cells(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split(self.header.delimiter)
        cells = [cell.lstrip(" ") for cell in cells] if self.header.is_padded else cells
        return [cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell for cell in cells]


def is_blank(cells: list[str], width: int) -> bool:
    """In a file of one column, `""` is a row with an empty text."""
    return not "".join(cells).strip() and not (width == 1 and cells == [""])
