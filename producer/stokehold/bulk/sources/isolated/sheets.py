"""A workbook's sheets. Each cell gives its value, and the text that it shows."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import python_calamine_plus as calamine
import xlfmt

from . import UnreadableFile
from .titles import HEAD_ROWS, header_index

_ERROR = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|BLOCKED)!|NAME\?)|Err:\d{3}")
_ODS_NO_TEXT = re.compile(r"(-?PT\d[\d.HMS]*)?")  # how calamine gives a duration, or an error
_NOT_CALCULATED = "a formula with no saved value: open the file in a spreadsheet, and save it"
_LOCAL_DATES = (14, 22)  # the ids of the formats that each reader's own settings fill in
# xlfmt drops the dots of dd.mm.yyyy, and takes a locale such as [$-409] for a dollar sign.
_MISTAKEN = re.compile(r'\[\$-[^\]]*\]|("[^"]*"|\\.|\[[^\]]*\])|(?<=[dmyhDMYH])(\.)')
_GENERAL = "General"
_NAME_LENGTH = 1000  # characters of a cell that may be a column's name
_MARGIN = 1000  # columns to the right of a header in which stray cells are looked for

Merge = tuple[tuple[int, int], tuple[int, int]]  # the row and column of its first cell, and of its last


class _Stored(NamedTuple):
    """A cell that is not empty."""

    value: Any
    format: str | None  # None if it cannot be read
    shown: str | None = None  # if the file holds it


class _Workbook:
    def __init__(self, file: bytes) -> None:
        try:
            self.book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(file))
        except calamine.PasswordError:
            raise UnreadableFile("it has a password: save it without one") from None
        self._file = file
        self._parts = zipfile.ZipFile(io.BytesIO(file)).namelist() if file.startswith(b"PK") else []

    def sheet(self, name: str, width: int | None = None) -> tuple[Iterable[dict[int, _Stored]], list[Merge]]:
        """Each row's cells by column, and the merged ranges."""
        if not self._parts:
            return self._xls(name)
        if "content.xml" in self._parts:
            return self._ods(name)
        if "xl/workbook.bin" in self._parts:
            return ({at: _Stored(value, None) for at, value in row} for row in self._values(name)), []
        stream: Any = self.book.stream_sheet_by_name(name, rich=True, max_col=width - 1 if width else None)
        formats = [_format(style["number_format_id"], style["number_format"]) for style in stream.styles]
        rows = (
            {
                cell.column: _Stored(cell.value, formats[cell.style_id] if cell.style else _GENERAL)
                for cell in row
                if cell.value != "" or (cell.formula and cell.data_type == "n")
            }
            for row in stream
        )
        return rows, stream.merged_cell_ranges

    def plain_rows(self, name: str, width: int) -> Iterable[list[Any]]:
        """Only the values, which is quicker. Streamed rows are all as wide as the widest, so they are cut."""
        try:
            widest = len(next(self.book.stream_sheet_by_name(name), ()))
            return self.book.stream_sheet_by_name(name, max_col=width - 1 if widest > width else None)
        except calamine.StreamingNotSupported:
            return self.book.get_sheet_by_name(name).to_python(skip_empty_area=False)

    def _values(self, name: str) -> Iterator[list[tuple[int, Any]]]:
        for row in self.book.get_sheet_by_name(name).to_python(skip_empty_area=False):
            yield [(at, value) for at, value in enumerate(row) if value != ""]

    def _xls(self, name: str) -> tuple[Iterable[dict[int, _Stored]], list[Merge]]:
        book = self._xls_book
        sheet = book.sheet_by_name(name)
        formats = [_format(xf.format_key, book.format_map[xf.format_key].format_str) for xf in book.xf_list]
        rows = (
            {at: _Stored(value, formats[sheet.cell_xf_index(index, at)]) for at, value in row}
            for index, row in enumerate(self._values(name))
        )
        return rows, [((top, left), (end - 1, right - 1)) for top, end, left, right in sheet.merged_cells]

    def _ods(self, name: str) -> tuple[Iterable[dict[int, _Stored]], list[Merge]]:
        """The file holds each cell's text too."""
        rows = [{at: _Stored(value, None) for at, value in row} for row in self._values(name)]
        merges = []
        for index, slots in enumerate(self._ods_tables[name].grid if name in self._ods_tables else []):
            if index == len(rows):
                rows.append({})
            for at, cell in ((at, slot.cell) for at, slot in enumerate(slots) if slot.cell):
                if (cell.row_span, cell.col_span) != (1, 1):
                    merges.append(((index, at), (index + cell.row_span - 1, at + cell.col_span - 1)))
                value = rows[index][at].value if at in rows[index] else ""
                is_text = isinstance(value, str) and not _ODS_NO_TEXT.fullmatch(value)
                if not is_text and (shown := _text(cell.blocks)):
                    rows[index][at] = _Stored(shown if value == "" else value, None, shown)
        return rows, merges

    @cached_property
    def _xls_book(self) -> Any:
        import xlrd

        return xlrd.open_workbook(file_contents=self._file, formatting_info=True, ragged_rows=True)

    @cached_property
    def _ods_tables(self) -> dict[str, Any]:
        import anydoc

        tables: dict[str, Any] = {}
        name = self.book.sheet_names[0]  # a workbook of one sheet has no heading
        for block in anydoc.to_document(self._file, "ods").blocks:
            if block.kind == "heading":
                name = _text([block])
            elif block.table:
                tables[name] = block.table
        return tables


