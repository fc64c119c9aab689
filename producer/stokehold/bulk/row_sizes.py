"""What Arrow rows take once decoded. A dictionary or a view stores a value once, however many repeat it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stokehold.bulk.cells import BATCH_BYTES, BATCH_ROWS

_VALUE_BYTES = 8  # of a number, or of the pointer to a longer value


def row_bytes(batch: pa.RecordBatch) -> np.ndarray:
    return sum(map(_value_bytes, batch.columns), np.zeros(len(batch), np.int64))


def cuts(sizes: np.ndarray, enough_bytes: int = BATCH_BYTES) -> Iterator[slice]:
    """Runs of rows, each up to the one that reaches `enough_bytes`."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        last = int(np.searchsorted(ends, ends[start] - sizes[start] + enough_bytes))
        end = min(last + 1, start + BATCH_ROWS)
        yield slice(start, end)
        start = end


def _value_bytes(array: pa.Array) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return _value_bytes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return pa.array(_value_bytes(array.dictionary)).take(array.indices).fill_null(0).to_numpy()
    sizes = np.full(len(array), _VALUE_BYTES, np.int64)
    if not len(array):
        return sizes
    if isinstance(array, pa.StructArray):
        return sum(map(_value_bytes, array.flatten()), sizes)
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        offsets = array.offsets.to_numpy()
        if pa.types.is_primitive(array.values.type):  # vectors, without a size for each number
            return sizes + _VALUE_BYTES * np.diff(offsets).astype(np.int64)
        ends = np.cumsum(np.append(0, _value_bytes(array.values[offsets[0] : offsets[-1]])))
        return sizes + np.diff(ends[offsets - offsets[0]])
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray):  # each view starts with its length
        views = np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)
        return sizes + views[::4]
    if array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return sizes + pc.binary_length(array).fill_null(0).to_numpy()
    return np.maximum(sizes, array.nbytes // len(array))
