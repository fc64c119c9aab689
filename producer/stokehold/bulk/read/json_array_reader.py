"""A JSON array, whose items are read as the lines of JSONL are. Where it breaks, one failed row ends it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stokehold.bulk.read.chunks import Chunk
from stokehold.bulk.read.extractors import UnreadableFile
from stokehold.bulk.read.line_readers import (
    MAX_LINE_LENGTH,
    MAX_LINE_VALUES,
    has_too_many_values,
    json_value,
    parsed_chunks,
)
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.sources import Source

_ARRAY_START = re.compile(r'\s*\[\s*[{"\]]')
_BEFORE_FIRST, _BEFORE_NEXT, _END = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*"), re.compile(r"\s*\]\s*")
_PIECE_LENGTH = 2**20  # characters
_LONGEST_TOKEN = 16  # of those that fail, or pass for another, when a piece ends inside them

# It only finds where an item ends, so it takes all that it can, and keeps nothing.
_skip_item = json.JSONDecoder(strict=False, object_pairs_hook=len, parse_int=len).raw_decode


def holds_json_array(source: Source) -> bool:
    with source.open_text(None) as text:
        return bool(_ARRAY_START.match(text.read(1024)))


class JsonArrayReader(Reader):
    """Each item is a row: an object, or a string for the column `text`."""

    def __init__(self, source: Source) -> None:
        self.name, self._source = source.name, source
        first = next(self.chunks([]), Chunk([]))
        self.columns = first.columns
        if len(first) and not self.columns:
            raise UnreadableFile(first.unreadable.get(0, "its objects are empty"))

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        return parsed_chunks(_items(self._source), _record, self._source.encoding)


def _record(item: str) -> dict[str, Any]:
    value = json_value(item)
    if not isinstance(value, dict | str):
        raise ValueError("not a JSON object or string")
    return value if isinstance(value, dict) else {"text": value}


def _items(source: Source) -> Iterator[tuple[None, str]]:
    """Each item's text. Raises UnreadableFile where the next cannot be found."""
    pieces = source.pieces(lambda text: text.read(_PIECE_LENGTH), newline="")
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
        if end + _LONGEST_TOKEN > len(text) and (longer := _extended(text[at:], pieces)):
            text, at = longer, 0
        elif before and not fault:
            yield None, text[before.end() : end]
            at, separator = end, _BEFORE_NEXT
        elif _END.fullmatch(text, before.end() if before else at) and not any(map(str.strip, pieces)):
            return
        else:
            raise UnreadableFile(f"not valid JSON ({fault})")


def _extended(text: str, pieces: Iterator[str]) -> str | None:
    """Twice as long, so that a long item is not parsed once for each piece. None at the file's end."""
    if len(text) > MAX_LINE_LENGTH:
        raise UnreadableFile(f"an item is over the limit of {MAX_LINE_LENGTH >> 20} MiB")
    if has_too_many_values(text):
        raise UnreadableFile(f"an item is over the limit of {MAX_LINE_VALUES:,} commas and brackets")
    more = "".join(next(pieces, "") for _ in range(1 + len(text) // _PIECE_LENGTH))
    return text + more if more else None
