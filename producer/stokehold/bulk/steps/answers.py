"""One step's columns. A row's answer comes from an earlier run if it can, and a new one is saved at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from stokehold.bulk.batch import IDENTITY, column_of, hash_column, with_columns
from stokehold.bulk.row_file import Positions, RowFile, bounded_spans
from stokehold.bulk.steps.reuse import TO_RUN, HashSet, Index, Keys, Mask
from stokehold_core.jobs.errors import StokeholdError

NOT_WANTED, WAITS = -2, -3  # in place of a position. A row waits for the answer of an equal one.

_ROW_BITS = 40  # of a place; the rest number its source


class Stored(Protocol):
    is_update: bool
    unhashed_files: list[str]
    pooling_steps: set[str]

    def read(self, step: str, schema: pa.Schema, *, only_new: bool) -> Iterator[tuple[str, pa.Table]]: ...
    def save(self, step: str, table: pa.Table) -> None: ...


class AnswerStore(Protocol):
    """What a step needs of the run's sink. It has no `answers` if the output is the only record."""

    @property
    def answers(self) -> Stored | None: ...
    def scratch(self) -> TemporaryDirectory[str]: ...
    def check_revision(self, model: str, revision: str, *, is_adapted: bool) -> None: ...


class StepAnswers:
    """`fields` hold an answer and its error. `samples` counts the samples so far, by their columns."""

    def __init__(
        self,
        step: str,
        fields: Sequence[pa.Field],
        store: AnswerStore,
        samples: Mapping[str, int],
        sources: Iterable[str],
    ) -> None:
        self.step, self.store, self.samples = step, store, dict(samples)
        self.error, self.hash = column_of(step, "error"), hash_column(step)
        self.schema = pa.schema([*fields, (self.hash, pa.string())])
        self._with_place = pa.schema([*IDENTITY, *((name, pa.int64()) for name in samples), *self.schema])
        self._source_numbers = {source: number for number, source in enumerate(sources)}
        self._scratch: TemporaryDirectory[str] | None = None
        self._running = HashSet()
        self.run = self.carried = self.shared = 0  # rows
        self.removed = 0  # the old output's rows that no row has equalled

    def open(self, check_running: Callable[[], None] = lambda: None) -> None:
        if stored := self.store.answers:
            self._stored, self._scratch = stored, self.store.scratch()
            self._unhashed = pa.array(stored.unhashed_files, pa.string())
            self._rows = RowFile(Path(self._scratch.name, "rows"))
            self._waiting = RowFile(Path(self._scratch.name, "waiting"))
            self._load(check_running, only_new=False)
            self.removed = self._old.left + self._outdated.left

    def _load(self, check_running: Callable[[], None], *, only_new: bool) -> None:
        is_ordered = self.step not in self._stored.pooling_steps  # where equal rows have equal answers
        indexes = {kind: Index(is_ordered=is_ordered) for kind in ("old", "outdated", "saved")}
        self._old, self._outdated, self._saved = indexes.values()
        for kind, table in self._stored.read(self.step, self._with_place, only_new=only_new):
            check_running()
            indexes[kind].add(self._keys(table), self._places(table), len(self._rows))
            if kind != "outdated":
                self._rows.add(table.select(self.schema.names))
        for index in indexes.values():
            index.sort()

    def _places(self, table: pa.Table) -> Keys:
        sources, numbers = table["source"].combine_chunks().dictionary_encode(), self._source_numbers
        known = [numbers.setdefault(name, len(numbers)) for name in sources.dictionary.to_pylist()]
        rows = np.asarray(table["row"])
        for name, count in self.samples.items():
            rows = rows * count + np.asarray(table[name].fill_null(0))
        return np.asarray((np.array(known, np.int64)[sources.indices] << _ROW_BITS) + rows, np.uint64)

    def _keys(self, table: pa.Table) -> Keys:
        """Outside an update no row has moved, and equal rows must not take each other's answers."""
        keys = _digests(table[self.hash]).view(np.uint64)[::2]
        if not self._stored.is_update:
            keys = keys ^ self._places(table)
        elif len(self._unhashed):
            keys = np.where(pc.is_in(table["source"], self._unhashed), self._places(table), keys)
        return keys << np.uint64(1)

    def begun(self, contents: Iterable[bytes], is_wanted: Mask, errors: Mapping[int, str]) -> pa.Table:
        """The hash of what each row sends, if it is to, and why a row cannot."""
        texts = list(map(errors.get, range(len(is_wanted)))) if errors else pa.nulls(len(is_wanted))
        hashes = hashes_of(contents, ~is_wanted)
        return pa.table({self.hash: hashes, self.error: pa.array(texts, pa.string())})

    def find(self, table: pa.Table, are_deterministic: Callable[[], Mask], *, may_wait: bool) -> Positions:
        """Where each row's answer is. `table` has the hashes, which are null for rows that want none."""
        is_wanted = np.asarray(table[self.hash].is_valid())
        if not self._scratch:
            return np.where(is_wanted, TO_RUN, NOT_WANTED)
        keys = self._keys(table)
        found = self._old.take(keys)
        self._outdated.take(keys[found < 0])
        found[found < 0] = self._saved.take(keys[found < 0])
        alike = np.flatnonzero((found < 0) & is_wanted & are_deterministic())
        for index in (self._old, self._saved):
            found[alike] = index.first(keys[alike])
            alike = alike[found[alike] < 0]
        if may_wait and self._stored.is_update:
            found[alike[self._running.add(_digests(table[self.hash].take(alike)))]] = WAITS
        found[~is_wanted] = NOT_WANTED
        self.run += int(np.count_nonzero(found == TO_RUN))
        self.carried += int(np.count_nonzero(found >= 0))
        self.removed = self._old.left + self._outdated.left
        return found

    def sizes(self, found: Positions) -> NDArray[np.int64]:
        return self._rows.sizes(found) if self._scratch else np.zeros(len(found), np.int64)

    def take(self, table: pa.Table, found: Positions) -> tuple[pa.Table, Mask]:
        """The table with the stored answers, and which of its rows must be run."""
        answers = self._rows.take(found) if (found >= 0).any() else self.table(len(table), {})
        is_other = pc.not_equal(answers[self.hash], table[self.hash])  # a key is only a part of the hash
        own = {self.hash: table[self.hash], self.error: pc.coalesce(table[self.error], answers[self.error])}
        must_run = (found == TO_RUN) | np.asarray(is_other.fill_null(False))
        return with_columns(table, with_columns(answers, pa.table(own))), must_run

    def table(self, rows: int, columns: Mapping[str, Any]) -> pa.Table:
        """With nulls in the columns that are not given."""
        arrays = [columns[f.name] if f.name in columns else pa.nulls(rows, f.type) for f in self.schema]
        return pa.table(arrays, schema=self.schema)

    def fill(self, table: pa.Table, indices: Sequence[int], columns: Mapping[str, Any]) -> pa.Table:
        """Saves the new answers of the rows at these indices, and puts them in the table."""
        is_whole = len(indices) == len(table)
        theirs = table if is_whole else table.take(np.asarray(indices, np.int64))
        new = self.table(len(indices), {**columns, self.hash: theirs[self.hash]})
        if self._scratch:
            self._stored.save(self.step, with_columns(theirs, new).select(self._with_place.names))
        if not is_whole:
            order = np.arange(len(table))
            order[indices] = len(table) + np.arange(len(indices))
            new = pa.concat_tables([table.select(self.schema.names).cast(self.schema), new]).take(order)
        return with_columns(table, new)

    def finished(self, table: pa.Table) -> pa.Table:
        """A row's `error` is that of the first step that failed it."""
        if table[self.error].null_count == len(table):
            return table
        if not self.step:  # a plain run's column has no nulls
            return with_columns(table, pa.table({"truncated": table["truncated"].fill_null(False)}))
        own = pc.binary_join_element_wise(self.step, table[self.error], ": ")
        return with_columns(table, pa.table({"error": pc.coalesce(table["error"], own)}))

    def hold(self, table: pa.Table) -> None:
        self._waiting.add(table)

    def held(self, check_running: Callable[[], None]) -> Iterator[pa.Table]:
        """The rows that have waited, now that the rows that they equal have been run."""
        if not (self._scratch and len(self._waiting)):
            return
        self._load(check_running, only_new=True)
        for table in self._waiting.look_up(np.arange(len(self._waiting))):
            found = self._saved.first(self._keys(table))
            for _, part, [must_run] in with_stored_answers(table, [self], [found]):
                check_running()
                if must_run.any():
                    raise StokeholdError("saved answers have gone; the same command runs them again")
                self.shared += len(part)
                yield part

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def notes(self) -> list[str]:
        if not (self._scratch and self._stored.is_update):
            return []
        said = f"{self.step or 'update'}: {self.run:,} rows were run, {self.carried:,} were carried over"
        return [f"{said}, and {self.shared:,} share the answer of an equal row" if self.shared else said]


def with_stored_answers(
    table: pa.Table, steps: list[StepAnswers], found: list[Positions]
) -> Iterator[tuple[slice, pa.Table, list[Mask]]]:
    """In parts of a bounded size, each with its place in the table, and the rows that each step must run."""
    for span in bounded_spans(np.sum(list(map(StepAnswers.sizes, steps, found)), axis=0)):
        part, must_run = table[span], []
        for answers, positions in zip(steps, found, strict=True):
            part, mask = answers.take(part, positions[span])
            must_run.append(mask)
        yield span, part, must_run


def hashes_of(contents: Iterable[bytes], is_null: Mask | None = None) -> pa.Array:
    """Outputs store these, so a change to them or to the contents would make every update run every row."""
    return pa.array(list(map(xxh3_128_hexdigest, contents)), pa.string(), mask=is_null)


def _digests(hashes: pa.ChunkedArray) -> NDArray[np.bytes_]:
    return np.frombuffer(bytes.fromhex("".join(hashes.fill_null("0" * 32).to_pylist())), "S16")
