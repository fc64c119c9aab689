"""The rows that go from a source through the steps to a sink, and what a step is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from stokehold.bulk.cells import Cells

IDENTITY = [pa.field("source", pa.string()), pa.field("row", pa.int64())]
ERROR = pa.field("error", pa.string())
ROW_HASH = pa.field("_row_hash", pa.string())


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


def column_of(step: str, name: str) -> str:
    """A named step's `finish_reason` is `STEP_finish_reason`. The only step of a plain run has no name."""
    return f"{step}_{name}" if step else name


def hash_column(step: str) -> str:
    return f"_{step}_hash" if step else ROW_HASH.name
