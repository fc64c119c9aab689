"""Rows on their way to the fleet, and what the sending needs to know of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.cells import BATCH_BYTES
from stokehold_core.jobs.requests import Kind, PoolTask, RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult


class Target(NamedTuple):
    """What rows are sent to. Rows may share a task if they have the same target."""

    model: str
    kind: Kind
    task: PoolTask | None = None
    questions: int = 0  # if each row's input is a list of prompts, how many
    one_pass_share: int = (
        0  # if an engine may answer a whole task in one pass, a task is 1/so many of its slots
    )


@dataclass(frozen=True, slots=True)
class Rows:
    target: Target | None  # None for rows that need no model, whose table is complete
    table: pa.Table
    inputs: list[Any]
    sizes: NDArray[np.int64]  # in bytes
    details: list[Any] | None = None  # what else the step needs to ask for each row, such as its parameters

    @classmethod
    def complete(cls, table: pa.Table) -> "Rows":
        return cls(None, table, [None] * len(table), np.zeros(len(table), np.int64))

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def are_prompts(self) -> bool:
        return self.target is not None and self.target.kind == "generate"

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum() + self.table.nbytes)

    def __getitem__(self, span: slice) -> "Rows":
        details = self.details and self.details[span]
        return Rows(self.target, self.table[span], self.inputs[span], self.sizes[span], details)

    def take(self, indices: Sequence[int]) -> "Rows":
        chosen = np.asarray(indices, np.int64)
        details = self.details and [self.details[index] for index in indices]
        inputs = [self.inputs[index] for index in indices]
        return Rows(self.target, self.table.take(chosen), inputs, self.sizes[chosen], details)


class Work(Protocol):
    """A step's side of the sending."""

    def request(self, rows: Rows) -> RowsRequest: ...

    def answered(self, rows: Rows, result: RowsResult) -> pa.Table: ...

    def failed(self, rows: Rows, failure: Failure) -> pa.Table: ...

    def pack(self, rows: Rows) -> list[bytes]:
        """Each row's input and details, to wait on a disk."""

    def unpack(self, packed: bytes) -> tuple[Any, Any]: ...


def joined(pieces: Iterable[Rows]) -> Iterator[Rows]:
    """One piece for each target."""
    by_target: dict[Target | None, list[Rows]] = {}
    for rows in pieces:
        by_target.setdefault(rows.target, []).append(rows)
    for target, alike in by_target.items():
        details = list(chain.from_iterable(rows.details or [None] * len(rows) for rows in alike))
        yield Rows(
            target,
            pa.concat_tables(rows.table for rows in alike),
            list(chain.from_iterable(rows.inputs for rows in alike)),
            np.concatenate([rows.sizes for rows in alike]),
            details if any(rows.details for rows in alike) else None,
        )


def gathered(pieces: Iterable[Rows], enough_rows: int) -> Iterator[Rows]:
    """So that the rows of small files, or the scattered changes of an update, share tasks."""
    held: list[Rows] = []
    count = size = 0
    for rows in pieces:
        if rows.target is None:
            yield rows
            continue
        held.append(rows)
        count, size = count + len(rows), size + rows.nbytes
        if count >= enough_rows or size >= BATCH_BYTES:
            yield from joined(held)
            held, count, size = [], 0, 0
    yield from joined(held)
