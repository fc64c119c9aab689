"""The answers that a run need not ask for again: those that runners saved, and in an update, the output's."""

import struct
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stokehold.bulk.batch import column_of, hash_column
from stokehold.bulk.cells import batched
from stokehold.bulk.column_types import conformed
from stokehold.bulk.migrations import outputs as released
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.log import Log
from stokehold.bulk.sinks.resume import Mode
from stokehold.bulk.sinks.state import State
from stokehold.bulk.sinks.tally import ByRow, Tally

# Before each saved table: its step's number, its length and its checksum. A crash may damage a log's end.
_HEADER = struct.Struct("<QQQ")

_Guard = Callable[[], AbstractContextManager[None]]


class StoredAnswers:
    """Each runner saves its own as they come: in a new folder, with its checkpoint and a log of Arrow tables.

    `before` counts the output's rows as the run found them.
    """

    def __init__(self, state: State, before: Tally, origin: Origin, mode: Mode, writing: _Guard) -> None:
        self._state, self._sink, self._before, self._origin = state, state.sink, before, origin
        self._writing, self.is_update, self._is_retry = writing, mode.update, mode.retry_failed
        self.reasons: dict[str, str] = {}  # by step, why none of the output's answers stand
        self.pooling_steps = {step for step, task in origin.tasks.items() if task in ("embed", "pool")}
        self._columns = (mode.update and self._sink.stored_schema()) or pa.schema([])  # of the output
        self.unhashed_files = released.unhashed_files(self._sink.origin, origin, self._columns)
        parents = (
            [state.answers_of_runs, state.answers_of_updates] if mode.update else [state.answers_of_runs]
        )
        folders = (folder for parent in parents for folder in (parent, *parent.children()))
        self._earlier = [(folder, earlier) for folder in folders if (earlier := state.origin_in(folder))]
        for earlier in [self._sink.origin, *(earlier for _, earlier in self._earlier)]:
            self._take_revisions(earlier)
        self.folder = parents[-1] / str(time.time_ns())
        self.folder.make_folder()
        self.log = Log(self.folder / "log", self.folder)

    def save(self, step: str, table: pa.Table) -> None:
        with pa.ipc.new_stream(data := pa.BufferOutputStream(), table.schema) as stream:
            stream.write_table(table)
        content, number = data.getvalue(), self._origin.step_names.index(step)
        with self._writing():
            self.log.add(_HEADER.pack(number, len(content), xxh3_64_intdigest(content)) + content)
            if self.log.is_full:
                self.log.commit()

    def read(self, step: str, schema: pa.Schema, *, only_new: bool) -> Iterator[tuple[str, pa.Table]]:
        """The output's answers, each once, which are "old" or "outdated". Then those that are "saved"."""
        if only_new:
            with self._writing():
                self.log.commit()
            yield from (("saved", table) for table in saved_in(self.folder, self._origin, step))
            return
        if self.is_update and self._before.rows:
            yield from self._in_output(step, schema)
        for folder, earlier in self._earlier:
            if self._why_none_stand(earlier, step):
                continue
            may_be_written = self._state.answers_of_runs.holds(folder)
            for table in saved_in(folder, earlier, step):
                if may_be_written and earlier.samples == self._sink.origin.samples:
                    held = self._before.rows_held.get(table)
                    table = table.filter(~(held.any(axis=1) if self.is_update else held.all(axis=1)))
                if set(schema.names) <= {*table.column_names, *self._origin.samples}:
                    table = table.filter(~self._is_outdated(earlier, step, table, if_failed=True))
                    yield "saved", conformed(table, schema)

    def _in_output(self, step: str, schema: pa.Schema) -> Iterator[tuple[str, pa.Table]]:
        earlier = self._sink.origin
        # An answer is repeated for each sample that a later step took.
        seen = ByRow(np.bool_, {name: n for name, n in earlier.samples.items() if name in schema.names})
        if reason := self._why_none_stand(earlier, step) or self._lacking_column(step, schema):
            self.reasons[step] = reason
            for table in self._sink.read(seen.key.append(schema.field(hash_column(step)))):
                yield "outdated", conformed(table.filter(seen.add(table, True)), schema)
            return
        for table in self._sink.read(schema):
            is_first = seen.add(table, True)
            is_outdated = self._is_outdated(earlier, step, table, if_failed=self._is_retry)
            yield "old", table if (stands := is_first & ~is_outdated).all() else table.filter(stands)
            yield "outdated", table.filter(is_first & is_outdated)

    def _why_none_stand(self, earlier: Origin, step: str) -> str | None:
        return earlier.answers_difference(self._origin, step, is_retry=self._is_retry)

    def _is_outdated(self, earlier: Origin, step: str, table: pa.Table, if_failed: bool) -> NDArray[np.bool_]:
        masks = [rows for _, rows in released.faults_of_rows(earlier, table)]
        if if_failed:
            masks.append(table[column_of(step, "error")].is_valid())
        if earlier.has_lower_limit(self._origin, step):
            masks.append(pc.equal(table[column_of(step, "finish_reason")], "length"))
        return np.asarray(reduce(pc.or_kleene, masks, pa.repeat(False, len(table))).fill_null(False))

    def _lacking_column(self, step: str, schema: pa.Schema) -> str | None:
        earlier, held = self._sink.origin, set(self._columns.names)
        if earlier.settings["task"] == "pool":
            held = released.answer_columns(earlier, self._origin, self._columns, self._sink.read)
        held |= {*self._origin.samples, hash_column(step)}
        lacking = [name for name in schema.names if name not in held]
        return f"the output has no answers in a column {lacking[0]}" if lacking else None

    def _take_revisions(self, earlier: Origin) -> None:
        """With no worker up, a model's revision is known only from the runs whose answers stand."""
        for step in self._origin.step_names:
            model = self._origin.settings_of(step).get("model")
            if model in earlier.revisions and not self._why_none_stand(earlier, step):
                self._origin.revisions.setdefault(model, earlier.revisions[model])
                self._origin.is_adapted |= earlier.is_adapted


def saved_in(folder: Location, origin: Origin, step: str) -> Iterator[pa.Table]:
    yield from released.saved_answers(folder)
    logged = _logged(Log(folder / "log", folder), origin.step_names.index(step))
    for tables in batched(logged, pa.Table.get_total_buffer_size, enough_items=256):
        yield pa.concat_tables(tables).combine_chunks()


def _logged(log: Log, step_number: int) -> Iterator[pa.Table]:
    for piece in log.pieces():
        size = piece.fs.size(piece.path)
        with piece.open() as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                number, length, checksum = _HEADER.unpack(header)
                if number != step_number:
                    file.seek(min(length, size), 1)
                elif xxh3_64_intdigest(content := file.read(min(length, size))) == checksum:
                    yield pa.ipc.open_stream(content).read_all()
