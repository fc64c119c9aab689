"""Tells a table's header from the title above it, by the shape of the rows and never by a column's name."""

import re

HEADER_LINES = 50  # how far down the header may stand
HEAD_ROWS = 2 * HEADER_LINES  # that are looked at

_MOST_PHRASES = 3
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
    names = [rows[header][at] for at in filled[header]]
    title = [[rows[index][at] for at in places] for index, places in filled.items() if index < header]
    last_blank = max((index for index in range(header) if index not in filled), default=-1)
    touching = [filled[index] for index in range(last_blank + 1, header)]
    widest = max(map(len, title))
    if is_number(names[0]):
        return False
    if len(names) == widest == 1:
        return _is_under_phrases(names[0], [text for [text] in title], is_apart=not touching)
    if widest >= len(names) or (len(title[0]) > 1 and set(title[0]) <= set(names)):  # a header, repeated
        return False
    for places in touching:  # which may name groups of columns, but not the last columns, as pandas does
        if 2 * len(places) > len(names) or places[0] + len(places) > filled[header][-1]:
            return False
    below = [index for index in filled if index > header]
    if not below:
        return widest == 1 and not touching and not any(map(is_number, names))
    fitting = sum(len(filled[index]) > widest and fits(rows[index], rows[header]) for index in below)
    return fitting >= max(len(touching), len(below) / 2)


def _is_under_phrases(name: str, title: list[str], *, is_apart: bool) -> bool:
    """In one column, widths tell nothing. Its name is one word, under comments or a few phrases."""
    are_comments = all(text.startswith(("# ", "sep=")) for text in title)
    are_phrases = is_apart and len(title) <= _MOST_PHRASES and all(" " in text for text in title)
    return " " not in name and (are_comments or are_phrases)


def fits(row: list[str], header: list[str]) -> bool:
    """Empty cells at the end of a row, or of the header, do not count."""
    return not any(row[len(header) :]) and not any(header[len(row) :])
