"""A run's output: locked, matched with what it was made from, and made durable as it grows.

An update writes a second output, which takes the old one's place only once it is whole, and no worse.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.column_types import conformed
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.answers import StoredAnswers
from stokehold.bulk.sinks.checkpoint import Origin, OtherRevision, refusal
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

    def __init__(self, place: Location, mode: Mode) -> None:
        self.place, self.name, self.id, self._mode = place, place.name, place.path, mode
        self._state = State(place, locked=mode.locked)
        self._sink = self._target = self._state.sink  # an update has another target
        self.was_begun, self.scratch = self._state.was_begun, self._state.scratch
        self.is_typed, self.is_update = isinstance(self._sink, ParquetSink), mode.update
        self._origin = self._sink.origin = Origin(settings={})
        self.tally = self._before = Tally(self._origin)
        self.resumed = 0  # the rows that it had when it was opened, unless it is being updated
        self.notes: list[str] = []  # for the summary
        self.answers: StoredAnswers | None = None  # a plain run's output is its only record
        self._guard, self._is_closed = threading.RLock(), False
        self._opened = self._committed = time.monotonic()

    def holds(self, place: Location) -> bool:
        return self.place.holds(place) or self._state.folder.holds(place)

    def earlier(self) -> Origin | None:
        return None if self._mode.overwrite else self._state.origin()

    def refusal(self, reason: str) -> InvalidRequest:
        return InvalidRequest(refusal(self.place, reason, can_update=not self._has_batch_lines))

    def check(self, contents: Contents) -> None:
        """Refuse what `open` would, and leave the rows as they are."""
        self._is_closed = False
        with closing(self), self._writing():
            self._check_is_ours(contents)
            if self.was_begun() and (earlier := self._claim()) and not self._mode.update:
                self._can_go_on(earlier, replace(contents, reread=lambda: iter(())))

    def open(self, contents: Contents) -> None:
        self._is_closed = False
        with self._writing():
            self._check_is_ours(contents)
            earlier = self._claim()
            goes_on = bool(earlier and self._can_go_on(earlier, contents))
            if self.is_update:
                self._begin_update(contents)
            else:
                self._begin_run(goes_on)
            if self.is_update or self._origin.steps:
                mode = replace(self._mode, update=self.is_update)
                self.answers = StoredAnswers(self._state, self._before, self._origin, mode, self._writing)
                self._save_origin()

    def missing(self, table: pa.Table) -> NDArray[np.bool_]:
        """The rows that the output lacked when it was opened, or lacked a sample of."""
        return np.asarray(~self.tally.rows_held.get(table).all(axis=1))

    def write(self, table: pa.Table) -> None:
        with self._writing():
            self._target.write(conformed(table, self._target.schema))
            self.tally.add(table)
            if self._target.is_full:
                self._commit(rows=True)

    def tick(self) -> None:
        now = time.monotonic()
        interval = min(max((now - self._opened) / 10, _MIN_COMMIT_SECONDS), _MAX_COMMIT_SECONDS)
        with self._guard:
            if not self._is_closed and now - self._committed >= interval:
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
            if model not in origin.revisions or (is_adapted and not origin.is_adapted):
                origin.revisions[model], origin.is_adapted = revision, origin.is_adapted or is_adapted
                self._save_origin()

    def check_batch(self, number: int, checksum: int) -> None:
        with self._writing():
            if number == len(self._origin.chunks):
                self._origin.chunks.append(checksum)
                self._save_origin()
            elif self._origin.chunks[number] != checksum:
                raise self.refusal("the input has changed")

    def finish(self, rows: int, *, is_whole: bool, removed: int = 0) -> None:
        """`is_whole` is false if a limit has left rows of the input to do."""
        if rows != self.tally.rows:
            raise StokeholdError(f"{rows} rows were read, but {self.tally.rows} written")
        with self._writing():
            if self.is_update:
                self._end_update(removed)
            self.notes += self._sink.finish(is_whole=is_whole)
            self._is_closed = True
            if is_whole:
                self._state.answers_of_runs.remove_tree()
            self._state.move_out_of_output(self._origin)

    def gather(self) -> Tally:
        """Make one file of what earlier runners left, whatever has become of their input and model."""
        self._is_closed = False
        with self._writing():
            self._state.claim()
            self._count_rows()
            self._sink.finish(is_whole=False)
        return self.tally

    def close(self) -> None:
        """Keep what can be kept. An error here would only hide the one that ended the run."""
        with self._guard:
            with suppress(StokeholdError):
                self._commit(rows=not self.is_update)
            self._is_closed = True
            self._state.release()

    @property
    def _has_batch_lines(self) -> bool:
        return self._origin.settings.get("task") == "batch lines"

    def _check_is_ours(self, contents: Contents) -> None:
        self._sink.schema, self._origin, place = contents.schema, contents.origin, self.place
        if self._mode.update and self._has_batch_lines:
            raise InvalidRequest("update does not apply to batch lines: write them to another output")
        if place.fs.isfile(place.path) if self.is_typed else place.fs.isdir(place.path):
            raise InvalidRequest(f"{place} exists, but an output is a folder, or a .jsonl or .csv file")
        if not (self.was_begun() or self._sink.is_empty() or (self._mode.overwrite and not self.is_typed)):
            raise InvalidRequest(f"{place} holds data that no run wrote: choose a new or empty output")

    def _claim(self) -> Origin | None:
        self._state.claim()
        earlier = self.earlier()
        self._sink.origin = earlier or self._origin
        self.is_update = self._mode.update or bool(earlier and self._needs_update(earlier))
        return earlier

    def _needs_update(self, earlier: Origin) -> bool:
        """Though none was asked for, since the old answers must stay until the new ones have come."""
        if self._origin.steps:  # only their hashes tell whether rows would now be read as they were
            return self._mode.retry_failed or earlier.read_by != self._origin.read_by
        return self._mode.retry_failed and earlier.has_lower_limit(self._origin, "")

    def _count_rows(self) -> None:
        self.tally = self._before = Tally(self._sink.origin, self._sink.scan)

    def _can_go_on(self, earlier: Origin, contents: Contents) -> bool:
        """False if there is nothing to keep."""
        self._count_rows()
        origin, tally, mode = self._origin, self.tally, self._mode
        difference = None if mode.update else earlier.difference(origin, is_retry=mode.retry_failed)
        if not (tally.ok or (tally.failed and (self.is_update or (origin.files and not difference)))):
            return False
        if reason := difference or (not self.is_update and fault_in_rows(self._sink, contents)):
            raise self.refusal(reason)
        if self.is_update and contents.most_rows is not None and contents.most_rows < tally.rows:
            raise InvalidRequest(
                f"{self.place} must be written anew, and the limit would drop some of its "
                f"{tally.rows:,} rows: raise the limit, or leave it off"
            )
        return True

    def _begin_run(self, goes_on: bool) -> None:
        earlier, origin = self._sink.origin, self._origin
        self._sink.origin = origin
        if goes_on:
            origin.id, origin.chunks, origin.is_adapted = earlier.id, earlier.chunks, earlier.is_adapted
            origin.revisions |= earlier.revisions
        else:
            if self._mode.overwrite:
                self._state.discard_answers()
            if self._mode.locked:  # a stale runner must never remove its successor's rows
                self._sink.clear()
            self._count_rows()
        self._save_origin()
        self._sink.begin(drop_failed=(retries := self._mode.retry_failed and self.tally.failed > 0))
        if retries:
            self._count_rows()
        self.resumed = self.tally.rows

    def _begin_update(self, contents: Contents) -> None:
        if not self.was_begun():
            self._origin.save(self._state.folder)  # marks the place as a run's own
        self._state.next.make_folder()
        self._target, self.tally = self._sink.draft_in(self._state.next), Tally(self._origin)
        self._target.schema, self._target.origin = contents.schema, self._origin

    def _end_update(self, removed: int) -> None:
        assert self.answers
        if removed and not self._mode.update:
            raise self.refusal(f"the input has changed in {removed:,} of its rows")
        self._check_is_no_worse(has_other_settings=bool(self.answers.reasons))
        for step, reason in self.answers.reasons.items():
            note = f"no row was carried over, since {reason}"
            self.notes.append(f"{step}: {note}" if step else note)
        self.notes += self._target.finish(is_whole=False)
        self._commit(rows=False)  # which checks the lock, since sorting may have outlasted it
        self._state.swap(self._origin)
        self._sink.origin = self._origin

    def _check_is_no_worse(self, *, has_other_settings: bool) -> None:
        """A few changed rows may fail. Under other settings, rows that fail had answers before."""
        old, new, origin = self._before, self.tally, self._origin
        is_longer = any(self._sink.origin.has_lower_limit(origin, step) for step in origin.step_names)
        errors_allowed = old.failed if has_other_settings or is_longer else max(old.failed, new.ok)
        if new.ok >= old.ok or (new.ok and (self._mode.accepts_errors or new.failed <= errors_allowed)):
            return
        loss = f"{self.place} stays as it was, since the update would leave {new.ok:,} answers of {old.ok:,}"
        advice = f"If that is right, {'add --stop-after-failures 0' if new.ok else 'overwrite it'}"
        if not new.failed:
            raise InvalidRequest(f"{loss}: the input has no other row to run. {advice}")
        raise JobFailed(f"{loss}, and {new.failed:,} errors, such as: {new.first_error}\n{advice}")

    def _save_origin(self) -> None:
        if not self.is_update:
            self._origin.save(self._state.folder)
        if self.answers:
            self._origin.save(self.answers.folder)

    def _commit(self, *, rows: bool) -> None:
        """Answers first, so that after a kill a row's samples all stem from the same earlier answers."""
        with self._writing():
            if self.answers:
                self.answers.log.commit()
            if rows:
                self._target.commit()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._guard:
                if self._is_closed:
                    raise StokeholdError(f"the run that writes to {self.place} has ended")
                self._state.check_lock()
                yield
        except OSError as error:
            advice = "once that is mended, the same command resumes"
            raise StokeholdError(f"cannot write {self.place}: {error.strerror or error}; {advice}") from error
