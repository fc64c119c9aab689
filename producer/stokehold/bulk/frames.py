"""`client.map`: a run from a table in memory to a table of the same kind."""

import asyncio
import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from stokehold.bulk.batch import IDENTITY
from stokehold.bulk.builder import Pipeline
from stokehold.bulk.builder.inputs import columns_read
from stokehold.bulk.cells import find, spellings_of
from stokehold.bulk.column_types import JSON, MISFIT, free_name
from stokehold.bulk.launch import launch
from stokehold.bulk.options import RunOptions
from stokehold.bulk.run import Run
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
_BAR_WIDTH, _LINE_WIDTH = 24, 79


async def map_table(
    link: Link,
    stacks: TemporaryStacks,
    table: Any,
    progress: bool | None,
    on_progress: OnProgress,
    given: dict[str, Any],
) -> Any:
    columns, options = _columns(table), RunOptions.of(given)
    for name in options.model_fields_set.intersection(_ONLY_FOR_FILES):
        raise InvalidRequest(f"{name} is an option of run, not of map")
    for name in (name for name in options.keep if not find(name, columns)):
        raise InvalidRequest(f"keep: {unknown('column', name, map(str, columns))}")
    rows = await asyncio.to_thread(_as_input, _select(table, columns_read(options, columns)))
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    sink, notify = TableSink("map"), partial(_draw_bar, on_progress) if progress else on_progress
    # The table's own columns are put beside the answers afterwards, and so never leave their library.
    run = Run(rows, sink, options.model_copy(update={"keep": ()}), notify)
    try:
        summary = await launch(run, link, stacks)
        if notify:
            notify(summary)
    finally:
        if progress:
            print(file=sys.stderr)
    _warn_of(summary)
    kept = spellings_of(options.keep, columns) or columns
    return await asyncio.to_thread(_with_answers, table, kept, sink.table(), run.pipeline)


def _draw_bar(on_progress: OnProgress, now: RunSummary) -> None:
    """One line that is written over, which needs no widget in a notebook."""
    if on_progress:
        on_progress(now)
    done, total = now.ok + now.failed, now.total or 0
    bar = f"{'█' * (_BAR_WIDTH * done // max(total, 1)):░<{_BAR_WIDTH}}"
    counts = f"{done:,}/{total:,} rows, {now.failed:,} failed"
    pace = f"{done / now.seconds:,.0f} rows/s"
    line = f"{counts}, waiting: {now.waiting}" if now.waiting else f"{bar} {counts}, {pace}"
    print(f"\r{inert(line):{_LINE_WIDTH}.{_LINE_WIDTH}}", end="", file=sys.stderr, flush=True)


def _warn_of(summary: RunSummary) -> None:
    for note in summary.notes:
        warnings.warn(note, stacklevel=1)
    if summary.cut:
        warnings.warn(f"{summary.cut:,} answers were cut short: raise max_tokens", stacklevel=1)
    if summary.failed:
        said = f"{summary.failed:,} of {summary.rows:,} rows have an error, such as: {summary.first_error}"
        warnings.warn(said, stacklevel=1)


def _is_frame(table: Any, library: str) -> bool:
    return library in sys.modules and isinstance(table, sys.modules[library].DataFrame)


def _columns(table: Any) -> list[str]:
    if isinstance(table, pa.Table | pa.RecordBatch):
        return list(table.schema.names)
    if _is_frame(table, "pandas") or _is_frame(table, "polars"):
        return list(table.columns)
    given = type(table).__name__
    raise InvalidRequest(f"map takes a pandas or Polars DataFrame or an Arrow table, not {given}")


def _select(table: Any, columns: list[str]) -> Any:
    if columns == _columns(table):  # whose names may repeat
        return table
    return table[columns] if _is_frame(table, "pandas") else table.select(columns)


def _as_input(table: Any) -> Any:
    try:
        return pa.Table.from_pandas(table, preserve_index=False) if _is_frame(table, "pandas") else table
    except MISFIT:  # a number among the texts fails only its own row
        values = [column.array for _, column in table.items()]  # `to_dict` would widen a float32
        return [dict(zip(table.columns, row, strict=True)) for row in zip(*values, strict=True)]


def _with_answers(table: Any, kept: list[str], answers: pa.Table, pipeline: Pipeline) -> Any:
    copies, rows = pipeline.options.copies, answers["row"].to_numpy() - 1
    dropped = [*(field.name for field in IDENTITY), *(step.hash for step in pipeline.asking.answers)]
    for text in pipeline.input.text_columns.values():  # a chunk's text comes back in place of the whole text
        dropped += [] if find(text, kept) else [pipeline.keep.adds[-1].name]
        kept = [name for name in kept if name != find(text, kept)]
        # Each input row begins with chunk 0, or with a null if it could not be cut.
        begins = answers["chunk"].fill_null(0).to_numpy()[::copies] == 0
        rows = (np.cumsum(begins) - 1)[rows]
    if len(rows) > len(table):
        table = table[rows] if _is_frame(table, "polars") else table.take(rows)
    answers = answers.drop_columns(dropped)
    taken = [*answers.column_names, *_columns(table)]
    titles = {name: free_name(name, "input_", taken) for name in kept if name in answers.column_names}
    return _side_by_side(_select(table, kept), titles, answers)


def _side_by_side(own: Any, titles: dict[str, str], answers: pa.Table) -> Any:
    if isinstance(own, pa.Table | pa.RecordBatch):
        own = own.rename_columns(titles)
        for field, column in zip(answers.schema, answers.columns, strict=True):
            own = own.append_column(field, column if isinstance(own, pa.Table) else column.combine_chunks())
        return own
    as_text = pa.schema(f.with_type(pa.string()) if f.type == JSON else f for f in answers.schema)
    if _is_frame(own, "polars"):
        polars = sys.modules["polars"]
        return polars.DataFrame([*own.rename(titles), *polars.from_arrow(answers.cast(as_text))])
    pandas = sys.modules["pandas"]
    # By default, one null would turn a column of integers into floats.
    nullable = {pa.int32(): "Int32", pa.int64(): "Int64", pa.bool_(): "boolean"}
    dtypes = {type: pandas.api.types.pandas_dtype(name) for type, name in nullable.items()}
    added = answers.cast(as_text).to_pandas(types_mapper=dtypes.get, integer_object_nulls=True)
    return pandas.concat([own.rename(columns=titles), added.set_axis(own.index)], axis=1)
