"""A folder of Parquet parts. A part appears whole or not at all, and holds rows in the order they ended."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stokehold.bulk.places import Place
from stokehold.bulk.write.access import copy_access
from stokehold.bulk.write.tally import have_failed

PART_BYTES = 2**27  # also keeps a part's vectors far below Arrow's 2^31 elements to an array
ROW_GROUP_BYTES = 2**23

# With "train" in the parts' names, Hugging Face's `datasets` reads only them, and not `_SUCCESS` too.
_ENDING, _EARLIER_ENDING = ".train.parquet", ".parquet"
_PART = re.compile(r"part-(\d+)(?:\.train)?\.parquet")
_TALLIED = ("source", "row", "error", "truncated", "finish_reason")
_FOOTER = b"stokehold.origin"


class ParquetSink:
    """`footer` gives what each part says of its own origin."""

    def __init__(
        self, folder: Place, state: Place, schema: pa.Schema, footer: Callable[[], bytes] = bytes
    ) -> None:
        self._folder, self._state, self.schema, self._footer = folder, state, schema, footer
        self._success, self._may_be_marked = folder / "_SUCCESS", True
        self._ending = _ENDING
        self._pending: list[pa.Table] = []
        self._pending_bytes = self._part_bytes = 0
        self._part: ExitStack | None = None
        self._writer: Any = None
        self._next_number = 0

    def is_empty(self) -> bool:
        return all(child.name.startswith((".", "_")) for child in self._folder.children())

    def stored_schema(self) -> pa.Schema | None:
        for part in self._parts():
            with part.open() as stored:
                return pq.read_schema(stored)
        return None

    def stored_footer(self) -> bytes | None:
        """That of the newest part that can be read."""
        for part in reversed(self._parts()):
            with suppress(pa.ArrowInvalid, OSError), part.open() as stored:
                return (pq.read_metadata(stored).metadata or {}).get(_FOOTER)
        return None

    def scan(self) -> Iterator[pa.Table]:
        """A part that a crash of the machine has damaged is removed, so its rows are done again."""
        for part in self._parts():
            self._next_number = max(self._next_number, _number(part) + 1)
            self._ending = _ENDING if part.name.endswith(_ENDING) else _EARLIER_ENDING
            try:
                with part.open() as stored:
                    file = pq.ParquetFile(stored)
                    table = file.read([name for name in _TALLIED if name in file.schema_arrow.names])
            except (pa.ArrowInvalid, OSError) as error:
                if isinstance(error, OSError) and (error.errno or not part.is_local):
                    raise  # the storage failed, which says nothing against the part
                self._unmark()
                part.remove()
            else:
                yield table

    def repair(self) -> None:
        for _ in self.scan():
            pass

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """These columns of every row. One that the output lacks is null."""
        for part in self._parts():
            with part.open() as stored:
                file = pq.ParquetFile(stored, pre_buffer=False)
                names = [name for name in schema.names if name in file.schema_arrow.names]
                for group in range(file.num_row_groups):  # whose bytes are bounded, unlike a batch's
                    found = file.read_row_group(group, names, use_threads=False)
                    arrays = [
                        found[f.name] if f.name in names else pa.nulls(len(found), f.type) for f in schema
                    ]
                    yield pa.table(arrays, schema=schema)

    def replace_with(self, folder: Place, names: list[str]) -> None:
        """Make these files of the folder the only parts. Those that have gone from it are already here."""
        self.begin()
        old, new = self._parts(), [part for part in folder.children() if _PART.fullmatch(part.name)]
        for part in new if old else ():
            copy_access(old[0], part)
        self._unmark()
        for part in old:
            if part.name not in names:
                part.remove()
        for part in new:
            part.publish(self._folder / part.name)

    def clear(self) -> None:
        self._unmark()
        for part in self._parts():
            part.remove()
        self._next_number, self._ending = 0, _ENDING

    def drop_failed(self) -> None:
        self.drop(have_failed, ["error"])

    def drop(self, choose: Callable[[pa.Table], NDArray[np.bool_]], columns: list[str] | None = None) -> None:
        for part in self._parts():
            with part.open() as stored:
                file = pq.ParquetFile(stored)
                if not (is_dropped := choose(file.read(columns))).any():
                    continue
                table = file.read().filter(~is_dropped)
            self._unmark()
            if len(table):
                with self._writing(part, table.schema) as writer:
                    writer.write_table(table)
            else:
                part.remove()

    def begin(self) -> None:
        self._folder.fs.makedirs(self._folder.path, exist_ok=True)

    def _unmark(self) -> None:
        """Only once the rows change, so that a run that is refused leaves a finished output finished."""
        if self._may_be_marked:
            self._success.remove()
            self._may_be_marked = False

    def write(self, table: pa.Table) -> None:
        self._unmark()
        self._pending.append(table)
        self._pending_bytes += table.nbytes
        if self._pending_bytes >= ROW_GROUP_BYTES:
            self._write_row_group()
        if self._part_bytes >= PART_BYTES:
            self.commit()

    def commit(self) -> None:
        if self._pending:
            self._write_row_group()
        part, self._part, self._part_bytes = self._part, None, 0
        if part:
            part.close()

    def finish(self, *, is_whole: bool) -> None:
        if not (self._pending or self._part or self._parts()):
            self.write(self.schema.empty_table())
        self.commit()
        for part in self._parts():
            if not part.name.endswith(_ENDING):
                self._unmark()
                part.publish(self._folder / f"part-{_number(part):05}{_ENDING}")
        if is_whole:
            self._success.open("wb").close()

    def notes(self) -> list[str]:
        return []

    def _write_row_group(self) -> None:
        table, size = _in_order(self._pending), self._pending_bytes
        self._pending, self._pending_bytes = [], 0
        # If the write fails, leaving the stack discards the draft. Otherwise `pop_all` keeps it open.
        with self._part or ExitStack() as part:
            if self._part is None:
                name = self._folder / f"part-{self._next_number:05}{self._ending}"
                self._writer = part.enter_context(self._writing(name, self.schema))
                self._next_number += 1
            self._part = None
            self._writer.write_table(table)
            self._part, self._part_bytes = part.pop_all(), self._part_bytes + size

    @contextmanager
    def _writing(self, part: Place, schema: pa.Schema) -> Iterator[Any]:
        # Vectors do not compress, and a dictionary or statistics of them would cost most of the time.
        plain = [field.name for field in schema if not pa.types.is_nested(field.type)]
        with (
            part.replacing(self._state, pa.OSFile, self._publish) as file,
            pq.ParquetWriter(
                file,
                schema,
                compression=dict.fromkeys(plain, "zstd"),
                use_dictionary=["source", "error", "finish_reason"],
                write_statistics=plain,
                write_batch_size=2**16,
            ) as writer,
        ):
            yield writer
            writer.add_key_value_metadata({_FOOTER: self._footer()})

    def _publish(self, draft: Place, part: Place) -> None:
        for model in self._parts()[:1] if part.is_local else ():
            copy_access(model, draft)
        draft.publish(part)

    def _parts(self) -> list[Place]:
        return sorted((part for part in self._folder.children() if _PART.fullmatch(part.name)), key=_number)


def _number(part: Place) -> int:
    return int(part.name.removeprefix("part-").partition(".")[0])


def _in_order(tables: list[pa.Table]) -> pa.Table:
    """Sorted by source and row. Whole tasks are put in order first, which mostly spares copying them."""
    filled = [table for table in tables if len(table)]
    filled.sort(key=lambda table: (table["source"][0].as_py(), table["row"][0].as_py()))
    table = pa.concat_tables(filled or tables)
    order = pc.sort_indices(table.select(["source", "row"]), [("source", "ascending"), ("row", "ascending")])
    return table if (np.diff(order.to_numpy().astype(np.int64)) == 1).all() else table.take(order)
