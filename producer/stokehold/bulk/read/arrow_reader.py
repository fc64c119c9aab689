"""Arrow IPC. Where a file turns out damaged, one failed row stands for the rest."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from stokehold.bulk.read.chunks import CHUNK_BYTES, Chunk, spellings_of
from stokehold.bulk.read.extractors import UnreadableFile
from stokehold.bulk.read.readers import Reader, reading
from stokehold.bulk.read.row_sizes import cuts, row_bytes
from stokehold.bulk.read.sources import InputChanged, Source
from stokehold_core.jobs.errors import InvalidRequest

_ARROW_FILE_SIGNATURE = b"ARROW1"  # which a stream lacks


class ArrowReader(Reader):
    """The file format, which is also Feather's, or the stream format, which Hugging Face's datasets save."""

    def __init__(self, source: Source) -> None:
        self.name, self._source = source.name, source
        with self._open() as (schema, _):
            self.schema, self.columns = schema, schema.names

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        present = spellings_of(columns, self.columns)
        try:
            # To Arrow, no columns means all of them.
            with self._open(sorted(map(self.columns.index, present)) or [0]) as (_, batches):
                for batch in batches:
                    batch.validate(full=True)  # Arrow trusts a file's offsets, and bad ones would crash it
                    yield from (Chunk(batch[rows]) for rows in cuts(row_bytes(batch), CHUNK_BYTES))
        except UnreadableFile as error:
            yield Chunk([{}], {0: f"the rest of {error}"})

    @contextmanager
    def _open(self, columns: list[int] | None = None) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
        options = pa.ipc.IpcReadOptions(included_fields=columns)
        try:
            with reading("the file"), self._source.open() as file:
                is_stream = file.read(len(_ARROW_FILE_SIGNATURE)) != _ARROW_FILE_SIGNATURE
            with reading("the file"), self._source.open() as file:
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
