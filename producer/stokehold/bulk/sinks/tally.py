"""How many rows an output holds, and which."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from stokehold.bulk.batch import IDENTITY, column_of, errors_in
from stokehold.bulk.column_types import JSON
from stokehold.bulk.sinks.checkpoint import Origin

_LENGTH = pa.scalar("length")


class ByRow:
    """A number other than 0 for some of an output's rows. `samples` are as in Origin."""

    def __init__(self, dtype: type, samples: Mapping[str, int]) -> None:
        self.key = pa.schema([*IDENTITY, *((name, pa.int64()) for name in samples)])
        self._none: NDArray[Any] = np.zeros((0, *samples.values()), dtype)
        self._by_source: dict[str, NDArray[Any]] = {}  # each by row, and then by each sample's number

    def add(self, table: pa.Table, numbers: ArrayLike) -> NDArray[np.bool_]:
        """A row keeps its first number. Returns which rows had none."""
        numbers, is_new = np.broadcast_to(numbers, len(table)), np.zeros(len(table), bool)
        for held, indices, key in self._groups(table):
            cells, firsts = np.unique(np.ravel_multi_index(key, held.shape), return_index=True)
            is_free = held.flat[cells] == 0
            new = indices[firsts[is_free]]
            held.flat[cells[is_free]], is_new[new] = numbers[new], True
        return is_new

    def get(self, table: pa.Table) -> NDArray[Any]:
        """For each row, the numbers of all its samples in those columns that the table lacks."""
        given = sum(name in table.column_names for name in self.key.names[len(IDENTITY) :])
        found = np.zeros((len(table), np.prod(self._none.shape[1 + given :], dtype=int)), self._none.dtype)
        for held, indices, key in self._groups(table) if self._by_source else ():
            found[indices] = held[key].reshape(len(indices), -1)
        return found

    def __iter__(self) -> Iterator[int]:
        """In the input's order."""
        for _, held in sorted(self._by_source.items()):
            yield from map(int, held[held != 0])

    def _groups(self, table: pa.Table) -> Iterator[tuple[NDArray[Any], NDArray[np.int64], tuple[Any, ...]]]:
        """For each source: its numbers, the indices of its rows in the table, and their keys."""
        columns = [table[name].to_numpy() for name in self.key.names[1:] if name in table.column_names]
        numbered = pa.table({"source": table["source"], "index": np.arange(len(table))})
        groups = numbered.group_by("source", use_threads=False).aggregate([("index", "list")])
        for source, group in zip(groups["source"].to_pylist(), groups["index_list"], strict=True):
            indices, held = group.values.to_numpy(), self._by_source.get(source, self._none)
            key = tuple(column[indices] for column in columns)
            if (lacking := key[0].max() + 1 - len(held)) > 0:
                more = np.zeros((lacking + len(held) // 4, *held.shape[1:]), held.dtype)
                held = self._by_source[source] = np.concatenate([held, more])
            yield held, indices, key


class Tally:
    """It begins with the rows that `scan` gives, each once, and remembers those in a byte each."""

    def __init__(
        self, origin: Origin, scan: Callable[[pa.Schema], Iterable[pa.Table]] = lambda _: ()
    ) -> None:
        self.rows = self.ok = self.truncated = self.cut = 0
        self.first_error: str | None = None  # of the rows that were added
        self.rows_held = ByRow(np.bool_, origin.samples)
        tasks = origin.tasks
        self._truncated = [column_of(step, "truncated") for step in tasks if tasks[step] != "function"]
        self._reasons = [column_of(step, "finish_reason") for step in tasks if tasks[step] == "generate"]
        marks = dict.fromkeys(self._truncated, pa.bool_()) | dict.fromkeys(self._reasons, pa.string())
        for table in scan(pa.schema([*self.rows_held.key, ("error", JSON), *marks.items()])):
            self._count(table.filter(self.rows_held.add(table, True)))

    @property
    def failed(self) -> int:
        return self.rows - self.ok

    def add(self, table: pa.Table) -> None:
        self._count(table)
        self.first_error = self.first_error or next(iter(errors_in(table)), None)

    def _count(self, table: pa.Table) -> None:
        self.rows += len(table)
        self.ok += table["error"].null_count
        names = table.column_names
        self.truncated += _rows_in_any([table[name] for name in self._truncated if name in names])
        self.cut += _rows_in_any([pc.equal(table[name], _LENGTH) for name in self._reasons if name in names])


def _rows_in_any(masks: list[pa.ChunkedArray]) -> int:
    return sum(chunk.true_count for chunk in reduce(pc.or_kleene, masks).chunks) if masks else 0
