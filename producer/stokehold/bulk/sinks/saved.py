"""Answers that are not in the output yet, saved as they come so that none is paid for twice."""

import struct
from collections.abc import Iterator

import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from stokehold.bulk.cells import batched
from stokehold.bulk.migrations.outputs import saved_answers
from stokehold.bulk.places import Place
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.log import Log

# Before each table: its length and checksum. A crash may leave the end of a file cut short, or full of zeros.
_HEADER = struct.Struct("<QQ")


class SavedAnswers:
    """One runner's. Its folder has a checkpoint, and a log of Arrow tables for each step."""

    def __init__(self, folder: Place, origin: Origin) -> None:
        self.folder, self.origin = folder, origin
        self._folders = {step: folder / xxh3_64_hexdigest(step.encode()) for step in origin.step_names}
        self._logs = {step: Log(folder / "log", folder) for step, folder in self._folders.items()}

    def begin(self) -> None:
        for folder in self._folders.values():
            folder.make_folder()

    def add(self, step: str, table: pa.Table) -> None:
        data = pa.BufferOutputStream()
        with pa.ipc.new_stream(data, table.schema) as stream:
            stream.write_table(table)
        content = data.getvalue()
        self._logs[step].add(_HEADER.pack(len(content), xxh3_64_intdigest(content)) + content)
        if self._logs[step].is_full:
            self.commit()

    def commit(self) -> None:
        for log in self._logs.values():
            log.commit()

    def read(self, step: str) -> Iterator[pa.Table]:
        yield from saved_answers(self.folder)
        for tables in batched(self._tables(step), pa.Table.get_total_buffer_size, enough_items=256):
            yield pa.concat_tables(tables).combine_chunks()

    def _tables(self, step: str) -> Iterator[pa.Table]:
        for piece in self._logs[step].pieces():
            size = piece.fs.size(piece.path)
            with piece.open() as file:
                while len(header := file.read(_HEADER.size)) == _HEADER.size:
                    length, checksum = _HEADER.unpack(header)
                    if xxh3_64_intdigest(content := file.read(min(length, size))) != checksum:
                        break
                    yield pa.ipc.open_stream(content).read_all()