def find_tables(file: bytes) -> list[dict[str, Any]]:
    """Of each sheet that is not empty. One with no header has no columns."""
    workbook, tables = _Workbook(file), []
    for sheet in workbook.book.sheets_metadata:
        if sheet.typ == calamine.SheetTypeEnum.WorkSheet and (head := _head(workbook, sheet.name)):
            table = {"name": sheet.name, "is_visible": sheet.visible == calamine.SheetVisibleEnum.Visible}
            tables.append(table | _table_in(workbook, sheet.name, head))
    return tables


def _head(workbook: _Workbook, name: str) -> list[list[str]]:
    cells, merges = workbook.sheet(name)
    head = [
        {at: (_cell(cell)[1] or "").strip()[:_NAME_LENGTH] for at, cell in row.items()}
        for row in islice(cells, HEAD_ROWS)
    ]
    for (top, left), (bottom, _) in merges:  # a name that spans rows stands in the last of them
        if top < bottom < len(head):
            head[bottom][left] = head[top].pop(left, "")
    width = max((at + 1 for row in head for at in row), default=0)
    return [[row.get(at, "") for at in range(width)] for row in head]


def _table_in(workbook: _Workbook, name: str, head: list[list[str]]) -> dict[str, Any]:
    """`strays` are the lines with cells to the right of the header."""
    if (header := header_index(head)) is None:
        return {"columns": []}
    width, rows, strays = max(at for at, cell in enumerate(head[header], 1) if cell), 0, []
    for line, row in islice(enumerate(workbook.plain_rows(name, width + _MARGIN), 1), header + 1, None):
        inside, outside = row[:width], row[width:]
        rows += inside.count("") < len(inside)
        if outside.count("") < len(outside):
            strays.append(line)
    place = {"header": header, "has_title": any(map(any, head[:header]))}
    return place | {"columns": head[header][:width], "rows": rows, "strays": strays}


def read_columns(file: bytes, sheets: list[tuple[str, int, int, list[int]]]) -> list[dict[str, Any]]:
    workbook = _Workbook(file)
    return [_columns(workbook, *sheet) for sheet in sheets]


def _columns(workbook: _Workbook, name: str, header: int, width: int, wanted: list[int]) -> dict[str, Any]:
    """Equal cells are sent once: `numbers` has the place in `cells` of each row's wanted cells, in turn."""
    known: dict[tuple[type, _Stored | None], int] = {}  # with its value's type, since True == 1
    lines, numbers = [], []
    rows = _with_merges(*workbook.sheet(name, width), width)
    for line, row in islice(enumerate(rows, 1), header + 1, None):
        if row and min(row) < width:
            lines.append(line)
            cells = map(row.get, wanted)
            numbers += [known.setdefault((type(cell and cell.value), cell), len(known)) for cell in cells]
    read = [_cell(cell) for _, cell in known]
    unformatted = sum(read[number][3] for number in numbers)
    return {"lines": lines, "numbers": numbers, "cells": read, "unformatted": unformatted}


def _with_merges(
    rows: Iterable[dict[int, _Stored]], merges: list[Merge], width: int
) -> Iterator[dict[int, _Stored]]:
    """Each cell of a merged range has the value of the first."""
    waiting = sorted(merges, reverse=True)
    spanning: dict[int, tuple[int, _Stored]] = {}  # by column, with its last row
    for index, own in enumerate(chain(rows, repeat(None))):
        while own is not None and waiting and waiting[-1][0][0] == index:
            (_, left), (bottom, right) = waiting.pop()
            if left in own:
                spanning |= dict.fromkeys(range(left, min(right + 1, width)), (bottom, own[left]))
        spanning = {at: span for at, span in spanning.items() if span[0] >= index}
        if own is None and not spanning:
            return
        yield (own or {}) | {at: cell for at, (_, cell) in spanning.items()}


def _format(id: int, code: str | None) -> str:
    code = _MISTAKEN.sub(lambda part: part[1] or ("\\." if part[2] else ""), code or "")
    return _GENERAL if id in _LOCAL_DATES or code.upper() in ("", "GENERAL", "@") else code


def _text(blocks: list[Any]) -> str:
    return "".join(inline.text or "" for block in blocks for inline in block.content or ())


def _cell(cell: _Stored | None) -> tuple[Any, str | None, str | None, bool]:
    """Its value, its text, its error, and whether its format could not be followed."""
    if cell is None:
        return None, None, None, False
    value = cell.value
    if isinstance(value, str) and (not value or _ERROR.fullmatch(value)):
        return None, value, f"the error {value}" if value else _NOT_CALCULATED, False
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)  # a workbook has only floats
    elif isinstance(value, date | time | timedelta):
        value = str(value) if isinstance(value, timedelta) else value.isoformat()
    # General is all 15 digits that a spreadsheet keeps, not as many as fit in the column.
    text = f"{value:.15G}" if isinstance(value, float) else str(value)
    if isinstance(value, float) and 1e-10 < abs(value) < 1e21:
        text = f"{Decimal(text):f}"
    if cell.format == _GENERAL or isinstance(value, bool):
        return value, text.upper() if isinstance(value, bool) else text, None, False
    shown = cell.shown or _formatted(cell)
    if shown is None:
        return value, text, None, not isinstance(cell.value, str)
    return value, text if shown.strip() == text.strip() else shown.strip(), None, False  # formats pad cells


def _formatted(cell: _Stored) -> str | None:
    value = cell.value / timedelta(days=1) if isinstance(cell.value, timedelta) else cell.value
    try:
        shown = cell.format and str(xlfmt.format_value(value, cell.format))
    except (ValueError, ArithmeticError, LookupError):
        return None
    return None if shown == "########" else shown  # as for a time below zero
