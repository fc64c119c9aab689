"""The steps that decide which rows a run has: its limit, what is done already, samples and a preview's."""

import heapq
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
            size = max(
                len(batch), min(total, BATCH_ROWS // 16)
            )  # so that a batch of long rows does not swell
            for start in range(0, total, size):
                rows, numbers = np.divmod(np.arange(start, min(start + size, total)), self._count)
                yield Batch(batch.table.take(rows).append_column(self._column, [numbers]))


class RandomRows(Step):
    """So many rows of the whole input, in its order."""

    def __init__(self, count: int) -> None:
        self._count = count

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        chosen: list[tuple[float, int, Batch]] = []  # a heap of the highest draws
        random, seen = np.random.default_rng(), 0
        for batch in batches:
            draws = random.random(len(batch))
            for index in np.argsort(-draws)[: self._count].tolist():
                if len(chosen) == self._count and draws[index] < chosen[0][0]:
                    break
                push = heapq.heappush if len(chosen) < self._count else heapq.heappushpop
                push(chosen, (draws[index], seen + index, batch.take([index])))
            seen += len(batch)
        for _, _, row in sorted(chosen, key=lambda entry: entry[1]):
            yield row
