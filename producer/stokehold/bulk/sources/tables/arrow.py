"""Arrow's file format, which is also Feather's, and its stream format, which Hugging Face's datasets save."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from stokehold.bulk.cells import Cells, spellings_of
from stokehold.bulk.row_sizes import cuts, row_bytes
from stokehold.bulk.sources.file import InputChanged
from stokehold.bulk.sources.isolated import UnreadableFile
from stokehold.bulk.sources.reader import Reader, refusing
from stokehold_core.jobs.errors import InvalidRequest

_FILE_SIGNATURE = b"ARROW1"  # which a stream lacks


class ArrowReader(Reader):
    def open(self) -> None:
        with self._opened("the file") as (schema, _):
            self.schema, self.columns = schema, schema.names

    def read(self, columns: list[str]) -> Iterator[Cells]:
        # To Arrow, no columns means all of them.
        positions = sorted(map(self.columns.index, spellings_of(columns, self.columns))) or [0]
        with self._opened("the rest of the file", positions) as (_, batches):
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and bad ones would crash it
                yield from (Cells(batch[rows]) for rows in cuts(row_bytes(batch)))

    @contextmanager
    def _opened(
        self, called: str, positions: list[int] | None = None
    ) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
        """Damage fails one row, where in another table it would refuse the run."""
        options = pa.ipc.IpcReadOptions(included_fields=positions)
        try:
            with refusing(called), self.file.open() as file:
                is_stream = file.read(len(_FILE_SIGNATURE)) != _FILE_SIGNATURE
            with refusing(called), self.file.open() as file:
                if is_stream:
                    stream = pa.ipc.open_stream(file, options=options)
                    yield stream.schema, stream
                else:
                    indexed = pa.ipc.open_file(file, options=options)
                    yield indexed.schema, map(indexed.get_batch, range(indexed.num_record_batches))
        except InputChanged:
            raise
        except InvalidRequest as error:
            raise UnreadableFile(str(error)) from None
