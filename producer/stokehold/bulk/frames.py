"""`client.map`: a run from a table in memory to a table of the same kind."""

import asyncio
import sys
import warnings
from math import prod
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.batch import IDENTITY
from stokehold.bulk.builder import Pipeline
from stokehold.bulk.builder.inputs import columns_read
from stokehold.bulk.cells import find, spellings_of
from stokehold.bulk.column_types import JSON, MISFIT, free_name
from stokehold.bulk.launch import Launch
from stokehold.bulk.options import RunOptions
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.link import Link
from stokehold.temporary import TemporaryStacks
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown
from stokehold_core.logs import inert

_ONLY_FOR_FILES = (
    *("format", "delimiter", "encoding", "documents", "images", "audio"),
    *("limit", "retry_failed", "overwrite", "update", "preview"),
)
_BAR_WIDTH = 24


async def map_table(
    link: Link,
    stacks: TemporaryStacks,
    table: Any,
    progress: bool | None,
    on_progress: OnProgress,
    given: dict[str, Any],
) -> Any:
    frame, fleet_file = _frame_of(table), given.pop("fleet", None)
    options = RunOptions.of(given)
    for name in options.model_fields_set.intersection(_ONLY_FOR_FILES):
        raise InvalidRequest(f"{name} is an option of run, not of map")
    for name in (name for name in options.keep if not find(name, frame.columns)):
        raise InvalidRequest(f"keep: {unknown('column', name, map(str, frame.columns))}")
    rows = await asyncio.to_thread(frame.rows, columns_read(options, frame.columns))
    sink, bar = TableSink("map"), _ProgressBar(progress, on_progress)
    # The table's own columns are put beside the answers afterwards, and so never leave their library.
    launch = Launch(rows, sink, options.model_copy(update={"keep": ()}), fleet_file, bar.show)
    try:
        summary = await launch.to_the_end(link, stacks)
        bar.show(summary)
    finally:
        bar.close()
    _warn_of(summary)
    assert launch.run.pipeline
    kept = spellings_of(options.keep, frame.columns)
    return await asyncio.to_thread(_with_answers, frame, kept, sink.table(), launch.run.pipeline)


def _warn_of(summary: RunSummary) -> None:
    notes = list(summary.notes)
    if summary.cut:
        notes.append(f"{summary.cut:,} answers were cut short: raise max_tokens")
    if summary.failed:
        notes.append(
            f"{summary.failed:,} of {summary.rows:,} rows have an error, such as: {summary.first_error}"
        )
    for note in notes:
        warnings.warn(note, stacklevel=1)


def _with_answers(frame: "_ArrowFrame", chosen: list[str], answers: pa.Table, pipeline: Pipeline) -> Any:
    copies = prod(pipeline.asking.samples.values())
    kept, rows = chosen or frame.columns, answers["row"].to_numpy() - 1
    dropped = [*(field.name for field in IDENTITY), *(step.hash for step in pipeline.asking.answers)]
    for text in pipeline.input.text_columns.values():  # a chunk's text comes back in place of the whole text
        dropped += [] if find(text, kept) else [pipeline.keep.adds[-1].name]
        kept = chosen = [name for name in kept if name != find(text, frame.columns)]
        # Each input row begins with chunk 0, or with a null if it could not be cut.
        begins = answers["chunk"].fill_null(0).to_numpy()[::copies] == 0
        rows = (np.cumsum(begins) - 1)[rows]
    if pipeline.input.text_columns or copies > 1:
        frame = frame.take(rows)
    answers = answers.drop_columns(dropped)
    taken = [*answers.column_names, *frame.columns]
    titles = {name: free_name(name, "input_", taken) for name in kept if name in answers.column_names}
    return frame.beside(answers, chosen if chosen or pipeline.input.text_columns else None, titles)


