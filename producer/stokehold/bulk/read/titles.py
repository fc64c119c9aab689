"""Tells a table's header from the title above it, by the shape of the rows and never by a column's name."""

import re

HEADER_LINES = 50  # how far down the header may stand
HEAD_ROWS = 2 * HEADER_LINES  # that are looked at

_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")  # or a date


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def header_index(rows: list[list[str]]) -> int | None:
    """The first row that is not blank, unless the rows down to a later one are clearly a title."""
    filled = {
        index: [at for at, cell in enumerate(row) if cell] for index, row in enumerate(rows) if any(row)
    }
    later = [index for index in filled if index < HEADER_LINES][1:]
    under_titles = (index for index in reversed(later) if _is_under_title(rows, filled, index))
    return next(under_titles, min(filled, default=None))


def _is_under_title(rows: list[list[str]], filled: dict[int, list[int]], header: int) -> bool:
    """`filled` has the places of each row's cells, and no blank rows."""
    names = filled[header]
    title = [index for index in filled if index < header]
    below = [index for index in filled if index > header]
    last_blank = max((index for index in range(header) if index not in filled), default=-1)
    touching = [filled[index] for index in title if index > last_blank]
    widest = max(len(filled[index]) for index in title)
    if is_number(rows[header][names[0]]):
        return False
    if len(names) == widest == 1:  # one column: a title is phrases, then a blank row, then one word
        are_phrases = all(" " in rows[index][filled[index][0]] for index in title)
        return are_phrases and not touching and " " not in rows[header][names[0]]
    if widest >= len(names) or any(
        2 * len(cells) > len(names) or cells[-1] >= names[-1] for cells in touching
    ):
        return False
    fitting = sum(len(filled[index]) > widest and fits(rows[index], rows[header]) for index in below)
    return fitting >= max(len(touching), len(below) / 2)


def fits(row: list[str], header: list[str]) -> bool:
    """Empty cells at the end of a row, or of the header, do not count."""
    return not any(row[len(header) :]) and not any(header[len(row) :])
