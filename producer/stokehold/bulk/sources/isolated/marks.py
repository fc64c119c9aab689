"""How plain text spells what every format can show: 10^6, H_2O, ~~struck~~, list numbers and tables."""

import re
from collections.abc import Iterable

from roman_numerals import MAX, RomanNumeral

# Each pair encloses text until `spelled` sees it whole. Unicode keeps these characters for such use.
RAISED, LOWERED, STRUCK = "\ufdd0{}\ufdd1", "\ufdd2{}\ufdd3", "\ufdd4{}\ufdd5"

_MARK = re.compile("[\ufdd0-\ufdd5]")
_BETWEEN_LIKE_MARKS = re.compile("\ufdd1\ufdd0|\ufdd3\ufdd2|\ufdd5\ufdd4")
_INNERMOST = re.compile(r"([\ufdd0\ufdd2\ufdd4])([^\ufdd0-\ufdd5]*)[\ufdd1\ufdd3\ufdd5](?=(\d?))")
_NEEDS_NO_MARK = re.compile(r"\W*|st|nd|rd|th|\[.*\]")
_NUMBER = re.compile(r"[-+\u2212]?\d+")


def spelled(text: str) -> str:
    if not _MARK.search(text):
        return text
    text, count = _BETWEEN_LIKE_MARKS.sub("", text), 1
    while count:
        text, count = _INNERMOST.subn(_spelling, text)
    return _MARK.sub("", text)


def _spelling(match: re.Match[str]) -> str:
    mark, text, next_digit = match.groups()
    inner = text.strip()
    if mark == STRUCK[0]:
        return text.replace(inner, f"~~{inner}~~", 1) if inner else text
    if _NEEDS_NO_MARK.fullmatch(inner):
        return text
    sign = "^" if mark == RAISED[0] else "_"
    is_plain = _NUMBER.fullmatch(inner) and not next_digit
    return text.replace(inner, sign + inner if is_plain else f"{sign}({inner})", 1)


def check_box(is_checked: bool) -> str:
    return "☒" if is_checked else "☐"


def numeral(number: int, style: str) -> str:
    """`style` is a name of CSS's, such as lower-alpha or upper-roman."""
    text = str(number)
    if 0 < number <= MAX and style.endswith("roman"):
        text = RomanNumeral(number).to_lowercase()
    elif number > 0 and style.endswith(("alpha", "latin")):
        rounds, letter = divmod(number - 1, 26)
        text = (numeral(rounds, style) if rounds else "") + chr(ord("a") + letter)
    return text.upper() if style.startswith("upper") else text


def table(rows: Iterable[list[str]]) -> str:
    """A line for each row, in which an empty cell keeps its place. A lone cell is only a frame."""
    lines = (
        cells[0] if len(cells) == 1 else " | ".join(" ".join(cell.split()) for cell in cells)
        for cells in rows
    )
    return "\n".join(line for line in lines if line.strip("| "))
