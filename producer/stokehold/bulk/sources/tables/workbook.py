"""A workbook's rows: of the first sheet that has the input's column, and of each with the same header."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stokehold.bulk.cells import Cells, SheetCell, find, fold, spellings_of
from stokehold.bulk.child import map_ahead
from stokehold.bulk.row_sizes import cuts
from stokehold.bulk.sources.isolated import UnreadableFile
from stokehold.bulk.sources.reader import Reader, extracted
from stokehold.bulk.sources.tables.titles import HEAD_ROWS, header_index
from stokehold_core.jobs.errors import InvalidRequest


class _Sheet(NamedTuple):
    name: str
    header: int  # the index of its row
    columns: list[str]
    is_visible: bool
    has_title: bool

    @property
    def kind(self) -> tuple[bool, list[str]]:
        return self.is_visible, sorted(fold(name) for name in self.columns if name)


class WorkbookReader(Reader):
    def open(self) -> None:
        _on_own_thread(self._choose_sheets)

    def _choose_sheets(self) -> None:
        heads = extracted("sheets:read_heads", self.content(), rows=HEAD_ROWS)
        sheets, others = [], [name for name, _, head in heads if head]
        for name, is_visible, head in heads:
            if (header := header_index(head)) is not None:
                columns = head[header][: max(at for at, cell in enumerate(head[header], 1) if cell)]
                sheets.append(_Sheet(name, header, columns, is_visible, any(map(any, head[:header]))))
        if others and not sheets:
            raise UnreadableFile(f"no sheet has a header in its first {HEAD_ROWS} rows")
        if not sheets:
            return
        first = max(sheets, key=lambda sheet: (self.file.reading.fits(sheet.columns), sheet.is_visible))
        self.columns, self.rows = first.columns, 0
        self._sheets = [sheet for sheet in sheets if sheet.kind == first.kind]
        for sheet, (rows, strays) in zip(self._sheets, self._extracted("count_rows", []), strict=True):
            self.rows += rows
            others.remove(sheet.name)
            if sheet.has_title:
                line = self._line(sheet, sheet.header + 1)
                self.notes[f"title {sheet.name}"] = f"the header is row {line}; the rows above are skipped"
            if strays:
                where = f"{len(strays):,}, from row {self._line(sheet, strays[0])}"
                self.notes[f"strays {sheet.name}"] = f"rows with unread cells right of the header: {where}"
        if others:
            names = ", ".join(repr(sheet.name) for sheet in self._sheets)
            self.notes["sheets"] = f"read the sheet {names}, and not {', '.join(others)}"

    def read(self, columns: list[str]) -> Iterator[Cells]:
        present = spellings_of(columns, self.columns)
        try:
            tables = _on_own_thread(partial(self._extracted, "read_columns", present))
        except UnreadableFile as error:
            raise InvalidRequest(f"{self.name} cannot be read a second time: {error}") from None
        if unformatted := sum(table["unformatted"] for table in tables):
            self.notes["formats"] = f"numbers sent as stored, as their format is unreadable: {unformatted}"
        for sheet, table in zip(self._sheets, tables, strict=True):
            cells, lines = [SheetCell(*cell) for cell in table["cells"]], table["lines"]
            numbers = np.array(table["numbers"], np.int64).reshape(len(lines), len(present))
            lengths = np.array([len(cell.shown or "") for cell in cells], np.int64)
            for rows in cuts(lengths[numbers].sum(axis=1)):
                records = [
                    dict(zip(present, map(cells.__getitem__, row), strict=True))
                    for row in numbers[rows].tolist()
                ]
                yield Cells(records, lines=[self._line(sheet, line) for line in lines[rows]])

    def _extracted(self, action: str, names: list[str]) -> Any:
        sheets = [
            (name, header, len(columns), [columns.index(find(wanted, columns) or wanted) for wanted in names])
            for name, header, columns, *_ in self._sheets
        ]
        return extracted(f"sheets:{action}", self.content(), sheets=sheets)

    def _line(self, sheet: _Sheet, line: int) -> int | str:
        return line if len(self._sheets) == 1 else f"{line} of {sheet.name}"


def _on_own_thread(work: Callable[[], Any]) -> Any:
    """So that the process which holds the workbook ends at once."""
    [result] = map_ahead(lambda work: work(), [work])
    return result
