"""`client.map`: a run from a table in memory to a table of the same kind."""

import asyncio
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stokehold.bulk.options import RunOptions
from stokehold.bulk.plain_rows import own_params_column
from stokehold.bulk.read.chunks import find
from stokehold.bulk.read.prompts import Prompts
from stokehold.bulk.runner import run
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.bulk.work import IDENTITY, JSON, ROW_HASH
from stokehold.bulk.write.column_types import MISFIT
from stokehold.bulk.write.kept import free_name
from stokehold.session import Session
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown
from stokehold_core.logs import inert

_ONLY_FOR_FILES = (
    *("format", "delimiter", "encoding", "documents", "images", "audio"),
    *("limit", "retry_failed", "overwrite", "update"),
)
_BAR_WIDTH = 24


async def map_table(
    session: Session, table: Any, options: RunOptions, progress: bool | None, on_progress: OnProgress
) -> Any:
    frame = _frame_of(table)
    check_table(table, options)
    kept, prompts = _kept_columns(frame.columns, options), Prompts(options, frame.columns)
    reads = (*prompts.reads, own_params_column(options), options.image_column)
    needed = {find(name, frame.columns) for name in reads if name}
    # A chunk's text comes back from the run, in place of the whole text.
    cut = options.chunk_tokens and find(prompts.text_column("the table", frame.columns), frame.columns)
    in_run = options.model_copy(update={"keep": (cut,) if cut in kept else ()})
    rows = await asyncio.to_thread(frame.rows, [name for name in frame.columns if name in needed])
    bar = _ProgressBar(progress, on_progress)
    with tempfile.TemporaryDirectory(prefix="stokehold-") as folder:
        output = Path(folder, "map")
        try:
            summary = await run(session, rows, output, in_run, bar.show)
            bar.show(summary)
        finally:
            bar.close()
        answers = await asyncio.to_thread(_read_answers, output)
    for note in summary.notes:
        warnings.warn(note, stacklevel=1)
    if summary.cut:
        warnings.warn(f"{summary.cut:,} answers were cut short: raise max_tokens", stacklevel=1)
    if summary.failed:
        said = f"{summary.failed:,} of {summary.rows:,} rows have an error, such as: {summary.first_error}"
        warnings.warn(said, stacklevel=1)
    if cut:
        frame = frame.take(_rows_of_chunks(answers))
        kept = [name for name in kept if name != cut]
    taken = [*answers.column_names, *frame.columns]
    titles = {name: free_name(name, "input_", taken) for name in kept if name in answers.column_names}
    return await asyncio.to_thread(frame.beside, answers, kept if options.keep or cut else None, titles)


def check_table(table: Any, options: RunOptions) -> None:
    columns = _frame_of(table).columns
    for name in options.model_fields_set.intersection(_ONLY_FOR_FILES):
        raise InvalidRequest(f"{name} is an option of run, not of map")
    if not (options.model and options.task):
        raise InvalidRequest("name the model, and the task: generate, embed or pool")
    _kept_columns(columns, options)
    Prompts(options, columns).check("the table", columns)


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


def _kept_columns(columns: list[str], options: RunOptions) -> list[str]:
    for name in options.keep:
        if find(name, columns) is None:
            raise InvalidRequest(f"keep: {unknown('column', name, map(str, columns))}")
    return list(dict.fromkeys(find(name, columns) or name for name in options.keep)) or columns


def _read_answers(output: Path) -> pa.Table:
    table = pq.read_table(output).sort_by("row")
    return table.drop_columns([field.name for field in (*IDENTITY, ROW_HASH)])


def _rows_of_chunks(answers: pa.Table) -> NDArray[np.int64]:
    """Each input row begins with chunk 0, or with a null if it could not be cut."""
    numbers: NDArray[np.int64] = answers["chunk"].fill_null(0).to_numpy()
    return np.cumsum(np.equal(numbers, 0), dtype=np.int64) - 1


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