class _ArrowFrame:
    def __init__(self, table: Any) -> None:
        self._table = table
        self.columns: list[str] = list(table.schema.names)

    def rows(self, columns: list[str]) -> Any:
        return self._table.select(columns)

    def take(self, indices: NDArray[np.int64]) -> Self:
        return type(self)(self._table.take(indices))

    def beside(self, answers: pa.Table, kept: list[str] | None, titles: dict[str, str]) -> Any:
        """The `kept` columns, or all, renamed by `titles`, and then the answers."""
        own = (self._table if kept is None else self._table.select(kept)).rename_columns(titles)
        for field, column in zip(answers.schema, answers.columns, strict=True):
            own = own.append_column(field, column if isinstance(own, pa.Table) else column.combine_chunks())
        return own


class _PolarsFrame(_ArrowFrame):
    def __init__(self, table: Any) -> None:
        self._table, self.columns = table, table.columns

    def rows(self, columns: list[str]) -> Any:
        return self._table[columns]

    def take(self, indices: NDArray[np.int64]) -> Self:
        return type(self)(self._table[indices])

    def beside(self, answers: pa.Table, kept: list[str] | None, titles: dict[str, str]) -> Any:
        polars = sys.modules["polars"]
        names = self.columns if kept is None else kept
        own = [self._table[name].alias(titles.get(name, name)) for name in names]
        return polars.DataFrame([*own, *polars.from_arrow(_json_as_text(answers)).get_columns()])


class _PandasFrame(_ArrowFrame):
    def __init__(self, table: Any) -> None:
        self._table, self.columns = table, list(table.columns)

    def rows(self, columns: list[str]) -> Any:
        try:
            return pa.Table.from_pandas(self._table[columns], preserve_index=False)
        except MISFIT:  # a number among the texts fails only its own row
            values = [self._table[name].array for name in columns]  # `to_dict` would widen a float32
            return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]

    def beside(self, answers: pa.Table, kept: list[str] | None, titles: dict[str, str]) -> Any:
        pandas = sys.modules["pandas"]
        # By default, one null would turn a column of integers into floats.
        nullable = {pa.int32(): "Int32", pa.int64(): "Int64", pa.bool_(): "boolean"}
        dtypes = {type: pandas.api.types.pandas_dtype(name) for type, name in nullable.items()}
        added = _json_as_text(answers).to_pandas(types_mapper=dtypes.get, integer_object_nulls=True)
        own = (self._table if kept is None else self._table[kept]).rename(columns=titles)
        return pandas.concat([own, added.set_axis(own.index)], axis=1)


def _frame_of(table: Any) -> _ArrowFrame:
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _ArrowFrame(table)
    for library, frame in (("pandas", _PandasFrame), ("polars", _PolarsFrame)):
        if library in sys.modules and isinstance(table, sys.modules[library].DataFrame):
            return frame(table)
    raise InvalidRequest(
        f"map takes a pandas or Polars DataFrame or an Arrow table, not {type(table).__name__}"
    )


def _json_as_text(table: pa.Table) -> pa.Table:
    return table.cast(pa.schema(f.with_type(pa.string()) if f.type == JSON else f for f in table.schema))


class _ProgressBar:
    """One line that is written over, which needs no widget in a notebook."""

    def __init__(self, is_shown: bool | None, on_progress: OnProgress) -> None:
        is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._is_shown = is_watched if is_shown is None else is_shown
        self._on_progress = on_progress
        self._width = 0

    def show(self, now: RunSummary) -> None:
        if self._on_progress:
            self._on_progress(now)
        if not self._is_shown:
            return
        done, total = now.ok + now.failed, now.total or 0
        filled = _BAR_WIDTH * done // max(total, 1)
        pace = f"waiting: {now.waiting:.60}" if now.waiting else f"{done / now.seconds:,.0f} rows/s"
        line = inert(f"{'█' * filled:░<{_BAR_WIDTH}} {done:,}/{total:,} rows, {now.failed:,} failed, {pace}")
        self._width = max(self._width, len(line))
        print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr)
