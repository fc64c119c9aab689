"""A run's output: locked, matched with what it was made from, and made durable as it grows."""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.batch import ROW_HASH, hash_column
from stokehold.bulk.migrations.corrections import files_read_alike
from stokehold.bulk.places import Place
from stokehold.bulk.sinks.access import guard_state
from stokehold.bulk.sinks.checkpoint import Origin, OtherRevision, refusal
from stokehold.bulk.sinks.csv import CsvSink
from stokehold.bulk.sinks.earlier import Contents, Outdated, fault_in_rows, lacking_column
from stokehold.bulk.sinks.jsonl import JsonlSink
from stokehold.bulk.sinks.lock import Lease, LocalLock, lock
from stokehold.bulk.sinks.naming import beside, output_format, state_folder
from stokehold.bulk.sinks.parquet import ParquetSink, stored_footer
from stokehold.bulk.sinks.saved import SavedAnswers
from stokehold.bulk.sinks.staging import Sink, Staging
from stokehold.bulk.sinks.tally import Tally
from stokehold_core.jobs.errors import InvalidRequest, JobFailed, StokeholdError

__all__ = ["Contents", "Mode", "Output"]

# A kill may lose the rows since the last commit: a tenth of the time so far, within these bounds.
_MIN_COMMIT_SECONDS, _MAX_COMMIT_SECONDS = 1, 60

_SCRATCH = ".scratch"  # how the names of temporary folders end


@dataclass(frozen=True)
class Mode:
    overwrite: bool = False
    update: bool = False
    retry_failed: bool = False
    accepts_errors: bool = False  # an update may put errors in the place of answers
    is_limited: bool = False  # the run may stop before its input's end
    locked: bool = True  # or else the caller keeps other runners out


