"""Sorts rows by their prompts' prefixes. Many rows wait in a file, while DuckDB sorts their short keys."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from stokehold.bulk.plan.prefixes import sort_keys
from stokehold.bulk.scratch import KeyFile, RowFile, sorted_keys
from stokehold.bulk.work import Layout, Rows, Target

_KEYS = pa.schema([("key", pa.binary())])


def sort_in_memory(pieces: Iterable[Rows]) -> Iterator[Rows]:
    by_target: dict[Target | None, list[Rows]] = {}
    for rows in pieces:
        by_target.setdefault(rows.target, []).append(rows)
    for rows in map(Rows.join, by_target.values()):
        keys = sort_keys(rows)
        yield rows.take(sorted(range(len(rows)), key=keys.__getitem__))


class DiskSort:
    """`add` every row, `sort`, and then `read` them."""

    def __init__(self, folder: Path, layout: Layout, carried: pa.Schema) -> None:
        self._folder, self._layout = folder, layout
        self._targets: dict[Target | None, int] = {}  # each with its number
        fields = {"carried": pa.struct(carried), "content": pa.large_binary()}
        self._schema = pa.schema(fields | {"size": pa.int64(), "target": pa.int32()})
        self._rows = RowFile(folder / "rows.arrow", self._schema)
        self._keys = KeyFile(folder / "keys.parquet", _KEYS)

    def add(self, rows: Rows) -> None:
        target = pa.repeat(self._targets.setdefault(rows.target, len(self._targets)), len(rows))
        columns = [rows.carried.to_struct_array(), self._layout.pack(rows), rows.sizes, target]
        self._rows.add(pa.table(columns, schema=self._schema).combine_chunks())
        self._keys.add(pa.table([sort_keys(rows)], schema=_KEYS))

    def sort(self) -> None:
        self._rows.close()
        self._keys.close()
        query = "select position from keys order by key, position"
        failure = "cannot sort the rows by their prefixes"
        self._order = sorted_keys(query, {"keys": self._keys}, self._folder, failure)

    def read(self) -> Iterator[Rows]:
        targets = list(self._targets)
        for batch in self._order:
            for found in self._rows.look_up(np.asarray(batch["position"])):
                numbers = found["target"].to_numpy()
                for number in np.unique(numbers):
                    yield self._unpacked(targets[number], found.filter(numbers == number))

    def _unpacked(self, target: Target | None, table: pa.Table) -> Rows:
        inputs, own = self._layout.unpack(table["content"].to_pylist())
        carried = pa.Table.from_struct_array(table["carried"])
        return Rows(target, carried, inputs, table["size"].to_numpy(), own)
