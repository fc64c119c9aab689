"""Sorts rows by their prompts' prefixes. Many rows wait in a file, while DuckDB sorts their short keys."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stokehold.bulk.row_file import RowFile
from stokehold.bulk.sending.prefixes import sort_keys
from stokehold.bulk.sending.rows import Rows, Target, Work, joined

_KEYS = pa.schema([("key", pa.binary()), ("position", pa.int64())])
_PACKED = pa.schema([("content", pa.large_binary()), ("size", pa.int64()), ("target", pa.int32())])
_DATABASE = {"memory_limit": "256MB", "threads": 1, "autoinstall_known_extensions": False}


def sort_in_memory(pieces: Iterable[Rows]) -> Iterator[Rows]:
    for rows in joined(pieces):
        keys = sort_keys(rows)
        yield rows.take(sorted(range(len(rows)), key=keys.__getitem__))


class DiskSort:
    """`add` every row, `sort`, and then `read` them."""

    def __init__(self, folder: Path, work: Work) -> None:
        self._folder, self._work = folder, work
        self._targets: dict[Target | None, int] = {}  # each with its number
        self._rows = RowFile(folder / "rows")
        self._keys = pa.ipc.new_stream(folder / "keys", _KEYS)

    def add(self, rows: Rows) -> None:
        positions = len(self._rows) + np.arange(len(rows))
        self._keys.write_table(pa.table([sort_keys(rows), positions], schema=_KEYS))
        target = pa.repeat(self._targets.setdefault(rows.target, len(self._targets)), len(rows))
        packed = pa.table([self._work.pack(rows), rows.sizes, target], schema=_PACKED)
        self._rows.add(packed.append_column("table", rows.table.to_struct_array()).combine_chunks())

    def sort(self) -> None:
        import duckdb  # only a run that needs it pays for loading it

        self._keys.close()
        config: dict[str, Any] = _DATABASE | {"temp_directory": str(self._folder / "spill")}
        try:
            with duckdb.connect(config=config) as duck, pa.OSFile(str(self._folder / "keys")) as keys:
                ordered = duck.from_arrow(pa.ipc.open_stream(keys)).order("key, position")
                ordered.select("position").write_parquet(str(self._folder / "order"))
        except duckdb.Error as error:
            raise OSError(error) from None

    def read(self) -> Iterator[Rows]:
        with pq.ParquetFile(self._folder / "order", pre_buffer=False) as order:
            for batch in order.iter_batches(2**17, use_threads=False):
                for found in self._rows.look_up(np.asarray(batch["position"])):
                    yield from self._unpacked(found)

    def _unpacked(self, found: pa.Table) -> Iterator[Rows]:
        for target, number in self._targets.items():
            if len(packed := found.filter(found["target"].to_numpy() == number)):
                inputs, details = zip(*map(self._work.unpack, packed["content"].to_pylist()), strict=True)
                table, sizes = pa.Table.from_struct_array(packed["table"]), packed["size"].to_numpy()
                yield Rows(target, table, list(inputs), sizes, list(details) if any(details) else None)
