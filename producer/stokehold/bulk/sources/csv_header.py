"""Finds a CSV's header and its delimiter, from the shape of its first lines."""

import csv
from itertools import islice
from typing import NamedTuple

from stokehold.bulk.sources.isolated.titles import HEAD_ROWS, fits, header_index, is_number
from stokehold_core.jobs.errors import InvalidRequest

DELIMITERS = ",;\t|"
NO_DELIMITER = "\ud800"  # no decoded file holds it; in a file of one column, commas are text


class Header(NamedTuple):
    start: int  # the number of lines above it
    end: int  # the number of lines above the first row
    delimiter: str
    columns: list[str]
    is_padded: bool = False  # with a space after each delimiter, as prose has
    fit: float = 1  # the share of the first rows that have its width

    @property
    def rank(self) -> tuple[bool, int, float, bool]:
        """Of two ways to split a file, the higher is the likelier."""
        is_table = self.fit == 1 if self.is_padded else self.fit > 0.5
        return is_table, -self.start, self.fit, not self.is_padded


def find_header(name: str, head: list[str], delimiter: str | None) -> Header | None:
    text = "".join(head[:HEAD_ROWS])
    ways = (_header_by(head, own, is_named=bool(delimiter)) for own in delimiter or DELIMITERS if own in text)
    wide = [way for way in ways if way and len(way.columns) > 1]
    header = max(wide, key=lambda way: way.rank) if wide else _header_by(head, NO_DELIMITER, is_named=True)
    if header is None:
        return None
    if len(tied := [way for way in wide if way.rank == header.rank]) > 1:
        choices = " or at ".join(repr(way.delimiter) for way in tied)
        raise InvalidRequest(f"{name}: line {header.start + 1} splits at {choices}: name the delimiter")
    _check_quotes(name, head, header)
    return header


def _header_by(head: list[str], delimiter: str, *, is_named: bool) -> Header | None:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, starts = [], [0]
    for cells in islice(reader, HEAD_ROWS):
        rows.append([cell.strip() for cell in cells])
        starts.append(reader.line_num)
    padded = [_is_padded(head[start], delimiter) for start in starts[:-1]]
    shapes = rows
    if 2 * sum(padded) <= sum(len(row) > 1 for row in rows):  # so the commas of "Sales, May" are prose
        shapes = [
            [" ".join(row).strip()] if is_prose else row for row, is_prose in zip(rows, padded, strict=True)
        ]
    if (index := header_index(shapes)) is None:
        return None
    first = next(at for at, row in enumerate(rows) if any(row))
    if index > first and len(rows[index]) > 1 and not is_named:
        # A word with rows right under it may as well be the header of one column, whose texts hold commas.
        may_be_header = all(cell and " " not in cell for cell in rows[first]) and any(rows[first + 1])
        if (may_be_header or padded[index]) and not _names_numbers(rows[index:]):
            index = first
    below = [row for row in rows[index + 1 :] if any(row)]
    fit = sum(fits(row, rows[index]) for row in below) / len(below) if below else 1
    columns = [cell.encode(errors="replace").decode() for cell in rows[index]]
    return Header(starts[index], starts[index + 1], delimiter, columns, padded[index], fit)


def _is_padded(line: str, delimiter: str) -> bool:
    return delimiter in line and all(cell.startswith(" ") for cell in line.split(delimiter)[1:])


def _names_numbers(rows: list[list[str]]) -> bool:
    """Whether the first row has only words, and the next has a number."""
    return [any(map(is_number, row)) for row in rows if any(row)][:2] == [False, True]


def _check_quotes(name: str, head: list[str], header: Header) -> None:
    """A quote that is left open would take the rows under it into a column's name."""
    lines = head[header.start : header.end]
    try:
        if len(lines) > 1:
            next(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise InvalidRequest(
            f"{name}: a quote in the header, on line {header.start + 1}, does not close"
        ) from None
