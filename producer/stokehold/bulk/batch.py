"""The rows that go from a source through the steps to a sink, and what a step is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import orjson
import pyarrow as pa

from stokehold.bulk.cells import Cells
from stokehold_core.jobs.errors import JobFailed

IDENTITY = [pa.field("source", pa.string()), pa.field("row", pa.int64())]
ERROR = pa.field("error", pa.string())
ROW_HASH = pa.field("_row_hash", pa.string())

NOT_ASKED = "not asked"  # of a question, since its row lacks a value


@dataclass(frozen=True, slots=True)
class Batch:
    """`table` has `source`, `row`, `error` and what the steps have added. Later steps skip a failed row.

    Up to the first model, `cells` has the same rows as they were read, which Arrow cannot always hold.
    """

    table: pa.Table
    cells: Cells | None = None

    @classmethod
    def numbered(cls, source: str, first_row: int, cells: Cells) -> Self:
        count = len(cells)
        columns = [pa.repeat(source, count), np.arange(first_row, first_row + count), pa.nulls(count)]
        return cls(pa.table(columns, schema=pa.schema([*IDENTITY, ERROR])), cells)

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: Sequence[int]) -> "Batch":
        return Batch(self.table.take(np.asarray(indices, np.int64)), self.cells and self.cells.take(indices))


class Step:
    adds: Sequence[pa.Field] = ()  # its columns in the output

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        raise NotImplementedError

    def notes(self) -> list[str]:
        """What the user should know of the rows so far."""
        return []


def through(steps: Iterable[Step], batches: Iterator[Batch]) -> Iterator[Batch]:
    for step in steps:
        batches = step.apply(batches)
    return batches


def column_of(step: str, name: str) -> str:
    """A named step's `finish_reason` is `STEP_finish_reason`. The only step of a plain run has no name."""
    return f"{step}_{name}" if step else name


def hash_column(step: str) -> str:
    return f"_{step}_hash" if step else ROW_HASH.name


def with_columns(table: pa.Table, other: pa.Table) -> pa.Table:
    """Those of `other` win."""
    columns = dict(zip(table.column_names + other.column_names, table.columns + other.columns, strict=True))
    return pa.table(columns)


def errors_in(table: pa.Table) -> list[str]:
    """A batch line's error is an object."""
    errors = table["error"].drop_null().to_pylist()
    return list(errors if table["error"].type == ERROR.type else (orjson.loads(e)["message"] for e in errors))


class CircuitBreaker:
    """Stops a run in which a step fails every row, and all in the same way. A limit of 0 never does."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._failures = 0
        self._causes: set[str] = set()  # the messages, without their numbers

    def check(self, errors: list[str], rows: int) -> None:
        if len(errors) < rows or len(self._causes) > 1:
            self.limit = 0
        errors = [error for error in errors if f": {NOT_ASKED}, " not in error]  # faults of the input
        if self.limit and errors:
            self._failures += len(errors)
            self._causes |= {re.sub(r"\d+", "", message) for message in errors}
            if self._failures >= self.limit and len(self._causes) == 1:
                raise JobFailed(
                    f"stopped, since the first {self._failures} rows all failed alike: {errors[0]}"
                )
