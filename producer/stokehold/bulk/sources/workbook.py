"""A workbook's rows: of the first sheet that has the input's column, and of each with the same header."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from stokehold.bulk.cells import Cells, SheetCell, find, fold, spellings_of
from stokehold.bulk.child import map_ahead
from stokehold.bulk.row_sizes import cuts
from stokehold.bulk.sources.isolated import UnreadableFile
from stokehold.bulk.sources.isolated.titles import HEAD_ROWS
from stokehold.bulk.sources.reader import Reader, extracted


class WorkbookReader(Reader):
    def open(self) -> None:
        sheets = [SimpleNamespace(**table) for table in self._extracted("sheets:find_tables")]
        if not sheets:
            return
        if not (headed := [sheet for sheet in sheets if sheet.columns]):
            raise UnreadableFile(f"no sheet has a header in its first {HEAD_ROWS} rows")
        first = max(headed, key=lambda sheet: (self.file.reading.fits(sheet.columns), sheet.is_visible))
        self._sheets = [sheet for sheet in headed if _kind(sheet) == _kind(first)]
        self.columns, self.rows = first.columns, sum(sheet.rows for sheet in self._sheets)
        for sheet in self._sheets:
            if sheet.has_title:
                line = self._line(sheet, sheet.header + 1)
                self.notes[f"title {sheet.name}"] = f"the header is row {line}; the rows above are skipped"
            if sheet.strays:
                where = f"{len(sheet.strays):,}, from row {self._line(sheet, sheet.strays[0])}"
                self.notes[f"strays {sheet.name}"] = f"rows with unread cells right of the header: {where}"
        if others := ", ".join(sheet.name for sheet in sheets if sheet not in self._sheets):
            names = ", ".join(repr(sheet.name) for sheet in self._sheets)
            self.notes["sheets"] = f"read the sheet {names}, and not {others}"

    def read(self, columns: list[str]) -> Iterator[Cells]:
        present, wanted = spellings_of(columns, self.columns), []
        for sheet in self._sheets:
            positions = [sheet.columns.index(find(name, sheet.columns)) for name in present]
            wanted.append((sheet.name, sheet.header, len(sheet.columns), positions))
        tables = self._extracted("sheets:read_columns", sheets=wanted)
        if unformatted := sum(table["unformatted"] for table in tables):
            self.notes["formats"] = f"numbers sent as stored, as their format is unreadable: {unformatted}"
        for sheet, table in zip(self._sheets, tables, strict=True):
            cells, lines = [SheetCell(*cell[:3]) for cell in table["cells"]], table["lines"]
            numbers = np.array(table["numbers"], np.int64).reshape(len(lines), len(present))
            lengths = np.array([len(cell.shown or "") for cell in cells], np.int64)
            for rows in cuts(lengths[numbers].sum(axis=1)):
                own = (map(cells.__getitem__, row) for row in numbers[rows].tolist())
                records = [dict(zip(present, row, strict=True)) for row in own]
                yield Cells(records, lines=[self._line(sheet, line) for line in lines[rows]])

    def _extracted(self, action: str, **arguments: Any) -> Any:
        """On a thread of its own, so that the process which holds the workbook ends at once."""
        [result] = map_ahead(lambda content: extracted(action, content, **arguments), [self.content()])
        return result

    def _line(self, sheet: SimpleNamespace, line: int) -> int | str:
        return line if len(self._sheets) == 1 else f"{line} of {sheet.name}"


def _kind(sheet: SimpleNamespace) -> tuple[bool, list[str]]:
    return sheet.is_visible, sorted(fold(name) for name in sheet.columns if name)
