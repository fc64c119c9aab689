"""Files with one row on each line: plain text and JSONL."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jiter import from_json

from stokehold.bulk.places import Place
from stokehold.bulk.read.chunks import CHUNK_BYTES, CHUNK_ROWS, Chunk, is_text, not_text
from stokehold.bulk.read.extractors import UnreadableFile
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.sources import Source
from stokehold_core.jobs.errors import InvalidRequest

MAX_LINE_LENGTH = 2**27  # characters
MAX_LINE_VALUES = 2**22  # parsed, each takes some 70 bytes, however few it took in the file


class TextReader(Reader):
    """Each line that is not blank is a row, with the one column `text`."""

    def __init__(self, source: Source) -> None:
        source.check_is_text()
        self.name, self._source = source.name, source
        self.columns = ["text"]

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        return _line_chunks(self._source, lambda line: {"text": line})


class JsonlReader(Reader):
    """Line by line, since Arrow's reader fails a whole block for one bad line."""

    def __init__(self, source: Source) -> None:
        source.check_is_text()
        self.name, self._source = source.name, source
        first = next(self.chunks([]), Chunk([]))
        self.columns = first.columns
        if len(first) and not self.columns:
            fault = first.line_prefix(0) + first.unreadable.get(0, "it is empty")
            raise InvalidRequest(f"{self.name}: {fault}; JSONL has one JSON object on each line")

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        return _line_chunks(self._source, _json_record)


def jsonl_chunks(file: Place) -> Iterator[Chunk]:
    """The lines of one file, even if none of them can be read."""
    source = Source(file, file.name, "jsonl", file.fs.size(file.path))
    source.check_is_text()
    return _line_chunks(source, _json_record)


def _line_chunks(source: Source, parse: Callable[[str], dict[str, Any]]) -> Iterator[Chunk]:
    return parsed_chunks(_filled_lines(source), parse, source.encoding)


def _filled_lines(source: Source) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(source.lines(MAX_LINE_LENGTH, newline=None), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InvalidRequest(
                f"{source.name}: line {number} is over the limit of {MAX_LINE_LENGTH >> 20} MiB: split it"
            )
        if not line.isspace():
            yield number, line.removesuffix("\n")


def parsed_chunks(
    texts: Iterable[tuple[int | None, str]], parse: Callable[[str], dict[str, Any]], encoding: str
) -> Iterator[Chunk]:
    """Each text comes with its line, or None. One that `parse` refuses with a ValueError fails alone."""
    records: list[dict[str, Any]] = []
    unreadable: dict[int, str] = {}
    numbers: list[int] = []
    size = 0
    try:
        for number, text in texts:
            try:
                if not (text.isascii() or is_text(text)):
                    raise ValueError(not_text(encoding))
                records.append(parse(text))
            except ValueError as error:
                unreadable[len(records)] = str(error)
                records.append({})
            if number:
                numbers.append(number)
            size += len(text)
            if len(records) == CHUNK_ROWS or size > CHUNK_BYTES:
                yield Chunk(records, unreadable, numbers)
                records, unreadable, numbers, size = [], {}, [], 0
    except UnreadableFile as error:
        unreadable[len(records)] = f"the rest of the file cannot be read: {error}"
        records.append({})
    if records:
        yield Chunk(records, unreadable, numbers)


def _json_record(line: str) -> dict[str, Any]:
    record = json_value(line.lstrip("\ufeff"))  # joined files keep their byte-order marks
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    return record


def json_value(text: str) -> Any:
    """Unlike orjson, jiter keeps long integers exact, takes Python's NaN, and notices a repeated key."""
    if has_too_many_values(text):
        raise ValueError(f"over the limit of {MAX_LINE_VALUES:,} commas and brackets: split it")
    try:
        return from_json(text.encode(), cache_mode="keys", catch_duplicate_keys=True)
    except ValueError as error:
        raise ValueError(f"not valid JSON ({str(error).replace('line 1 ', ''):.200})") from None


def has_too_many_values(text: str) -> bool:
    return len(text) > MAX_LINE_VALUES and sum(map(text.count, ",[{")) > MAX_LINE_VALUES
