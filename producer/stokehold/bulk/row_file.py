"""Rows that wait on a local disk, to be looked up by their positions."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.row_sizes import row_bytes

_LOOKUP_BYTES = 2**25

Positions = NDArray[np.int64]


class RowFile:
    """Each batch is a stream of its own, so dictionaries may differ."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._starts = [0]  # the position of each batch's first row, and of the end
        self._offsets = [0]  # the same places, in bytes
        self._size_bits = bytearray(1)  # the bit length of each row's size, after that of a missing row

    def __len__(self) -> int:
        return self._starts[-1]

    def add(self, table: pa.Table) -> None:
        with open(self._path, "ab") as file:
            for batch in filter(len, table.to_batches()):
                with pa.ipc.new_stream(file, batch.schema) as stream:
                    stream.write_batch(batch)
                self._starts.append(len(self) + len(batch))
                self._offsets.append(file.tell())
                self._size_bits += np.frexp(row_bytes(batch))[1].astype(np.uint8).tobytes()

    def sizes(self, positions: Positions) -> NDArray[np.int64]:
        bits = np.frombuffer(self._size_bits, np.uint8)[np.maximum(positions + 1, 0)]
        return np.asarray(np.left_shift(1, bits, dtype=np.int64))

    def look_up(self, positions: Positions) -> Iterator[pa.Table]:
        """In tables of a bounded size."""
        return (self.take(positions[span]) for span in bounded_spans(self.sizes(positions)))

    def take(self, positions: Positions) -> pa.Table:
        """A negative position gives a row of nulls, if there is another."""
        distinct, starts = np.unique(positions[positions >= 0]), np.array(self._starts)
        numbers, firsts = np.unique(np.searchsorted(starts, distinct, "right") - 1, return_index=True)
        found = []
        for number, some in zip(numbers, np.split(distinct, firsts)[1:], strict=True):
            # Mapped afresh each time, so that the pages that were read do not stay in this process.
            with pa.memory_map(self._path) as mapped:
                mapped.seek(self._offsets[number])
                found.append(pa.ipc.open_stream(mapped).read_next_batch().take(some - starts[number]))
        order = pa.array(np.searchsorted(distinct, positions), mask=positions < 0)
        return pa.Table.from_batches(found).take(order)


def bounded_spans(sizes: NDArray[np.int64]) -> Iterator[slice]:
    ends = [*np.flatnonzero(np.diff(np.cumsum(sizes) // _LOOKUP_BYTES)) + 1, len(sizes)]
    return map(slice, [0, *ends], ends)
