"""Makes a row of each chunk of a long text."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import orjson

from stokehold.bulk.batch import Batch, Step
from stokehold.bulk.cells import PAGE, Cells, batched, find, fold, is_text
from stokehold.bulk.child import ChildEnded, Children, map_ahead
from stokehold.bulk.row_sizes import row_bytes
from stokehold.bulk.steps.split.splitter import Span, split_texts
from stokehold_core.jobs.errors import StokeholdError

CHUNK_COLUMNS = ("chunk", "start", "end")

_SHARE_ROWS, _SHARE_BYTES = 64, 2**20  # that one process cuts at a time

# For each row and each of its prompts: the prompt's text before, between and after the places of a chunk.
Frames = list[list[list[str]]]


class TokenBudget(NamedTuple):
    """How a model counts, and how much a run may give it."""

    tokenizer: str
    tokens: int  # what the model takes, less special tokens, a chat template and the answer
    prefix: str = ""  # the model's own prompt, which the worker puts before each text
    lower_case: bool = False


class _Long(NamedTuple):
    """A batch of rows that are to be cut."""

    source: str
    column: str  # that holds the texts, in the batch's own spelling
    texts: list[Any]
    frames: Frames
    rest: Cells  # the other columns, which each chunk gets a copy of
    rest_bytes: list[int]


class Split(Step):
    """Rows are numbered anew, so that `row` counts chunks. A row that cannot be cut keeps its place."""

    def __init__(
        self,
        budget: TokenBudget | None,
        tokens: int,
        overlap: int,
        text_column: Callable[[str], str],
        frames: Callable[[Cells, str], Frames],
    ) -> None:
        """`text_column` goes by a source's name. Without a `budget`, the step cannot be applied."""
        self._budget, self._tokens, self._overlap = budget, tokens, overlap
        self._text_column, self._frames = text_column, frames
        self.growth = 1.0  # rows given for each row taken, so far

    def notes(self) -> list[str]:
        if self._budget and self._budget.tokens < self._tokens:
            return [f"chunks have {self._budget.tokens} tokens at most, so that they fit the model"]
        return []

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        assert self._budget
        tokenizer, room, prefix, lower_case = self._budget
        sizes: Any = {"most": self._tokens, "overlap": self._overlap, "room": room}
        splitters = Children(split_texts, tokenizer=tokenizer, lower_case=lower_case, prefix=prefix, **sizes)
        taken, given, last_rows = 0, 0, dict[str, int]()
        spans: list[list[Span]] = []
        for long, found in map_ahead(lambda share: _cut(*share, splitters), self._shares(batches)):
            spans += found
            if len(spans) < len(long.texts):
                continue
            taken, given = taken + len(spans), given + sum(len(own) or 1 for own in spans)
            self.growth = given / taken
            for cells in _as_rows(long, spans):
                last = last_rows.get(long.source, 0)
                last_rows = {long.source: last + len(cells)}
                yield Batch.numbered(long.source, last + 1, cells)
            spans = []

    def _shares(self, batches: Iterator[Batch]) -> Iterator[tuple[_Long, list[int]]]:
        for batch in batches:
            cells, source = batch.cells, batch.table["source"][0].as_py()
            assert cells is not None
            column = self._text_column(source)
            texts, frames, rest = cells.values(column), self._frames(cells, column), _without(cells, column)
            for index, text in enumerate(texts):
                if fault := _fault_of(text, frames[index]):
                    rest.unreadable.setdefault(index, f"{column} {fault}")
            long = _Long(source, find(column, cells.columns) or column, texts, frames, rest, _row_bytes(rest))
            sizes = [size + len(str(text)) for size, text in zip(long.rest_bytes, texts, strict=True)]
            for indices in batched(range(len(cells)), sizes.__getitem__, _SHARE_BYTES, _SHARE_ROWS):
                yield long, indices


def own_name(column: str) -> str:
    """An input's column that has the name of a chunk's gets `input_` before it, as a kept one would."""
    return f"input_{column}" if fold(column) in CHUNK_COLUMNS else column


def _fault_of(text: Any, frames: list[list[str]]) -> str | None:
    if text is None:
        return "is missing or null"
    if not isinstance(text, str) or not all(map(is_text, chain([text], *frames))):
        return "is not text, so it cannot be cut into chunks"
    return None if text.strip() else "is empty"


def _cut(long: _Long, indices: list[int], splitters: Children) -> tuple[_Long, list[list[Span]]]:
    unreadable = long.rest.unreadable
    sound = [index for index in indices if index not in unreadable]
    texts = orjson.dumps([(long.texts[index], long.frames[index]) for index in sound])
    try:
        spans = dict(zip(sound, splitters.call(texts, pages=long.rest.page_starts), strict=True))
    except ChildEnded as ended:
        # To fail these rows instead would give the later rows other numbers when the run resumes.
        said = f"the process that cuts chunks died (exit code {ended}); the same command resumes the run"
        raise StokeholdError(said) from None
    for index in (index for index in sound if not spans[index]):
        unreadable[index] = "no text fits in a chunk: raise --chunk-tokens, or shorten the template"
    return long, [spans.get(index, []) for index in indices]


def _as_rows(long: _Long, spans: list[list[Span]]) -> Iterator[Cells]:
    added = [long.column, *CHUNK_COLUMNS, *([PAGE.name] if long.rest.page_starts else [])]

    def chunks() -> Iterator[tuple[Any, ...]]:
        """Each has its row's index, and then the added cells."""
        for index, found in enumerate(spans):
            if not found:
                yield index, *[None] * len(added)
            for number, (start, end, page) in enumerate(found):
                yield index, long.texts[index][start:end], number, start, end, page

    def size(chunk: tuple[Any, ...]) -> int:
        return long.rest_bytes[int(chunk[0])] + len(chunk[1] or "")

    for some in batched(chunks(), size):
        indices, *values = ([chunk[at] for chunk in some] for at in range(1 + len(added)))
        yield long.rest.take(indices).with_columns(dict(zip(added, values, strict=True)))


def _without(cells: Cells, column: str) -> Cells:
    """The columns that no chunk replaces, under their `own_name`."""
    dropped = {fold(column), *([PAGE.name] if cells.page_starts else [])}
    if isinstance(cells.data, list):
        data = [{own_name(k): v for k, v in row.items() if fold(k) not in dropped} for row in cells.data]
    else:
        others = cells.data.drop_columns([find(column, cells.columns)])
        data = others.rename_columns(list(map(own_name, others.schema.names)))
    return replace(cells, data=data)


def _row_bytes(cells: Cells) -> list[int]:
    if isinstance(cells.data, list):
        return [len(str(record)) for record in cells.data]
    return list(map(int, row_bytes(cells.data)))