class Output:
    """It touches nothing until `check` or `open`. Any thread may then use it."""

    def __init__(self, place: Place, mode: Mode) -> None:
        self.place, self.name, self.id, self._mode = place, place.name, place.path, mode
        self._format = output_format(place)
        assert self._format == "jsonl" or mode.locked, "only JSONL drops the rows that a stale runner repeats"
        self.is_typed, self.is_update = self._format == "parquet", mode.update
        self.resumed = 0  # the rows that it had when it was opened, unless it is being updated
        self.notes: list[str] = []  # for the summary
        self._state = state_folder(place, is_folder=self.is_typed)
        self._staging, self._guard = Staging(self._state), threading.RLock()
        self._origin = Origin(settings={})
        self.tally = Tally(self._origin)
        self._lock: LocalLock | Lease | None = None
        self._target: Sink | None = None  # takes the rows: the output's own sink, or an update's new one
        self._saved: list[SavedAnswers] = []  # this runner's comes last
        self._opened = self._committed = time.monotonic()

    def holds(self, place: Place) -> bool:
        return self.place.holds(place) or self._state.holds(place)

    def was_begun(self) -> bool:
        return bool((self._state / "checkpoint").exists() or self._footer())

    def earlier(self) -> Origin | None:
        """A folder that was moved has left its checkpoint behind, and may lie beside another's."""
        if self._mode.overwrite:
            return None
        own, in_parts = self._origin_in(self._state), Origin.parse(self._footer(), self.place)
        return in_parts if in_parts and not (own and own.id == in_parts.id) else own

    def refusal(self, reason: str) -> InvalidRequest:
        return refusal(self.place, reason, can_update=self._origin.can_update)

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Beside a local output, since the system's temporary folder may be small or in memory."""
        folder = self._state.path if self.place.is_local else None
        return tempfile.TemporaryDirectory(_SCRATCH, dir=folder, ignore_cleanup_errors=True)

    def check(self, contents: Contents) -> None:
        """Refuse what `open` would, and leave the rows as they are."""
        with self._writing():
            self._check_is_ours(contents)
            if not self.was_begun():
                return
            try:
                self._claim()
                if not (self._mode.update or self._mode.retry_failed):
                    self._resume(self.earlier(), may_reread=False)
            finally:
                self.close()

    def open(self, contents: Contents) -> None:
        with self._writing():
            self._check_is_ours(contents)
            self._claim()
            earlier, origin, mode = self.earlier(), contents.origin, self._mode
            if earlier and mode.retry_failed and not mode.is_limited:
                # Cut answers must not go before longer ones have come, nor a failed row's other answers.
                self.is_update |= bool(origin.steps) or earlier.has_lower_limit(origin, "")
            self._target = self._begin_update(earlier) if self.is_update else self._begin_run(earlier)
            if self.is_update or origin.steps:
                self._open_saved_answers()
            self._save_origin()

    def missing(self, table: pa.Table) -> NDArray[np.bool_]:
        """The rows that the output lacked when it was opened, or lacked a sample of."""
        return np.asarray(~self.tally.earlier_rows.get(table).all(axis=1))

    def write(self, table: pa.Table) -> None:
        with self._writing():
            assert self._target
            self._target.write(table.select(self._target.schema.names).cast(self._target.schema))
            self.tally.count(table)
            if self._target.is_full:
                self._commit(self._target)

    def save(self, step: str, answers: pa.Table) -> None:
        with self._writing():
            self._saved[-1].add(step, answers)
            if self._saved[-1].is_full:
                self._commit()

    def tick(self) -> None:
        now = time.monotonic()
        interval = min(max((now - self._opened) / 10, _MIN_COMMIT_SECONDS), _MAX_COMMIT_SECONDS)
        with self._writing():
            if now - self._committed >= interval:
                self._commit(None if self.is_update else self._target)
                self._committed = now

    def check_revision(self, model: str, revision: str, *, is_adapted: bool) -> None:
        """`is_adapted` says whether any of the rows that it answered names an adapter."""
        with self._writing():
            origin = self._origin
            if change := origin.changed_revision(model, revision):
                error = OtherRevision(str(self.refusal(change)))
                error.model, error.known = model, origin.revisions[model]
                raise error
            if model not in origin.revisions or (is_adapted and model not in origin.adapted):
                origin.revisions[model] = revision
                origin.adapted += [model] if is_adapted else []
                self._save_origin()

    def check_batch(self, number: int, checksum: int) -> None:
        with self._writing():
            if number == len(self._origin.chunks):
                self._origin.chunks.append(checksum)
                self._save_origin()
            elif self._origin.chunks[number] != checksum:
                raise self.refusal("the input has changed")

    def finish(self, rows: int, *, is_whole: bool, removed: int = 0, first_error: str | None = None) -> None:
        """`is_whole` is false if a limit has left rows of the input to do."""
        if rows != self.tally.rows:
            raise StokeholdError(f"{rows} rows were read, but {self.tally.rows} written")
        with self._writing():
            if self.is_update:
                self._swap(removed, first_error)
            self.notes += self._sink.finish(is_whole=is_whole)
            self._target, self._saved = None, []
            if is_whole:
                self._staging.of_runs.remove_tree()
            self._move_state_out()

    def gather(self) -> Tally:
        """Make one file of what earlier runners left, whatever has become of their input and model."""
        with self._writing():
            self._state.make_folder()
            self._sink = self._sink_for(pa.schema([]))
            self._restore()
            self._sink.finish(is_whole=False)
        return self.tally

    def close(self) -> None:
        """Keep what can be kept. An error here would only hide the one that ended the run."""
        with suppress(StokeholdError), self._writing():
            self._commit(None if self.is_update else self._target)
            if self.is_update and self._lock:
                self._staging.free_next()
        with suppress(OSError), self._guard:
            held, self._lock, self._target, self._saved = self._lock, None, None, []
            if held:
                held.release()

    def stored(self, step: str, schema: pa.Schema) -> Iterator[pa.Table]:
        """The step's answers so far: the old output's in an update, and then those that runners saved.

        Each row says whether it `stands`, and whether it `is_saved`.
        """
        if self.is_update:
            yield from self._old_answers(step, schema)
        with self._writing():
            self._commit()
        for saved in self._saved:
            outdated = self._outdated(saved.origin, step, with_failed=saved is not self._saved[-1])
            may_be_written = (
                self._staging.of_runs.holds(saved.folder)
                and saved.origin.samples == self._sink.origin.samples
            )
            for table in () if outdated.reason else saved.read(step):
                if may_be_written:
                    held = self._before.earlier_rows.get(table)
                    table = table.filter(~(held.any(axis=1) if self.is_update else held.all(axis=1)))
                if set(schema.names) - set(self._origin.samples) <= set(table.column_names):
                    yield outdated.marked(table, schema, is_saved=True)

    def unhashed_files(self) -> list[str]:
        """The files whose stored rows have no hashes, but are known to be unchanged."""
        stored = self._sink.stored_schema() if self.is_update and not self._sink.origin.steps else None
        if stored is None or ROW_HASH.name in stored.names or self._origin.misreading:
            return []
        return files_read_alike(self._sink.origin.model_dump(), self._origin.model_dump())

    def _old_answers(self, step: str, schema: pa.Schema) -> Iterator[pa.Table]:
        if not self._before.rows:
            return
        outdated = self._outdated(self._sink.origin, step, with_failed=self._mode.retry_failed)
        outdated.reason = outdated.reason or lacking_column(self._sink, self._origin, step, schema)
        columns = [*schema, *(field for field in outdated.reads if field.name not in schema.names)]
        if outdated.reason:
            columns = [*self._before.earlier_rows.key, ROW_HASH.with_name(hash_column(step))]
            note = f"{f'step {step}: ' if step else ''}no row was carried over, since {outdated.reason}"
            self.notes += [] if note in self.notes else [note]
        self._has_other_settings |= bool(outdated.reason) or self._sink.origin.has_lower_limit(
            self._origin, step
        )
        for table in self._sink.read(pa.schema(columns)):
            yield outdated.marked(table, schema, is_saved=False)

    def _outdated(self, earlier: Origin, step: str, *, with_failed: bool = False) -> Outdated:
        return Outdated(
            earlier, self._contents, step, with_failed=with_failed, is_retry=self._mode.retry_failed
        )

    def _footer(self) -> bytes | None:
        return stored_footer(self.place) if self.is_typed and self.place.fs.isdir(self.place.path) else None

    def _origin_in(self, folder: Place) -> Origin | None:
        file = folder / "checkpoint"
        return Origin.parse(file.read(), self.place) if file.exists() else None

    def _sink_for(self, schema: pa.Schema) -> Sink:
        if self._format == "jsonl":
            return JsonlSink(self.place, self._state, schema, self._origin, self._mode.locked)
        return (ParquetSink if self.is_typed else CsvSink)(self.place, self._state, schema, self._origin)

    def _check_is_ours(self, contents: Contents) -> None:
        self._contents, self._origin = contents, contents.origin
        self._sink, fs = self._sink_for(contents.schema), self.place.fs
        if self._mode.update and not self._origin.can_update:
            raise InvalidRequest("update does not apply to batch lines: write them to another output")
        if fs.isfile(self.place.path) if self.is_typed else fs.isdir(self.place.path):
            raise InvalidRequest(
                f"{self.place} exists, but an output is a folder, or a file ending in .jsonl or .csv"
            )
        if not (self.was_begun() or self._sink.is_empty() or (self._mode.overwrite and not self.is_typed)):
            raise InvalidRequest(f"{self.place} holds data that no run wrote: choose a new or empty output")

    def _claim(self) -> None:
        """Take the lock, and finish what a killed runner left half done."""
        self._state.make_folder()
        if not self._mode.locked:
            return
        guard_state(self._state, self.place)
        self._lock = lock(self._state, self.place)
        for child in self._state.children():
            if child.name.endswith(".draft"):
                child.remove()
            elif child.name.endswith(_SCRATCH):
                child.remove_tree()
        self._staging.swap_if_committed(self._sink)

    def _restore(self) -> None:
        self.tally = self._before = Tally(self._sink.origin)
        for table in self._sink.scan(self.tally.reads):
            self.tally.restore(table)

    def _resume(self, earlier: Origin | None, *, may_reread: bool) -> bool:
        """False if there is nothing to keep."""
        if earlier is None:
            return False
        origin, self._sink.origin = self._origin, earlier
        self._restore()
        difference = earlier.difference(origin, is_retry=self._mode.retry_failed)
        only_errors_to_keep = self.tally.failed and origin.files and not difference
        if not (self.tally.ok or only_errors_to_keep):
            return False
        if reason := difference or fault_in_rows(self._sink, self._contents, may_reread=may_reread):
            raise self.refusal(reason)
        origin.id, origin.chunks, origin.adapted = earlier.id, earlier.chunks, earlier.adapted
        origin.revisions |= earlier.revisions
        return True

    def _begin_run(self, earlier: Origin | None) -> Sink:
        is_resumed, self._sink.origin = self._resume(earlier, may_reread=True), self._origin
        if not is_resumed:
            if self._mode.overwrite:
                self._staging.discard()
            if self._mode.locked:  # a stale runner must never remove its successor's rows
                self._sink.clear()
            self._restore()
        self._save_origin()
        if self._mode.retry_failed and self.tally.failed:
            self._sink.drop_failed()
            self._restore()
        self._sink.begin()
        self.resumed = self.tally.rows
        return self._sink

    def _begin_update(self, earlier: Origin | None) -> Sink:
        """The old output stays as it is until the new one is whole."""
        origin, self._has_other_settings = self._origin, False
        if earlier is None:
            origin.save(self._state)  # marks the place as a run's own
        self._sink.origin = earlier or origin
        self._restore()
        if earlier and self._before.rows:
            if not self._mode.update and (
                change := earlier.difference(origin, is_retry=True, is_update=True)
            ):
                raise self.refusal(change)
            self._take_revisions(earlier)
        self.tally, folder = Tally(origin), self._staging.next
        self._staging.free_next()
        folder.make_folder()
        if self.is_typed:
            return ParquetSink(folder, folder, self._contents.schema, origin)
        new = JsonlSink(folder / "rows.jsonl", folder, self._contents.schema, origin)
        new.is_strict = self._format == "jsonl"
        return new

    def _open_saved_answers(self) -> None:
        parents = [self._staging.of_runs, *([self._staging.of_updates] if self.is_update else [])]
        for folder in (folder for parent in parents for folder in (parent, *parent.children())):
            if earlier := self._origin_in(folder):
                self._saved.append(SavedAnswers(folder, earlier))
                self._take_revisions(earlier)
        self._saved.append(SavedAnswers(parents[-1] / str(time.time_ns()), self._origin))
        self._saved[-1].begin()

    def _take_revisions(self, earlier: Origin) -> None:
        """With no worker up, a model's revision is known only from the runs whose answers stand."""
        for step in self._origin.step_names:
            model = self._origin.settings_of(step).get("model")
            if model in earlier.revisions and not self._outdated(earlier, step).reason:
                self._origin.revisions.setdefault(model, earlier.revisions[model])
                self._origin.adapted = sorted({*self._origin.adapted, *{model}.intersection(earlier.adapted)})

    def _save_origin(self) -> None:
        if not self.is_update:
            self._origin.save(self._state)
        if self._saved:
            self._origin.save(self._saved[-1].folder)

    def _commit(self, sink: Sink | None = None) -> None:
        """Answers first, so that a row's samples all stem from the same earlier answers after a kill."""
        if self._saved:
            self._saved[-1].commit()
        if sink:
            sink.commit()

    def _swap(self, removed: int, first_error: str | None) -> None:
        assert self._target
        if removed and not self._mode.update:
            raise self.refusal("the input has changed")
        self._check_is_no_worse(first_error)
        self.notes += self._target.finish(is_whole=False)
        with self._writing():  # which checks the lock again
            self._staging.commit(self._origin)
        self._saved, self._sink.origin = [], self._origin
        self._staging.swap_if_committed(self._sink)

    def _check_is_no_worse(self, first_error: str | None) -> None:
        """A few changed rows may fail. Under other settings, rows that fail had answers before."""
        old, new = self._before, self.tally
        has_many_errors = new.failed > (old.failed if self._has_other_settings else max(old.failed, new.ok))
        if new.ok >= old.ok or (new.ok and (self._mode.accepts_errors or not has_many_errors)):
            return
        loss = f"{self.place} stays as it was, since the update would leave {new.ok:,} answers of {old.ok:,}"
        advice = "add --stop-after-failures 0" if new.ok else "overwrite it"
        if not first_error:
            raise InvalidRequest(f"{loss}: the input has no other row to run. If that is right, {advice}")
        raise JobFailed(
            f"{loss}, and {new.failed:,} errors, such as: {first_error}\nIf that is right, {advice}"
        )

    def _move_state_out(self) -> None:
        """Where there is no place beside the folder, its parts' footers are enough to resume from."""
        if self._state != self.place / "_run":
            return
        if outside := beside(self.place):
            outside.make_folder()
            guard_state(outside, self.place)
            self._origin.save(outside)
        if outside or self._footer():
            self._state.remove_tree()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._guard:
                if self._lock:
                    self._lock.check()
                yield
        except OSError as error:
            advice = "once that is mended, the same command resumes"
            raise StokeholdError(f"cannot write {self.place}: {error.strerror or error}; {advice}") from error
