"""Arrow's file format, which is also Feather's, and its stream format, which Hugging Face's datasets save."""

from collections.abc import Iterator

import pyarrow as pa

from stokehold.bulk.cells import Cells, spellings_of
from stokehold.bulk.row_sizes import cuts, row_bytes
from stokehold.bulk.sources.isolated import UnreadableFile
from stokehold.bulk.sources.reader import Reader, explaining

_FILE_SIGNATURE = b"ARROW1"  # which a stream lacks


class ArrowReader(Reader):
    def open(self) -> None:
        with explaining("the file", UnreadableFile):
            with self.file.open() as stored:
                self._is_stream = stored.read(len(_FILE_SIGNATURE)) != _FILE_SIGNATURE
            with self.file.open() as stored:
                self.schema = (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(stored).schema
        self.columns = self.schema.names

    def read(self, columns: list[str]) -> Iterator[Cells]:
        # To Arrow, no columns means all of them.
        positions = sorted(map(self.columns.index, spellings_of(columns, self.columns))) or [0]
        options = pa.ipc.IpcReadOptions(included_fields=positions)
        with explaining("the rest of the file", UnreadableFile), self.file.open() as stored:
            if self._is_stream:
                batches = pa.ipc.open_stream(stored, options=options)
            else:
                indexed = pa.ipc.open_file(stored, options=options)
                batches = map(indexed.get_batch, range(indexed.num_record_batches))
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and bad ones would crash it
                yield from (Cells(batch[rows]) for rows in cuts(row_bytes(batch)))
