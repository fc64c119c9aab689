"""A workbook's rows: of the first sheet that has the input's column, and of each with the same header."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stokehold.bulk.options import RunOptions
from stokehold.bulk.read.chunks import CHUNK_BYTES, Cell, Chunk, find, fold, spellings_of
from stokehold.bulk.read.extractors import UnreadableFile, content_of, extracted
from stokehold.bulk.read.prompts import Prompts
from stokehold.bulk.read.read_ahead import map_ahead
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.row_sizes import cuts
from stokehold.bulk.read.sources import Source
from stokehold.bulk.read.titles import HEAD_ROWS, header_index
from stokehold_core.jobs.errors import InvalidRequest


class _Sheet(NamedTuple):
    name: str
    header: int  # the index of its row
    columns: list[str]
    is_visible: bool
    has_title: bool


class SheetReader(Reader):
    def __init__(self, source: Source, options: RunOptions) -> None:
        self.name, self._source = source.name, source
        self.columns = []
        self._sheets: list[_Sheet] = []
        self._notes: dict[str, str] = {}  # by subject, since a file may be read more than once
        _apart(partial(self._choose_sheets, Prompts(options).fits))

    def _choose_sheets(self, has_input: Callable[[list[str]], bool]) -> None:
        sheets, others = [], []
        for name, is_visible, head in extracted(
            "sheets:read_heads", content_of(self._source), rows=HEAD_ROWS
        ):
            others += [name] if head else []
            if (header := header_index(head)) is not None:
                columns = head[header][: max(at for at, cell in enumerate(head[header], 1) if cell)]
                sheets.append(_Sheet(name, header, columns, is_visible, any(map(any, head[:header]))))
        if others and not sheets:
            raise UnreadableFile(f"no sheet has a header in its first {HEAD_ROWS} rows")
        if not sheets:
            return
        first = max(sheets, key=lambda sheet: (has_input(sheet.columns), sheet.is_visible))
        self.columns = first.columns
        self._sheets = [sheet for sheet in sheets if _kind(sheet) == _kind(first)]
        self.rows = sum(len(found["lines"]) for found in self._extracted([]))
        for sheet in self._sheets:
            others.remove(sheet.name)
            if sheet.has_title:
                self._notes[f"title {sheet.name}"] = (
                    f"the header is row {self._line(sheet, sheet.header + 1)}; the rows above are skipped"
                )
        if others:
            names = ", ".join(repr(sheet.name) for sheet in self._sheets)
            self._notes["sheets"] = f"read the sheet {names}, and not {', '.join(others)}"

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        present = spellings_of(columns, self.columns)
        try:
            tables = _apart(partial(self._extracted, present)) if self._sheets else []
        except UnreadableFile as error:
            raise InvalidRequest(f"{self.name} cannot be read a second time: {error}") from None
        unformatted = 0
        for sheet, table in zip(self._sheets, tables, strict=True):
            cells, lines = [Cell(*cell) for cell in table["cells"]], table["lines"]
            numbers = np.array(table["numbers"], np.int64).reshape(len(lines), len(present))
            if unformatted := unformatted + np.array([cell.is_unformatted for cell in cells])[numbers].sum():
                self._notes["formats"] = (
                    f"numbers sent as stored, as their format is unreadable: {unformatted}"
                )
            lengths = np.array([len(cell.shown or "") for cell in cells], np.int64)
            for rows in cuts(lengths[numbers].sum(axis=1), CHUNK_BYTES):
                records = [
                    dict(zip(present, map(cells.__getitem__, row), strict=True))
                    for row in numbers[rows].tolist()
                ]
                yield Chunk(records, lines=[self._line(sheet, line) for line in lines[rows]])

    def _extracted(self, names: list[str]) -> Any:
        sheets = [
            {
                "name": sheet.name,
                "header": sheet.header,
                "width": len(sheet.columns),
                "columns": [sheet.columns.index(find(name, sheet.columns) or name) for name in names],
            }
            for sheet in self._sheets
        ]
        return extracted("sheets:read_columns", content_of(self._source), sheets=sheets)

    def _line(self, sheet: _Sheet, line: int) -> int | str:
        return line if len(self._sheets) == 1 else f"{line} of {sheet.name}"

    def notes(self) -> list[str]:
        return [f"{self.name}: {note}" for note in list(self._notes.values())]


def _kind(sheet: _Sheet) -> tuple[bool, list[str]]:
    return sheet.is_visible, sorted(fold(name) for name in sheet.columns if name)


def _apart(work: Callable[[], Any]) -> Any:
    """On a thread of its own, so that the process which holds the workbook ends at once."""
    [result] = map_ahead(lambda work: work(), [work])
    return result
