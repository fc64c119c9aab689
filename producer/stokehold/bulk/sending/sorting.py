"""Sorts rows by their prompts' prefixes. Many rows wait in a file, while DuckDB sorts their short keys."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stokehold.bulk.row_file import RowFile
from stokehold.bulk.sending.prefixes import sort_keys
from stokehold.bulk.sending.rows import Rows, Target, joined

_KEYS = pa.schema([("key", pa.binary()), ("position", pa.int64())])
_PACKED = pa.schema([("asks", pa.large_binary()), ("size", pa.int64()), ("target", pa.int32())])
_DATABASE = {"memory_limit": "256MB", "threads": 1, "autoinstall_known_extensions": False}

Pack = Callable[[Any], bytes]  # of what one row asks
Unpack = Callable[[bytes], Any]


def sort_in_memory(pieces: Iterable[Rows]) -> Iterator[Rows]:
    for rows in joined(pieces):
        yield rows.take(sorted(range(len(rows)), key=sort_keys(rows).__getitem__))


def sort_on_disk(pieces: Iterable[Rows], folder: Path, pack: Pack, unpack: Unpack) -> Iterator[Rows]:
    file, targets = RowFile(folder / "rows"), dict[Target, int]()
    with pa.ipc.new_stream(folder / "keys", _KEYS) as keys:
        for rows in pieces:
            keys.write_table(pa.table([sort_keys(rows), len(file) + np.arange(len(rows))], schema=_KEYS))
            numbers = pa.repeat(targets.setdefault(rows.target, len(targets)), len(rows))
            packed = pa.table([list(map(pack, rows.asks)), rows.sizes, numbers], schema=_PACKED)
            file.add(packed.append_column("table", rows.table.to_struct_array()).combine_chunks())
    for found in (table for positions in _in_order(folder) for table in file.look_up(positions)):
        for target, number in targets.items():
            if own := found.filter(found["target"].to_numpy() == number):
                asks = list(map(unpack, own["asks"].to_pylist()))
                yield Rows(target, pa.Table.from_struct_array(own["table"]), asks, own["size"].to_numpy())


def _in_order(folder: Path) -> Iterator[Any]:
    """The positions of the keys in this folder."""
    import duckdb  # only a run that needs it pays for loading it

    config: dict[str, Any] = _DATABASE | {"temp_directory": str(folder / "spill")}
    try:
        with duckdb.connect(config=config) as duck, pa.OSFile(str(folder / "keys")) as keys:
            ordered = duck.from_arrow(pa.ipc.open_stream(keys)).order("key, position")
            ordered.select("position").write_parquet(str(folder / "order"))
    except duckdb.Error as error:
        raise OSError(error) from None
    with pq.ParquetFile(folder / "order", pre_buffer=False) as order:
        for batch in order.iter_batches(2**17, use_threads=False):
            yield np.asarray(batch["position"])
