"""Which rows the output holds. While rows run, memory grows by one byte a row."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def have_failed(table: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(table["error"].is_valid())


def are_cut(table: pa.Table) -> NDArray[np.bool_]:
    """The rows whose answer reached `max_tokens` or the model's length."""
    if ("finish_reason", pa.string()) not in zip(table.column_names, table.schema.types, strict=True):
        return np.zeros(len(table), bool)
    return np.asarray(pc.equal(table["finish_reason"], "length").fill_null(False))


class Tally:
    def __init__(self) -> None:
        self.ok = self.failed = self.truncated = self.cut = 0
        self._held: dict[str, NDArray[np.bool_]] = {}

    @property
    def rows(self) -> int:
        return self.ok + self.failed

    def count(self, table: pa.Table) -> None:
        self.failed += len(table) - table["error"].null_count
        self.ok += table["error"].null_count
        if "truncated" in table.column_names:
            self.truncated += pc.sum(table["truncated"]).as_py() or 0
        self.cut += int(are_cut(table).sum())

    def restore(self, table: pa.Table) -> None:
        """Count rows that an earlier run wrote, and remember them. Nothing is counted twice."""
        rows, are_new = table["row"].to_numpy(), np.zeros(len(table), bool)
        numbered = pa.table({"source": table["source"], "at": np.arange(len(table))})
        groups = numbered.group_by("source", use_threads=False).aggregate([("at", "list")])
        for source, group in zip(groups["source"].to_pylist(), groups["at_list"], strict=True):
            places = group.values.to_numpy()
            numbers, firsts = np.unique(rows[places], return_index=True)
            held = self._held.get(source, np.zeros(0, bool))
            if len(held) <= numbers[-1]:
                size = numbers[-1] + 1 + len(held) // 4  # with room to grow
                held = self._held[source] = np.pad(held, (0, size - len(held)))
            are_new[places[firsts[~held[numbers]]]] = True
            held[numbers] = True
        self.count(table.filter(are_new))

    def missing(self, source: str, first: int, count: int) -> Sequence[int]:
        """Of `count` rows from the number `first`, the indices of those that no earlier run wrote."""
        held = self._held.get(source, np.zeros(0, bool))[first : first + count]
        if not held.any():
            return range(count)
        return [*np.flatnonzero(~held).tolist(), *range(len(held), count)]


class NumberByRow:
    """A number above 0 for some of the rows, in eight bytes a row."""

    def __init__(self) -> None:
        self._by_source: dict[str, array[int]] = {}

    def get(self, source: str, row: int) -> int:
        numbers = self._by_source.get(source, ())
        return numbers[row] if row < len(numbers) else 0

    def set(self, source: str, row: int, number: int) -> None:
        numbers = self._by_source.setdefault(source, array("Q"))
        numbers.frombytes(bytes(numbers.itemsize * max(0, row + 1 - len(numbers))))
        numbers[row] = number

    def __iter__(self) -> Iterator[int]:
        """In the input's order."""
        for _, numbers in sorted(self._by_source.items()):
            yield from filter(None, numbers)
