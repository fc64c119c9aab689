"""Whether a run may go on with the rows that an earlier one wrote, though their settings agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stokehold.bulk.batch import ERROR, ROW_HASH
from stokehold.bulk.migrations.outputs import ANSWERS_VERSION, JUDGED_BY, faults_of_rows
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.jsonl import JsonlSink
from stokehold.bulk.sinks.parquet import ParquetSink
from stokehold.bulk.sinks.tally import ByRow
from stokehold_core.jobs.errors import InvalidRequest


@dataclass(frozen=True)
class Mode:
    overwrite: bool = False
    update: bool = False
    retry_failed: bool = False
    accepts_errors: bool = False  # an update may put errors in the place of answers
    locked: bool = True  # or else the caller keeps other runners out


@dataclass(frozen=True)
class Contents:
    """What a run is about to write."""

    schema: pa.Schema
    origin: Origin
    # From the stored columns to those that the run will then write. Raises InvalidRequest if they are wrong.
    adopt: Callable[[pa.Schema], pa.Schema] = lambda stored: stored
    # Each input row's source, row, kept columns and hash. It gives none of an input that reading uses up.
    reread: Callable[[], Iterator[pa.Table]] = lambda: iter(())
    most_rows: int | None = None  # under a limit


def fault_in_rows(sink: JsonlSink | ParquetSink, contents: Contents) -> str | None:
    """It also sets the sink's schema to the columns that its rows have."""
    try:
        if stored := sink.stored_schema():
            sink.schema = contents.adopt(stored)
    except InvalidRequest as error:
        return str(error)
    if sink.origin.answers_version < ANSWERS_VERSION:
        for table in sink.read(pa.schema(field for field in contents.schema if field.name in JUDGED_BY)):
            for fault, rows in faults_of_rows(sink.origin, table):
                if len(table.filter(rows)):
                    return fault
    may_differ = sink.origin.read_by != contents.origin.read_by and ROW_HASH.name in sink.schema.names
    return _changed_row(sink, contents.reread()) if may_differ else None


def _changed_row(sink: JsonlSink | ParquetSink, tables: Iterator[pa.Table]) -> str | None:
    """Compares what each answered row sent, and its kept values, with what the input gives today."""
    if (first := next(tables, None)) is None:
        return None
    stored, left = ByRow(np.uint64, {}), 0
    for table in sink.read(pa.schema([*first.schema, ERROR])):
        answered = table.filter(table["error"].is_null()).drop_columns("error")
        left += stored.add(answered, _digests(answered)).sum()
    for table in chain([first], tables):
        was = stored.get(table)[:, 0]
        if changed := table.filter((was != 0) & (was != _digests(table))):
            source, row = changed["source"][0].as_py() or "the input", changed["row"][0]
            return f"row {row} of {source} is not what it was when it was answered"
        left -= int(np.count_nonzero(was))
        if not left:
            break
    return None


def _digests(table: pa.Table) -> NDArray[np.uint64]:
    # Times as text, since Python has none with nanoseconds.
    columns = (each.cast(pa.string()) if pa.types.is_temporal(each.type) else each for each in table.columns)
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return np.array([xxh3_64_intdigest(ascii(row).encode()) | 1 for row in rows], np.uint64)
