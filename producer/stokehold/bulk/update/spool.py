"""The prepared input on a local disk, so that an update reads and prepares its input only once."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stokehold.bulk.plain_rows import PlainRows
from stokehold.bulk.read.chunks import CHUNK_BYTES, CHUNK_ROWS
from stokehold.bulk.scratch import KeyFile
from stokehold.bulk.update.matching import WANTED
from stokehold.bulk.work import ROW_HASH, Rows, row_contents, row_hashes


class Spool:
    def __init__(self, folder: Path, layout: PlainRows) -> None:
        self._layout, self._path = layout, folder / "input.arrows"
        self.keys = KeyFile(folder / "input.parquet", WANTED)
        carried = pa.struct([field for field in layout.schema if field not in layout.answer_fields])
        self._schema = pa.schema(
            [("carried", carried), ("content", pa.large_binary()), ROW_HASH, ("refusal", pa.string())]
        )
        self._writer = pa.ipc.new_stream(self._path, self._schema)

    def add(self, rows: Rows) -> None:
        nulls = pa.nulls(len(rows))
        if rows.target:
            contents = row_contents(rows)
            hashes, refusals = row_hashes(contents), nulls
            deterministic = self._layout.are_deterministic(rows)
        else:
            contents, hashes, deterministic = nulls, nulls, nulls
            refusals = [failure.message for failure in rows.inputs]
        columns = [rows.carried.to_struct_array(), contents, hashes, refusals]
        self._writer.write_table(pa.table(columns, schema=self._schema))
        self.keys.add(pa.table([*rows.carried.columns[:2], hashes, deterministic], WANTED.names))

    def close(self) -> None:
        self._writer.close()
        self.keys.close()

    def read(self, values: NDArray[Any]) -> Iterator[tuple[pa.RecordBatch, NDArray[Any]]]:
        """The rows, each batch with its part of `values`, which has one for each row."""
        with pa.OSFile(str(self._path)) as file:
            for batch in pa.ipc.open_stream(file):
                yield batch, values[: len(batch)]
                values = values[len(batch) :]

    def rows_to_run(self, is_to_run: NDArray[np.bool_]) -> Iterator[Rows]:
        """Gathered across batches, so that scattered changes still fill their tasks."""
        held: list[pa.RecordBatch] = []
        count = size = 0
        for batch, is_chosen in self.read(is_to_run):
            if len(chosen := batch.filter(is_chosen)):
                held.append(chosen)
                count, size = count + len(chosen), size + chosen.nbytes
            if count >= CHUNK_ROWS or size >= CHUNK_BYTES:
                yield self._rows(pa.Table.from_batches(held))
                held, count, size = [], 0, 0
        if held:
            yield self._rows(pa.Table.from_batches(held))

    def _rows(self, table: pa.Table) -> Rows:
        inputs, own = self._layout.unpack(table["content"].to_pylist())
        # With its hash, a row that fails as a whole task is matched with its error like any other.
        carried = pa.Table.from_struct_array(table["carried"]).append_column(ROW_HASH, table[ROW_HASH.name])
        sizes = pc.binary_length(table["content"]).to_numpy()
        return Rows(self._layout.target, carried, inputs, sizes, own)
