"""Plain text and JSONL, with a row on each line, and a JSON array, whose items are read as such lines are."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jiter import from_json

from stokehold.bulk.cells import Cells, batched, is_text, not_text
from stokehold.bulk.places import Location
from stokehold.bulk.sources.file import File, Reading, inner_ending
from stokehold.bulk.sources.isolated import UnreadableFile
from stokehold.bulk.sources.reader import Reader
from stokehold_core.jobs.errors import InvalidRequest

MAX_LINE_LENGTH = 2**27  # characters
MAX_LINE_VALUES = 2**22  # parsed, each takes some 70 bytes, however few it took in the file

_ARRAY_START = re.compile(r'\s*\[\s*[{"\]]')
_BEFORE_FIRST, _BEFORE_NEXT, _END = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*"), re.compile(r"\s*\]\s*")
_PIECE_LENGTH = 2**20  # characters of an array that are read at a time
_LONGEST_TOKEN = 16  # of those that fail, or pass for another, when a piece ends inside them

# It only finds where an item ends, so it takes all that it can, and keeps nothing.
_skip_item = json.JSONDecoder(strict=False, object_pairs_hook=len, parse_int=len).raw_decode


class TextReader(Reader):
    """Each line that is not blank is a row, with the one column `text`."""

    def open(self) -> None:
        self.file.head()
        self.columns = ["text"]

    def read(self, columns: list[str]) -> Iterator[Cells]:
        return _parsed(self.file, _filled_lines(self.file), lambda line: {"text": line})


class JsonReader(Reader):
    """Row by row, since Arrow's reader fails a whole block for one bad line."""

    def open(self) -> None:
        starts_array = bool(_ARRAY_START.match(self.file.head()))
        self.is_array = starts_array and (self.file.format == "json" or inner_ending(self.name) == ".json")
        first = next(self.read([]), Cells([]))
        self.columns = first.columns
        if len(first) and not self.columns:
            fault = first.line_prefix(0) + first.unreadable.get(0, "its objects are empty")
            if self.is_array:
                raise UnreadableFile(fault)
            raise InvalidRequest(f"{self.name}: {fault}; JSONL has one JSON object on each line")

    def read(self, columns: list[str]) -> Iterator[Cells]:
        file, faults = self.file, list[str]()
        if self.is_array:
            yield from _parsed(file, _items(file, faults.append), _item_record)
        else:
            yield from _parsed(file, _filled_lines(file), _line_record)
        if faults:
            raise UnreadableFile(f"the rest of the file cannot be read: {faults[0]}")


def jsonl_cells(place: Location) -> Iterator[Cells]:
    """The lines of one file, even if none of them can be read."""
    file = File(place, place.name, "jsonl", Reading(), place.fs.size(place.path))
    file.head()
    return _parsed(file, _filled_lines(file), _line_record)


def _filled_lines(file: File) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.text(MAX_LINE_LENGTH + 1, newline=None), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InvalidRequest(
                f"{file.name}: line {number} is over the limit of {MAX_LINE_LENGTH >> 20} MiB: split it"
            )
        if not line.isspace():
            yield number, line.removesuffix("\n")


def _items(file: File, on_fault: Callable[[str], None]) -> Iterator[tuple[None, str]]:
    """Each item's text, as far as the next can be found."""
    pieces = file.text(_PIECE_LENGTH, "", io.TextIOWrapper.read)
    text, at, separator = "", 0, _BEFORE_FIRST
    while True:
        fault = None
        try:
            if not (before := separator.match(text, at)):
                raise json.JSONDecodeError("Expecting a comma", text, len(text) - len(text[at:].lstrip()))
            end = _skip_item(text, before.end())[1]
        except json.JSONDecodeError as error:
            fault, end = error.msg, len(text) if error.msg.startswith("Unterminated") else error.pos
        except RecursionError:
            fault, end = "an item is nested too deep", at
        if end + _LONGEST_TOKEN > len(text):
            if excess := _excess(rest := text[at:]):
                return on_fault(f"an item is {excess}")
            # Twice as much, so that a long item is not parsed once for each piece.
            if more := "".join(next(pieces, "") for _ in range(1 + len(rest) // _PIECE_LENGTH)):
                text, at = rest + more, 0
                continue
        if before and not fault:
            yield None, text[before.end() : end]
            at, separator = end, _BEFORE_NEXT
        elif _END.fullmatch(text, before.end() if before else at) and not any(map(str.strip, pieces)):
            return None
        else:
            return on_fault(f"not valid JSON ({fault})")


def _parsed(
    file: File, texts: Iterable[tuple[int | None, str]], parse: Callable[[str], dict[str, Any]]
) -> Iterator[Cells]:
    """Each text comes with its line, or None. One that `parse` refuses with a ValueError fails alone."""
    for batch in batched(texts, lambda numbered: len(numbered[1])):
        records, unreadable = list[dict[str, Any]](), {}
        for _, text in batch:
            try:
                if not (text.isascii() or is_text(text)):
                    raise ValueError(not_text(file.reading.encoding))
                records.append(parse(text))
            except ValueError as error:
                unreadable[len(records)] = str(error)
                records.append({})
        yield Cells(records, unreadable, [number for number, _ in batch if number])


def _line_record(line: str) -> dict[str, Any]:
    record = _json_value(line.lstrip("\ufeff"))  # joined files keep their byte-order marks
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    return record


def _item_record(item: str) -> dict[str, Any]:
    """A string is the column `text`."""
    value = _json_value(item)
    if not isinstance(value, dict | str):
        raise ValueError("not a JSON object or string")
    return value if isinstance(value, dict) else {"text": value}


def _json_value(text: str) -> Any:
    """Unlike orjson, jiter keeps long integers exact, takes Python's NaN, and notices a repeated key."""
    if len(text) > MAX_LINE_VALUES and (excess := _excess(text)):
        raise ValueError(f"{excess}: split it")
    try:
        return from_json(text.encode(), cache_mode="keys", catch_duplicate_keys=True)
    except ValueError as error:
        raise ValueError(f"not valid JSON ({str(error).replace('line 1 ', ''):.200})") from None


def _excess(text: str) -> str | None:
    if len(text) > MAX_LINE_LENGTH:
        return f"over the limit of {MAX_LINE_LENGTH >> 20} MiB"
    if sum(map(text.count, ",[{")) > MAX_LINE_VALUES:
        return f"over the limit of {MAX_LINE_VALUES:,} commas and brackets"
    return None
