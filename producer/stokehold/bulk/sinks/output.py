"""A run's output: locked, matched with what it was made from, and made durable as it grows.

An update writes a second output, which takes the old one's place only once it is whole, and no worse.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.places import Place
from stokehold.bulk.sinks.answers import StoredAnswers
from stokehold.bulk.sinks.checkpoint import Origin, OtherRevision, refusal
from stokehold.bulk.sinks.formats import sink_at
from stokehold.bulk.sinks.parquet import ParquetSink
from stokehold.bulk.sinks.resume import Contents, Mode, fault_in_rows
from stokehold.bulk.sinks.state import State
from stokehold.bulk.sinks.tally import Tally
from stokehold_core.jobs.errors import InvalidRequest, JobFailed, StokeholdError

__all__ = ["Contents", "Mode", "Output"]

# A kill may lose the rows since the last commit: a tenth of the time so far, within these bounds.
_MIN_COMMIT_SECONDS, _MAX_COMMIT_SECONDS = 1, 60


class Output:
    """It touches nothing until `check` or `open`. Any thread may then use it."""

    def __init__(self, place: Place, mode: Mode) -> None:
        self.place, self.name, self.id, self._mode = place, place.name, place.path, mode
        self._sink = self._target = sink_at(place, locked=mode.locked)  # an update has another target
        self._state = State(place, self._sink)
        self.was_begun, self.scratch = self._state.was_begun, self._state.scratch
        self.is_typed, self.is_update = isinstance(self._sink, ParquetSink), mode.update
        self._origin = self._sink.origin = Origin(settings={})
        self.tally = Tally(self._origin)
        self.resumed = 0  # the rows that it had when it was opened, unless it is being updated
        self.notes: list[str] = []  # for the summary
        self._answers: StoredAnswers | None = None  # a plain run's output is its only record
        self._guard, self._is_open = threading.RLock(), False
        self._opened = self._committed = time.monotonic()

    def holds(self, place: Place) -> bool:
        return self.place.holds(place) or self._state.folder.holds(place)

    def earlier(self) -> Origin | None:
        return None if self._mode.overwrite else self._state.origin()

    def refusal(self, reason: str) -> InvalidRequest:
        return refusal(self.place, reason, can_update=self._origin.can_update)

    def check(self, contents: Contents) -> None:
        """Refuse what `open` would, and leave the rows as they are."""
        with self._using_disk():
            self._check_is_ours(contents)
            if self.was_begun():
                try:
                    earlier = self._claim()
                    if earlier and not (self._mode.update or self._mode.retry_failed):
                        self._resume(earlier, contents, may_reread=False)
                finally:
                    self.close()

    def open(self, contents: Contents) -> None:
        with self._using_disk():
            self._check_is_ours(contents)
            earlier = self._claim()
            self.is_update = self._mode.update or bool(earlier and self._needs_update(earlier))
            if self.is_update:
                self._begin_update(earlier, contents)
            else:
                self._begin_run(earlier, contents)
            self._save_origin()
            self._is_open = True

    def missing(self, table: pa.Table) -> NDArray[np.bool_]:
        """The rows that the output lacked when it was opened, or lacked a sample of."""
        return np.asarray(~self.tally.earlier_rows.get(table).all(axis=1))

    def stored(self, step: str, schema: pa.Schema) -> Iterator[pa.Table]:
        with self._writing():
            self._commit(rows=False)
        return self._answers.read(step, schema) if self._answers else iter(())

    def unhashed_files(self) -> list[str]:
        return self._answers.unhashed_files() if self._answers else []

    def save(self, step: str, answers: pa.Table) -> None:
        with self._writing():
            assert self._answers
            self._answers.new.add(step, answers)

    def write(self, table: pa.Table) -> None:
        with self._writing():
            self._target.write(table.select(self._target.schema.names).cast(self._target.schema))
            self.tally.count(table)
            if self._target.is_full:
                self._commit(rows=True)

    def tick(self) -> None:
        now = time.monotonic()
        interval = min(max((now - self._opened) / 10, _MIN_COMMIT_SECONDS), _MAX_COMMIT_SECONDS)
        with self._using_disk():
            if self._is_open and now - self._committed >= interval:
                self._commit(rows=not self.is_update)
                self._committed = now

    def check_revision(self, model: str, revision: str, *, is_adapted: bool) -> None:
        """`is_adapted` says whether any of the rows that it answered names an adapter."""
        origin = self._origin
        with self._writing():
            if change := origin.changed_revision(model, revision):
                error = OtherRevision(str(self.refusal(change)))
                error.model, error.known = model, origin.revisions[model]
                raise error
            if is_newly_adapted := is_adapted and model not in origin.adapted:
                origin.adapted.append(model)
            if is_newly_adapted or model not in origin.revisions:
                origin.revisions[model] = revision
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
                self._end_update(removed, first_error)
            self.notes += self._sink.finish(is_whole=is_whole)
            self._is_open = False
            if is_whole:
                self._state.answers_of_runs.remove_tree()
            self._state.move_out_of_output(self._origin)

    def gather(self) -> Tally:
        """Make one file of what earlier runners left, whatever has become of their input and model."""
        with self._using_disk():
            self._state.folder.make_folder()
            self._restore()
            self._sink.finish(is_whole=False)
        return self.tally

    def close(self) -> None:
        """Keep what can be kept. An error here would only hide the one that ended the run."""
        with self._guard:
            with suppress(StokeholdError), self._writing():
                self._commit(rows=not self.is_update)
            self._is_open = False
            self._state.release()

    def _check_is_ours(self, contents: Contents) -> None:
        self._sink.schema, self._origin, place = contents.schema, contents.origin, self.place
        if self._mode.update and not self._origin.can_update:
            raise InvalidRequest("update does not apply to batch lines: write them to another output")
        if place.fs.isfile(place.path) if self.is_typed else place.fs.isdir(place.path):
            raise InvalidRequest(f"{place} exists, but an output is a folder, or a .jsonl or .csv file")
        if not (self.was_begun() or self._sink.is_empty() or (self._mode.overwrite and not self.is_typed)):
            raise InvalidRequest(f"{place} holds data that no run wrote: choose a new or empty output")

    def _claim(self) -> Origin | None:
        self._state.folder.make_folder()
        if self._mode.locked:
            self._state.claim()
        earlier = self.earlier()
        self._sink.origin = earlier or self._origin
        return earlier

    def _restore(self) -> None:
        self.tally = Tally(self._sink.origin)
        for table in self._sink.scan(self.tally.reads):
            self.tally.restore(table)

    def _resume(self, earlier: Origin, contents: Contents, *, may_reread: bool) -> bool:
        """False if there is nothing to keep."""
        self._restore()
        origin = self._origin
        difference = earlier.difference(origin, is_retry=self._mode.retry_failed)
        only_errors_to_keep = self.tally.failed and origin.files and not difference
        if not (self.tally.ok or only_errors_to_keep):
            return False
        if reason := difference or fault_in_rows(self._sink, contents, may_reread=may_reread):
            raise self.refusal(reason)
        origin.id, origin.chunks, origin.adapted = earlier.id, earlier.chunks, earlier.adapted
        origin.revisions |= earlier.revisions
        return True

    def _begin_run(self, earlier: Origin | None, contents: Contents) -> None:
        is_resumed = earlier and self._resume(earlier, contents, may_reread=True)
        self._sink.origin = self._origin
        if self._mode.overwrite:
            self._state.discard_answers()
        if not is_resumed:
            if self._mode.locked:  # a stale runner must never remove its successor's rows
                self._sink.clear()
            self._restore()
        self._save_origin()
        if self._mode.retry_failed and self.tally.failed:
            self._sink.drop_failed()
            self._restore()
        self._sink.begin()
        self.resumed = self.tally.rows
        if self._origin.steps:
            self._answers = StoredAnswers(self._state, self._sink, self.tally, contents, self._mode, False)

    def _needs_update(self, earlier: Origin) -> bool:
        origin = self._origin
        if self._mode.is_limited:
            return False
        if self._mode.retry_failed:
            # Cut answers must not go before longer ones have come, nor a failed row's other answers.
            return bool(origin.steps) or earlier.has_lower_limit(origin, "")
        # Only named steps' hashes can tell whether their rows would now be read as they were.
        return bool(origin.steps) and earlier.read_by != origin.read_by and not earlier.difference(origin)

    def _begin_update(self, earlier: Origin | None, contents: Contents) -> None:
        self._restore()
        if earlier is None:
            self._origin.save(self._state.folder)  # marks the place as a run's own
        change = earlier and earlier.difference(self._origin, is_retry=True, is_update=True)
        if change and self.tally.rows and not self._mode.update:
            raise self.refusal(change)
        self._answers = StoredAnswers(self._state, self._sink, self.tally, contents, self._mode, True)
        self.tally = Tally(self._origin)
        self._state.next.make_folder()
        self._target = self._sink.draft_in(self._state.next)
        self._target.schema, self._target.origin = contents.schema, self._origin

    def _end_update(self, removed: int, first_error: str | None) -> None:
        assert self._answers
        if removed and not self._mode.update:
            raise self.refusal("the input has changed")
        self._check_is_no_worse(self._answers, first_error)
        for step, reason in self._answers.reasons.items():
            note = f"no row was carried over, since {reason}"
            self.notes.append(f"{step}: {note}" if step else note)
        self.notes += self._target.finish(is_whole=False)
        self._commit(rows=False)
        with self._writing():  # since sorting may have outlasted the lease
            self._state.swap(self._origin)
        self._sink.origin = self._origin

    def _check_is_no_worse(self, answers: StoredAnswers, first_error: str | None) -> None:
        """A few changed rows may fail. Under other settings, rows that fail had answers before."""
        old, new, origin = answers.before, self.tally, self._origin
        is_longer = any(self._sink.origin.has_lower_limit(origin, step) for step in origin.step_names)
        errors_allowed = old.failed if answers.reasons or is_longer else max(old.failed, new.ok)
        if new.ok >= old.ok or (new.ok and (self._mode.accepts_errors or new.failed <= errors_allowed)):
            return
        loss = f"{self.place} stays as it was, since the update would leave {new.ok:,} answers of {old.ok:,}"
        advice = f"If that is right, {'add --stop-after-failures 0' if new.ok else 'overwrite it'}"
        if not first_error:
            raise InvalidRequest(f"{loss}: the input has no other row to run. {advice}")
        raise JobFailed(f"{loss}, and {new.failed:,} errors, such as: {first_error}\n{advice}")

    def _save_origin(self) -> None:
        if not self.is_update:
            self._origin.save(self._state.folder)
        if self._answers:
            self._origin.save(self._answers.new.folder)

    def _commit(self, *, rows: bool) -> None:
        """Answers first, so that after a kill a row's samples all stem from the same earlier answers."""
        if self._answers:
            self._answers.new.commit()
        if rows:
            self._target.commit()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._using_disk():
            if not self._is_open:
                raise StokeholdError(f"the run that writes to {self.place} has ended")
            yield

    @contextmanager
    def _using_disk(self) -> Iterator[None]:
        try:
            with self._guard:
                self._state.check_lock()
                yield
        except OSError as error:
            advice = "once that is mended, the same command resumes"
            raise StokeholdError(f"cannot write {self.place}: {error.strerror or error}; {advice}") from error
