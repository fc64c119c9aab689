"""Data in memory: Arrow data, or any iterable of records or inputs. It is read once."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from stokehold.bulk.cells import BATCH_ROWS, Cells, batched, spellings_of
from stokehold.bulk.row_sizes import cuts, row_bytes
from stokehold.bulk.sources.reader import Reader
from stokehold_core.jobs.errors import InvalidRequest

# It is high because a checkpoint knows such data by its batches, which once had no such bound.
_BATCH_BYTES = 2**27


class MemoryReader(Reader):
    def __init__(self, data: Any) -> None:
        self.name, self.notes = "<data>", {}
        self.rows = len(data) if hasattr(data, "__len__") else None
        if (items := _as_arrow(data)) is not None:
            self.schema = items.schema
        elif isinstance(data, Iterable) and not isinstance(data, bytes | Mapping):
            head = list(islice(rest := iter(data), 1))
            items = chain(head, rest)
            if head and isinstance(head[0], pa.RecordBatch | pa.Table):
                self.schema, self.rows = head[0].schema, None
        else:
            kind = type(data).__name__
            raise InvalidRequest(f"input must be a path, Arrow data or an iterable, not {kind}")
        self._rest = _record_batches(items) if self.schema is None else _arrow_batches(items)
        self.first = Cells(next(self._rest, []))
        self.columns = self.first.columns if self.schema is None else self.schema.names

    def cells(self, columns: list[str]) -> Iterator[Cells]:
        """An iterator's errors are the user's own, and pass as they are."""
        wanted = list(map(self.columns.index, spellings_of(columns, self.columns)))
        for batch in filter(len, chain([self.first.data], self._rest)):
            if isinstance(batch, list):
                yield Cells(batch)
            else:
                sizes = row_bytes(batch.select(wanted))
                yield from (Cells(batch[rows]) for rows in cuts(sizes, _BATCH_BYTES))


def lasts(data: Any) -> bool:
    """Files, lists, tables and Arrow datasets do. An iterator is used up, and may never end."""
    is_table = hasattr(data, "shape") or isinstance(data, pa.Array | pa.ChunkedArray)
    return isinstance(data, os.PathLike | Sequence) or is_table or hasattr(data, "scanner")


def _as_arrow(data: Any) -> Any:
    if hasattr(data, "scanner"):  # a pyarrow Dataset
        return data.scanner().to_reader()
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = pa.table({"text": data})
    is_table = hasattr(data, "columns") or hasattr(data, "schema")  # a series is read as an iterable
    if not (is_table and hasattr(data, "__arrow_c_stream__")):
        return None
    try:
        return pa.RecordBatchReader.from_stream(data)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        advice = "give each column one type, or pass its rows as dicts"
        raise InvalidRequest(f"the table cannot be read: {advice} ({error!s:.300})") from None


def _arrow_batches(tables: Iterable[Any]) -> Iterator[Any]:
    return (batch for table in tables for batch in pa.table(table).to_batches(BATCH_ROWS) if len(batch))


def _record_batches(items: Iterable[Any]) -> Iterator[Any]:
    def size(record: dict[str, Any]) -> int:
        return sum(len(value) for value in record.values() if isinstance(value, str | bytes))

    records = (dict(item) if isinstance(item, Mapping) else {"text": item} for item in items)
    return batched(records, size, _BATCH_BYTES)
