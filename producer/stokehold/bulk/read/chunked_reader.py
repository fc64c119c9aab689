"""Makes a row of each piece of a long text. Users call these chunks; here `Chunk` is a batch of rows."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
from more_itertools import constrained_batches

from stokehold.bulk.options import RunOptions
from stokehold.bulk.read.chunks import CHUNK_BYTES, CHUNK_ROWS, Chunk, find, fold, is_text
from stokehold.bulk.read.document_reader import PAGE
from stokehold.bulk.read.prompts import Prompts
from stokehold.bulk.read.read_ahead import map_ahead
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.splitters import ModelRoom as ModelRoom
from stokehold.bulk.read.splitters import Span, Text
from stokehold_core.jobs.errors import InvalidRequest

CHUNK_COLUMNS = ("chunk", "start", "end")

_ROWS_PER_THREAD = 64


class ChunkedReader(Reader):
    """`room` is None if the input is only to be checked."""

    def __init__(self, reader: Reader, options: RunOptions, room: ModelRoom | None) -> None:
        self._reader, self._options, self._room = reader, options, room
        self._prompts = Prompts(options, reader.columns)
        named = [*self._prompts.named, *self._prompts.system_columns]
        if clash := next((name for name in named if own_name(name) != name), None):
            raise InvalidRequest(f"chunks add a column called {clash!r}, so the prompt cannot use that name")
        self.name = reader.name
        self.columns = [*map(own_name, reader.columns), *CHUNK_COLUMNS] if reader.columns else []
        if reader.schema is not None:
            fields = [field.with_name(own_name(field.name)) for field in reader.schema]
            self.schema = pa.schema(fields + [pa.field(name, pa.int64()) for name in CHUNK_COLUMNS])
        self._column = self._prompts.text_column(reader.name, reader.columns) if reader.columns else ""

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        for chunk in self._reader.chunks([*columns, *CHUNK_COLUMNS]):
            texts = chunk.values(self._column)
            questions = self._prompts.questions or [self._prompts]
            frames = zip(*(question.frames(chunk, self._column) for question in questions), strict=True)
            rows = [Text(text, list(own), chunk.page_starts) for text, own in zip(texts, frames, strict=True)]
            split = partial(self._split_rows, chunk, rows)
            firsts = range(0, len(chunk), _ROWS_PER_THREAD)
            spans = chain.from_iterable(map_ahead(split, firsts)) if len(firsts) > 1 else split(0)
            yield from self._as_rows(chunk, texts, list(spans))

    def preview(self, columns: list[str]) -> Iterator[Chunk]:
        for chunk in self._reader.preview([*columns, *CHUNK_COLUMNS]):
            numbers = {name: [0] * len(chunk) for name in CHUNK_COLUMNS}
            yield _with_columns(chunk, list(range(len(chunk))), numbers)

    def notes(self) -> list[str]:
        return self._reader.notes()

    def _split_rows(self, chunk: Chunk, rows: list[Text], first: int) -> list[list[Span]]:
        """A row that cannot be split gets no spans, and is marked as unreadable."""
        assert self._room
        assert self._options.chunk_tokens
        indices = range(first, min(first + _ROWS_PER_THREAD, len(chunk)))
        for index in indices:
            if fault := self._fault_of(rows[index]):
                chunk.unreadable.setdefault(index, fault)
        sound = {index: rows[index] for index in indices if index not in chunk.unreadable}
        found = self._room.split(
            list(sound.values()), self._options.chunk_tokens, self._options.chunk_overlap
        )
        spans = dict(zip(sound, found, strict=True))
        for index in sound:
            if not spans[index]:
                chunk.unreadable[index] = (
                    "no text fits in a chunk: raise --chunk-tokens, or shorten the template"
                )
        return [spans.get(index, []) for index in indices]

    def _fault_of(self, row: Text) -> str | None:
        text: Any = row.text
        if text is None:
            return f"{self._column} is missing or null"
        if not isinstance(text, str) or not all(map(is_text, chain([text], *row.frames))):
            return f"{self._column} is not text, so it cannot be cut into chunks"
        return None if text.strip() else f"{self._column} is empty"

    def _as_rows(self, chunk: Chunk, texts: list[Any], spans: list[list[Span]]) -> Iterator[Chunk]:
        """A row with no spans keeps its place."""
        rest = _without(chunk, self._column)
        spelling = find(self._column, chunk.columns) or self._column
        added = [spelling, *CHUNK_COLUMNS, *([PAGE.name] if chunk.page_starts else [])]
        sizes = _row_sizes(rest)

        def pieces() -> Iterator[tuple[Any, ...]]:
            """Each has its row's index, and then the added cells."""
            for index, found in enumerate(spans):
                if not found:
                    yield index, *[None] * len(added)
                for number, (start, end, page) in enumerate(found):
                    yield index, texts[index][start:end], number, start, end, page

        def size(piece: tuple[Any, ...]) -> int:
            return sizes[int(piece[0])] + len(piece[1] or "")

        for some in constrained_batches(pieces(), CHUNK_BYTES, CHUNK_ROWS, size, strict=False):
            indices, *cells = ([piece[at] for piece in some] for at in range(1 + len(added)))
            yield _with_columns(rest, indices, dict(zip(added, cells, strict=True)))


def own_name(column: str) -> str:
    """An input's column that has the name of a chunk's gets `input_` before it, as a kept one would."""
    return f"input_{column}" if fold(column) in CHUNK_COLUMNS else column


def _row_sizes(chunk: Chunk) -> list[int]:
    """Each piece of a text gets a copy of its row's other columns."""
    if isinstance(chunk.data, list):
        return [len(str(record)) for record in chunk.data]
    return [chunk.data.slice(index, 1).nbytes for index in range(len(chunk))]


def _without(chunk: Chunk, name: str) -> Chunk:
    """The whole text must not be copied for each of its pieces."""
    if isinstance(chunk.data, list):
        data = [{key: value for key, value in row.items() if fold(key) != fold(name)} for row in chunk.data]
    else:
        data = chunk.data.drop_columns([find(name, chunk.columns)])
    return Chunk(data, chunk.unreadable, chunk.lines)


def _with_columns(chunk: Chunk, indices: list[int], added: dict[str, Any]) -> Chunk:
    """The rows at these indices, with more columns."""
    if isinstance(chunk.data, list):
        data = [
            {own_name(key): value for key, value in chunk.data[index].items()}
            | {name: values[row] for name, values in added.items()}
            for row, index in enumerate(indices)
        ]
    else:
        arrays = [column.take(indices) for column in chunk.data.columns] + list(map(pa.array, added.values()))
        data = pa.record_batch(arrays, [*map(own_name, chunk.columns), *added])
    unreadable = {row: chunk.unreadable[at] for row, at in enumerate(indices) if at in chunk.unreadable}
    return Chunk(data, unreadable, chunk.lines and [chunk.lines[index] for index in indices])
