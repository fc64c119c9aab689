"""Parquet and Arrow, in batches that are sized by what they decode to, and not by what is stored."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stokehold.bulk.cells import BATCH_BYTES, BATCH_ROWS, Cells, batched, not_text, spellings_of
from stokehold.bulk.row_sizes import cuts, row_bytes
from stokehold.bulk.sources.isolated import UnreadableFile
from stokehold.bulk.sources.reader import Reader, explaining

_READ_BYTES = 2**26  # what one read may decode to, if every value in it is as long as can be
_PAGE_BYTES = 2**20  # the usual size of a page, all of which one value may fill
_NUMBER_BYTES = 8
# Without the first two, Arrow holds a whole row group, which may be the whole file.
_STREAMING = {"pre_buffer": False, "buffer_size": 2**20, "page_checksum_verification": True}


class ArrowReader(Reader):
    """The file format, which is also Feather's, or the stream format, which Hugging Face's datasets save."""

    def open(self) -> None:
        with explaining("the file", UnreadableFile):
            with self.file.open() as stored:
                self._open = pa.ipc.open_file if stored.read(6) == b"ARROW1" else pa.ipc.open_stream
            with self.file.open() as stored:
                self.schema = self._open(stored).schema
        self.columns = self.schema.names

    def read(self, columns: list[str]) -> Iterator[Cells]:
        options = pa.ipc.IpcReadOptions(included_fields=self.positions(columns))
        with explaining("the rest of the file", UnreadableFile), self.file.open() as stored:
            batches = self._open(stored, options=options)
            if isinstance(batches, pa.RecordBatchFileReader):
                batches = map(batches.get_batch, range(batches.num_record_batches))
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and bad ones would crash it
                yield from (Cells(batch[rows]) for rows in cuts(row_bytes(batch)))


class ParquetReader(Reader):
    def open(self) -> None:
        with self.file.open() as stored:
            file = pq.ParquetFile(stored)
            self.schema, self.columns = file.schema_arrow, file.schema_arrow.names
            self.rows = file.metadata.num_rows

    def read(self, columns: list[str]) -> Iterator[Cells]:
        present = spellings_of(columns, self.columns)
        with self.file.open() as stored:
            closed = pq.ParquetFile(stored, **_STREAMING)
        with self.file.open() as stored:
            file = pq.ParquetFile(stored, metadata=closed.metadata, **_STREAMING)
            leaves = [index for index, path in enumerate(file.reader.column_paths) if path[0] in present]
            for number in range(file.num_row_groups):
                # A column's damaged metadata aborts the process if Python asks for it, but raises if Arrow's
                # own reader does. The file is closed, so that reader gets no further.
                with suppress(ValueError):
                    next(closed.iter_batches(1, [number], present, use_threads=False), None)
                count = self._rows_per_read(file.metadata.row_group(number), leaves)
                reads = file.iter_batches(count, [number], present, use_threads=False)
                # Most reads turn out far smaller than they might have been.
                for some in batched(
                    reads, lambda read: row_bytes(read).sum(), BATCH_BYTES, BATCH_ROWS // count
                ):
                    batch = pa.concat_batches(some)
                    yield from (_checked(batch[rows]) for rows in cuts(row_bytes(batch), 2 * BATCH_BYTES))

    def _rows_per_read(self, group: Any, leaves: list[int]) -> int:
        rows = max(1, group.num_rows)
        unpacked = largest_row = 0
        for column in map(group.column, leaves):
            list_items = max(0, column.num_values - rows)
            unpacked += column.total_uncompressed_size + _NUMBER_BYTES * list_items
            largest_row += _longest_value(column) * column.num_values // rows
        self.file.check_unpacked(unpacked)
        return max(1, min(BATCH_ROWS, _READ_BYTES // max(1, largest_row)))


def _longest_value(column: Any) -> int:
    """An estimate in bytes. A dictionary stores a value once, and any number of rows may repeat it."""
    if "BYTE_ARRAY" not in column.physical_type:
        return _NUMBER_BYTES
    size = column.total_uncompressed_size
    dictionary = 0
    if column.has_dictionary_page:
        stored = column.data_page_offset - column.dictionary_page_offset
        dictionary = size * stored // max(1, column.total_compressed_size)
    return int(max(size // max(1, column.num_values), dictionary, min(size, _PAGE_BYTES)))


def _checked(batch: pa.RecordBatch) -> Cells:
    """Parquet lets a string hold any bytes. A row with one that is not text fails alone."""
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        unreadable = {}
        for index in range(len(batch)):
            try:
                batch.slice(index, 1).to_pylist()
            except UnicodeDecodeError:
                unreadable[index] = not_text("utf-8")
        kept = [None if index in unreadable else index for index in range(len(batch))]
        return Cells(batch.take(pa.array(kept, pa.int64())), unreadable)
    return Cells(batch)
