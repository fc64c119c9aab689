"""Rows on their way to the fleet, and what the sending needs to know of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from more_itertools import flatten, map_reduce
from numpy.typing import NDArray

from stokehold_core.jobs.requests import Kind, PoolTask


class Target(NamedTuple):
    """What rows are sent to. Rows may share a task if they have the same target."""

    model: str
    kind: Kind
    task: PoolTask | None = None
    questions: int = 1  # for each row
    one_pass_share: int = 0  # if an engine may answer a task in one pass, it is 1/so many of its slots


@dataclass(frozen=True, slots=True)
class Rows:
    target: Target
    table: pa.Table
    asks: list[Sequence[tuple[Any, Any]]]  # each row's prompts, each with what else the step sends for it
    sizes: NDArray[np.int64]  # of those, in bytes

    def __len__(self) -> int:
        return len(self.asks)

    @property
    def are_prompts(self) -> bool:
        return self.target.kind == "generate"

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum() + self.table.nbytes)

    def __getitem__(self, span: slice) -> "Rows":
        return Rows(self.target, self.table[span], self.asks[span], self.sizes[span])

    def take(self, indices: Iterable[int]) -> "Rows":
        chosen = np.fromiter(indices, np.int64)
        asks = [self.asks[index] for index in chosen.tolist()]
        return Rows(self.target, self.table.take(chosen), asks, self.sizes[chosen])


def joined(pieces: Iterable[Rows]) -> Iterator[Rows]:
    """One piece for each target."""
    for target, alike in map_reduce(pieces, lambda rows: rows.target).items():
        table = pa.concat_tables(rows.table for rows in alike)
        asks = list(flatten(rows.asks for rows in alike))
        yield Rows(target, table, asks, np.concatenate([rows.sizes for rows in alike]))
