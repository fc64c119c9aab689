"""The steps that decide which rows a run has: its limit, what is done already, samples and a preview's."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.batch import Batch, Step
from stokehold.bulk.cells import BATCH_ROWS, find


class Checksums(Step):
    """Data in memory has no files to know it by, so `check` is given each batch's number and checksum."""

    def __init__(self, columns: list[str], check: Callable[[int, int], None]) -> None:
        self._columns, self._check = columns, check

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for number, batch in enumerate(batches):
            assert batch.cells
            cells = replace(batch.cells, unreadable={})  # so that this fails no row
            values = [cells.values(name) for name in self._columns if find(name, cells.columns)]
            is_whole = isinstance(cells.data, list) and not self._columns
            self._check(number, zlib.crc32(ascii(cells.data if is_whole else values).encode()))
            yield batch


class Limit(Step):
    """Counts the rows. Unless the input `lasts`, looking for a row past the limit could take for ever."""

    def __init__(self, limit: int | None, *, lasts: bool) -> None:
        self._limit, self._lasts = limit, lasts
        self.rows = 0
        self.has_ended = self.left_rows = False

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            count = len(batch) if self._limit is None else min(len(batch), self._limit - self.rows)
            self.rows += count
            if count:
                yield batch if count == len(batch) else batch.take(range(count))
            if count < len(batch) or (self.rows == self._limit and not self._lasts):
                self.left_rows = True
                break
        self.has_ended = True


class Unfinished(Step):
    """Leaves out the rows that the output has. Each stands for `copies` rows there."""

    def __init__(self, missing: Callable[[pa.Table], NDArray[np.bool_]], copies: int) -> None:
        self._missing, self._copies = missing, copies
        self.skipped = 0  # rows of the output

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            left = np.flatnonzero(self._missing(batch.table))
            self.skipped += (len(batch) - len(left)) * self._copies
            if len(left):
                yield batch if len(left) == len(batch) else batch.take(left.tolist())


class Samples(Step):
    """Repeats each row, and numbers its copies."""

    def __init__(self, column: str, count: int) -> None:
        self._column, self._count = column, count

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            total = len(batch) * self._count
            size = max(len(batch), BATCH_ROWS // 16)  # so that a batch of long rows does not swell
            for start in range(0, total, size):
                rows, numbers = np.divmod(np.arange(start, min(start + size, total)), self._count)
                yield Batch(batch.table.take(rows).append_column(self._column, [numbers]))


class RandomRows(Step):
    """So many rows of the whole input, in its order."""

    def __init__(self, count: int) -> None:
        self._count = count

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        chosen: dict[int, tuple[int, Batch]] = {}  # a reservoir: by slot, each with its row's number
        random, seen = np.random.default_rng(), 0
        for batch in batches:
            numbers, seen = np.arange(seen, seen + len(batch)), seen + len(batch)
            slots = np.where(numbers < self._count, numbers, random.integers(numbers + 1))
            for index in np.flatnonzero(slots < self._count).tolist():
                chosen[slots[index]] = numbers[index], batch.take([index])
        yield from (row for _, row in sorted(chosen.values()))
