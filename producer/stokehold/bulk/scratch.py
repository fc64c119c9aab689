"""For work that outgrows memory: rows in a local file, and DuckDB to sort their keys."""

import glob
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stokehold.bulk.row_sizes import row_bytes
from stokehold_core.jobs.errors import StokeholdError

_LOOKUP_BYTES = 2**25
_KEY_GROUP_BYTES = 2**22  # smaller groups would fill the memory with the file's index
_DATABASE_MEMORY = "256MB"

Positions = NDArray[np.signedinteger[Any]]


class RowFile:
    """Rows to be looked up by position. Each batch is a stream of its own, so dictionaries may differ."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._path, self._schema = str(path), schema
        self._file = pa.OSFile(self._path, "wb")
        self._starts = [0]  # the position of each batch's first row, and of the end
        self._offsets = [0]  # the same places, in bytes
        self._size_bits = bytearray()  # the bit length of each row's size

    def add(self, table: pa.Table) -> None:
        for batch in table.select(self._schema.names).to_batches():
            with pa.ipc.new_stream(self._file, self._schema) as stream:
                stream.write_batch(batch)
            self._starts.append(self._starts[-1] + len(batch))
            self._offsets.append(self._file.tell())
            self._size_bits += np.frexp(row_bytes(batch))[1].astype(np.uint8).tobytes()

    def close(self) -> None:
        self._size_bits.append(0)  # for a row of nulls
        self._file.close()

    def look_up(self, positions: Positions) -> Iterator[pa.Table]:
        """In tables of a bounded size. A negative position gives a row of nulls."""
        bits = np.frombuffer(self._size_bits, np.uint8)[np.maximum(positions, -1)]
        numbers = np.cumsum(np.left_shift(1, bits, dtype=np.int64)) // _LOOKUP_BYTES
        return map(self._take, np.split(positions, np.flatnonzero(np.diff(numbers)) + 1))

    def _take(self, positions: Positions) -> pa.Table:
        distinct, starts = np.unique(positions[positions >= 0]), np.array(self._starts)
        numbers, firsts = np.unique(np.searchsorted(starts, distinct, "right") - 1, return_index=True)
        found = []
        for number, some in zip(numbers, np.split(distinct, firsts)[1:], strict=True):
            # Mapped afresh each time, so that the pages that were read do not stay in this process.
            with pa.memory_map(self._path) as mapped:
                mapped.seek(self._offsets[number])
                found.append(pa.ipc.open_stream(mapped).read_next_batch().take(some - starts[number]))
        order = pa.array(np.searchsorted(distinct, positions), mask=positions < 0)
        return pa.Table.from_batches(found, self._schema).take(order)


class KeyFile:
    """Rows without their contents, in the same order as in the file that has those."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path, self.rows = path, 0
        self._schema = schema
        self._writer = pq.ParquetWriter(path, schema, use_dictionary=["source"], write_statistics=False)
        self._pending, self._pending_bytes = [schema.empty_table()], 0

    def add(self, table: pa.Table) -> None:
        self._pending.append(table.select(self._schema.names).cast(self._schema))
        self._pending_bytes += self._pending[-1].nbytes
        self.rows += len(table)
        if self._pending_bytes >= _KEY_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        self._writer.write_table(pa.concat_tables(self._pending))
        self._pending, self._pending_bytes = [self._schema.empty_table()], 0


def sorted_keys(
    query: str, tables: Mapping[str, KeyFile | pa.Table], folder: Path, failure: str
) -> Iterator[pa.RecordBatch]:
    """Runs the query in a fixed memory, and the rest in `folder`. Each row of a KeyFile has a `position`."""
    import duckdb  # only a run that needs it pays for loading it

    limits = {"memory_limit": _DATABASE_MEMORY, "threads": 1, "temp_directory": str(folder / "spill")}
    config: dict[str, Any] = limits | {"autoinstall_known_extensions": False}
    try:
        with duckdb.connect(config=config) as duck:
            for name, table in tables.items():
                if isinstance(table, KeyFile):
                    file = duck.read_parquet(glob.escape(str(table.path)), file_row_number=True)
                    file.project("*, file_row_number as position").create_view(name)
                else:
                    duck.register(name, table)
            duck.sql(query).write_parquet(str(folder / "sorted.parquet"))
    except duckdb.Error as error:
        raise StokeholdError(f"{failure}: {error}") from None
    return _row_groups(folder / "sorted.parquet")


def _row_groups(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            yield from file.read_row_group(group, use_threads=False).to_batches()
