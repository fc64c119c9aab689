"""Which of an earlier run's rows and answers still stand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import or_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stokehold.bulk.batch import ERROR, IDENTITY, ROW_HASH, column_of, hash_column
from stokehold.bulk.column_types import conformed
from stokehold.bulk.migrations.corrections import EVERY_ROW, JUDGED_BY, corrections, needs_no_entities
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.staging import Sink
from stokehold.bulk.sinks.tally import ByRow
from stokehold_core.jobs.errors import InvalidRequest


@dataclass(frozen=True)
class Contents:
    """What a run is about to write."""

    schema: pa.Schema
    origin: Origin
    # From the stored columns to those that the run will then write. Raises InvalidRequest if they are wrong.
    adopt: Callable[[pa.Schema], pa.Schema] = lambda stored: stored
    # Each input row's source, row, kept columns and hash. It gives none of an input that reading uses up.
    reread: Callable[[], Iterator[pa.Table]] = lambda: iter(())
    has_validators: bool = False  # its schema for answers is a pydantic model


class Outdated:
    """Which of an earlier run's answers to one step the new run would not give."""

    def __init__(
        self, earlier: Origin, contents: Contents, step: str, *, with_failed: bool, is_retry: bool
    ) -> None:
        faults = _corrections(earlier, contents)
        self._conditions, names = list(faults.values()), list(JUDGED_BY if faults else ())
        if with_failed:
            names.append(column_of(step, "error"))
            self._conditions.append(pc.field(names[-1]).is_valid())
        if earlier.has_lower_limit(contents.origin, step):
            names.append(column_of(step, "finish_reason"))
            self._conditions.append(pc.field(names[-1]) == "length")
        self.reads = [field for field in contents.schema if field.name in names]
        # Why all of them are outdated, if they are.
        self.reason = next((fault for fault, rows in faults.items() if rows is EVERY_ROW), None)
        self.reason = self.reason or earlier.answers_difference(contents.origin, step, is_retry=is_retry)
        if step not in earlier.step_names:
            self.reason = "the output had other steps"

    def marked(self, table: pa.Table, schema: pa.Schema, *, is_saved: bool) -> pa.Table:
        """The schema's columns, and then `stands` and `is_saved`."""
        stands = pa.repeat(not self.reason, len(table))
        if self._conditions and not self.reason:
            from pyarrow.dataset import dataset  # which is slow to import

            is_outdated = pc.coalesce(reduce(or_, self._conditions), pc.scalar(False))
            stands = dataset(table).to_table({"stands": ~is_outdated}, use_threads=False)["stands"]
        table = conformed(table, schema).append_column("stands", stands)
        return table.append_column("is_saved", pa.repeat(is_saved, len(table)))


def lacking_column(sink: Sink, new: Origin, step: str, schema: pa.Schema) -> str | None:
    """Says which of the step's columns the stored rows lack."""
    stored, was = sink.stored_schema() or schema, sink.origin.settings
    held = {*stored.names, *new.samples, hash_column(step)}
    if was["task"] == "pool":  # a stored `label` or `score` may have been a kept column
        held -= set(was["keep"]) - set(new.settings["keep"])
        if "entities" not in held and needs_no_entities(stored, sink.read):
            held.add("entities")
    return next(
        (f"the output has no answers in a column {name}" for name in schema.names if name not in held), None
    )


def fault_in_rows(sink: Sink, contents: Contents, *, may_reread: bool) -> str | None:
    """Why a run with the same settings cannot go on with the sink's rows. The sink keeps their columns."""
    try:
        if stored := sink.stored_schema():
            sink.schema = contents.adopt(stored)
    except InvalidRequest as error:
        return str(error)
    columns = pa.schema(field for field in sink.schema if field.name in JUDGED_BY)
    for fault, rows in _corrections(sink.origin, contents).items():
        if rows is EVERY_ROW or any(len(table.filter(rows)) for table in sink.read(columns)):
            return fault
    has_hashes = ROW_HASH.name in sink.schema.names or sink.origin.steps
    if may_reread and has_hashes and sink.origin.read_by != contents.origin.read_by:
        return _changed_row(sink, contents.reread())
    return None


def _corrections(earlier: Origin, contents: Contents) -> dict[str, pc.Expression]:
    return corrections(earlier.answers_version, earlier.settings, has_validators=contents.has_validators)


def _changed_row(sink: Sink, tables: Iterator[pa.Table]) -> str | None:
    """Compares what each answered row sent, and its kept values, with what the input gives today."""
    if (first := next(tables, None)) is None:
        return None
    stored, left = ByRow(np.uint64, {}), 0
    for table in sink.read(pa.schema([*first.schema, ERROR])):
        answered = table.filter(table["error"].is_null()).drop_columns("error")
        left += stored.add(answered, _digests(answered)).sum()
    for table in chain([first], tables):
        was = stored.get(table)[:, 0]
        for row in (
            table.filter((was != 0) & (was != _digests(table))).select(range(len(IDENTITY))).to_pylist()
        ):
            return (
                f"row {row['row']} of {row['source'] or 'the input'} is not what it was when it was answered"
            )
        if not (left := left - np.count_nonzero(was)):
            break
    return None


def _digests(table: pa.Table) -> NDArray[np.uint64]:
    # Times as text, since Python has none with nanoseconds.
    columns = [
        column.cast(pa.string()) if pa.types.is_temporal(column.type) else column for column in table.columns
    ]
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return np.array([xxh3_64_intdigest(ascii(row).encode()) | 1 for row in rows], np.uint64)
