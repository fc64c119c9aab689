"""A folder of Parquet parts. A part appears whole or not at all, and holds rows in the order they ended."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stokehold.bulk.column_types import conformed
from stokehold.bulk.migrations.outputs import rename_parts
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.access import copy_access
from stokehold.bulk.sinks.checkpoint import OUTPUT_VERSION, Origin

PART_BYTES = 2**27  # also keeps a part's vectors far below Arrow's 2^31 elements to an array
ROW_GROUP_BYTES = 2**23

_PART = re.compile(r"part-(\d+)(?:\.train)?\.parquet")
_FOOTER = b"stokehold.origin"

_Write = Callable[[pa.Table], None]


class ParquetSink:
    """Set `schema` and `origin` before it is used. Each part's footer has the origin."""

    schema: pa.Schema
    origin: Origin

    def __init__(self, folder: Location, state: Location) -> None:
        self._folder, self.state, self._success = folder, state, folder / "_SUCCESS"
        self._pending: list[pa.Table] = []  # for the next row group
        self._pending_bytes = self._part_bytes = 0
        self._part = ExitStack()  # closing it publishes the open part
        self._writer: _Write | None = None

    @property
    def is_full(self) -> bool:
        return self._part_bytes >= PART_BYTES

    def is_empty(self) -> bool:
        return all(child.name.startswith((".", "_")) for child in self._folder.children())

    def stored_schema(self) -> pa.Schema | None:
        for part in _parts(self._folder):
            with part.open() as file:
                return pq.read_schema(file)
        return None

    def scan(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """A part that a crash of the machine has damaged is removed, so its rows are done again."""
        for part in _parts(self._folder):
            try:
                yield from list(_row_groups(part, schema))
            except (pa.ArrowInvalid, OSError) as error:
                if isinstance(error, OSError) and (error.errno or not part.is_local):
                    raise  # the storage failed, which says nothing against the part
                self._remove(part)

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """These columns of every row. A column that the output lacks is null."""
        for part in _parts(self._folder):
            yield from _row_groups(part, schema)

    def draft_in(self, folder: Location) -> "ParquetSink":
        return ParquetSink(folder, folder)

    def replace_with(self, folder: Location, names: list[str]) -> None:
        """Make the parts with these names the only ones. A killed runner may have moved some already."""
        self._folder.make_folder()
        old, new = _parts(self._folder), _parts(folder)
        for part in new if old else ():
            copy_access(old[0], part)
        self._success.remove()
        for part in old:
            if part.name not in names:
                part.remove()
        for part in new:
            part.publish(self._folder / part.name)

    def clear(self) -> None:
        self._success.remove()
        for part in _parts(self._folder):
            part.remove()

    def begin(self, *, drop_failed: bool) -> None:
        self._folder.make_folder()
        rename_parts(self._folder)
        for part in _parts(self._folder) if drop_failed else ():
            with part.open() as stored:
                file = pq.ParquetFile(stored)
                if (errors := file.read(["error"])["error"]).null_count == len(errors):
                    continue
                table = file.read().filter(errors.is_null())
            if len(table):
                with self._writing(part, table.schema) as write:
                    write(table)
            else:
                self._remove(part)

    def write(self, table: pa.Table) -> None:
        self._pending.append(table)
        self._pending_bytes += table.nbytes
        if self._pending_bytes >= ROW_GROUP_BYTES:
            self._write_row_group()

    def commit(self) -> None:
        if self._pending:
            self._write_row_group()
        self._writer, self._part_bytes = None, 0
        self._part.close()

    def finish(self, *, is_whole: bool) -> list[str]:
        if not (self._pending or self._writer or _parts(self._folder)):
            self.write(self.schema.empty_table())
        self.commit()
        if is_whole:
            self._success.open("wb").close()
        return []

    def _write_row_group(self) -> None:
        table, write = _in_order(self._pending), self._writer
        self._part_bytes += self._pending_bytes
        self._pending, self._pending_bytes, self._writer = [], 0, None
        with self._part as part:  # if the write fails, leaving the stack discards the draft
            write = write or part.enter_context(self._writing(self._next_part(), self.schema))
            write(table)
            self._writer, self._part = write, part.pop_all()

    def _next_part(self) -> Location:
        """With "train" in their names, the library `datasets` reads only the parts, and not `_SUCCESS`."""
        number = max(map(_number, _parts(self._folder)), default=-1) + 1
        return self._folder / f"part-{number:05}.train.parquet"

    @contextmanager
    def _writing(self, part: Location, schema: pa.Schema) -> Iterator[_Write]:
        # Vectors do not compress, and a dictionary or statistics of them would cost most of the time.
        plain = [field.name for field in schema if not pa.types.is_nested(field.type)]
        with (
            part.replacing(self.state, pa.OSFile, self._publish) as file,
            pq.ParquetWriter(
                file,
                schema.with_metadata({"stokehold.version": str(OUTPUT_VERSION)}),
                compression=dict.fromkeys(plain, "zstd"),
                use_dictionary=["source", "error", "finish_reason"],
                write_statistics=plain,
                write_batch_size=2**16,
            ) as writer,
        ):

            def write(table: pa.Table) -> None:
                writer.write_table(table)
                # This starts the disk on it. A whole part synced at once would stall a Redis on that disk.
                if part.is_local and sys.platform == "linux":
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

            yield write
            footer = self.origin.model_dump_json(exclude={"files", "read_by"})
            writer.add_key_value_metadata({_FOOTER: footer})

    def _publish(self, draft: Location, part: Location) -> None:
        for model in _parts(self._folder)[:1] if part.is_local else ():
            copy_access(model, draft)
        self._success.remove()  # only now, so that a run that is refused leaves a finished output finished
        draft.publish(part)

    def _remove(self, part: Location) -> None:
        self._success.remove()
        part.remove()


def stored_footer(folder: Location) -> bytes | None:
    """That of the newest part that can be read."""
    for part in reversed(_parts(folder)) if folder.fs.isdir(folder.path) else ():
        with suppress(pa.ArrowInvalid, OSError), part.open() as file:
            return (pq.read_metadata(file).metadata or {}).get(_FOOTER) or None
    return None


def _row_groups(part: Location, schema: pa.Schema) -> Iterator[pa.Table]:
    """Their bytes are bounded, unlike a batch's."""
    with part.open() as stored:
        file = pq.ParquetFile(stored, pre_buffer=False)
        for group in range(file.num_row_groups):
            yield conformed(file.read_row_group(group, schema.names, use_threads=False), schema)


def _parts(folder: Location) -> list[Location]:
    return sorted((part for part in folder.children() if _PART.fullmatch(part.name)), key=_number)


def _number(part: Location) -> int:
    return int(part.name.removeprefix("part-").partition(".")[0])


def _in_order(tables: list[pa.Table]) -> pa.Table:
    """Sorted by source and row. Whole tasks are put in order first, which mostly spares copying them."""
    filled = [table for table in tables if len(table)]
    filled.sort(key=lambda table: (table["source"][0].as_py(), table["row"][0].as_py()))
    table = pa.concat_tables(filled or tables)
    order = pc.sort_indices(table.select(["source", "row"]), [("source", "ascending"), ("row", "ascending")])
    return table if (np.diff(order.to_numpy().astype(np.int64)) == 1).all() else table.take(order)
