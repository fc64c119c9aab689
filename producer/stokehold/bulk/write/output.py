"""A run's output: locked, matched with what it was made from, and made durable as it grows."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from stokehold.bulk.options import RunOptions
from stokehold.bulk.places import Place
from stokehold.bulk.work import Layout, Rows
from stokehold.bulk.write.access import guard_state
from stokehold.bulk.write.checkpoint import OUTPUT_VERSION, Checkpoint, Origin
from stokehold.bulk.write.csv_sink import CsvSink
from stokehold.bulk.write.formats import output_format
from stokehold.bulk.write.jsonl_sink import JsonlSink
from stokehold.bulk.write.lock import Lease, LocalLock, lock
from stokehold.bulk.write.migrations import correction_in, misread_row
from stokehold.bulk.write.parquet_sink import ParquetSink
from stokehold.bulk.write.staging import Staging
from stokehold.bulk.write.state import beside, state_folder
from stokehold.bulk.write.tally import Tally
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError

# A kill loses the rows since the last commit: a tenth of the time so far, within these bounds.
_MIN_COMMIT_SECONDS, _MAX_COMMIT_SECONDS = 1, 60

_SCRATCH = ".scratch"  # how the names of temporary folders end

Sink = JsonlSink | ParquetSink
ReadWhole = Callable[[], Iterator[Rows]]  # every row of the input, done or not


class Output:
    """Used on the writing thread. Without `locked`, the caller keeps other runners out."""

    def __init__(self, place: Place, *, locked: bool) -> None:
        self.place, self._locked = place, locked
        self.format = output_format(place)
        assert self.format == "jsonl" or locked, "only JSONL drops the rows that a stale runner repeats"
        self.state = state_folder(place, is_folder=self.format == "parquet")
        self.checkpoint = Checkpoint(self.state, place, self._stored_footer)
        self.tally = Tally()
        self.resumed = 0  # the rows that it had when it was opened
        self.carried = 0  # the rows whose answers an update carries over
        self.removed = 0  # the rows that an update takes out, since the input no longer has them
        self.is_stopping = False  # tells long work on another thread to give up
        self._staging = Staging(self.state)
        self.notes: list[str] = []  # for the summary
        self._lock: LocalLock | Lease | None = None
        self._sink: Sink | None = None
        self._opened = self._committed = time.monotonic()

    @property
    def successes(self) -> int:
        """The rows that show that the run's settings can work."""
        return self.tally.ok

    def was_begun(self) -> bool:
        return self.checkpoint.exists()

    def _stored_footer(self) -> bytes | None:
        is_folder = self.format == "parquet" and self.place.fs.isdir(self.place.path)
        return ParquetSink(self.place, self.state, pa.schema([])).stored_footer() if is_folder else None

    def check(self, layout: Layout, origin: Origin, options: RunOptions) -> None:
        """Refuse what `open` would, and leave the rows as they are."""
        sink = self._sink_for(layout.schema)
        with self._writing():
            if not self.was_begun():
                self._check_is_ours(sink, options.overwrite)
                return
            try:
                self._claim(sink, options.overwrite)
                if not (options.overwrite or options.update or options.retry_failed):
                    self._resume(sink, layout, origin, options, None)
            finally:
                self.close()

    def open(self, layout: Layout, origin: Origin, options: RunOptions, read_whole: ReadWhole) -> None:
        sink = self._sink_for(layout.schema)
        with self._writing():
            self._claim(sink, options.overwrite)
            if options.overwrite or not self._resume(sink, layout, origin, options, read_whole):
                if self._locked:  # a stale runner must never remove its successor's rows
                    self._staging.discard()
                    sink.clear()
                self._restore(sink)
            sink.schema = self._versioned(layout.schema)
            self.checkpoint.save(origin)
            if options.retry_failed and self.tally.failed:
                sink.drop_failed()
                self._restore(sink)
            sink.begin()
        self._sink, self.resumed = sink, self.tally.rows

    def select(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """Which of the rows that are left need to be run. The reading thread uses this."""
        return pieces

    def select_again(self, read_again: Callable[[], Iterator[Rows]]) -> Iterator[Rows]:
        """The same rows, for another thread, once `select` has given its first."""
        return read_again()

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Beside a local output, since the system's temporary folder may be small or in memory."""
        folder = self.state.path if self.place.is_local else None
        return tempfile.TemporaryDirectory(_SCRATCH, dir=folder, ignore_cleanup_errors=True)

    def _claim(self, sink: Sink, overwrite: bool) -> None:
        """Take the lock, and finish what a killed runner left half done."""
        self._check_is_ours(sink, overwrite)
        self.state.fs.makedirs(self.state.path, exist_ok=True)
        if self._locked:
            guard_state(self.state, self.place)
            self._lock = lock(self.state, self.place)
            for child in self.state.children():
                if child.name.endswith(".draft"):
                    child.remove()
                elif child.name.endswith(_SCRATCH):
                    child.remove_tree()
            self._staging.swap_if_committed(sink, self.checkpoint)

    @staticmethod
    def _versioned(schema: pa.Schema) -> pa.Schema:
        return schema.with_metadata({"stokehold.version": str(OUTPUT_VERSION)})

    def gather(self) -> Tally:
        """Make one file of what earlier runners left, whatever has become of their input and model."""
        sink = self._sink_for(pa.schema([]))
        with self._writing():
            self.state.fs.makedirs(self.state.path, exist_ok=True)
            self._restore(sink)
            sink.finish(is_whole=False)
        return self.tally

    def _sink_for(self, schema: pa.Schema) -> Sink:
        if self.format == "parquet":
            return ParquetSink(self.place, self.state, schema, self.checkpoint.footer)
        if self.format == "csv":
            return CsvSink(self.place, self.state, schema)
        return JsonlSink(self.place, self.state, schema, locked=self._locked)

    def _check_is_ours(self, sink: Sink, overwrite: bool) -> None:
        fs, path, is_file = self.place.fs, self.place.path, self.format != "parquet"
        if fs.isdir(path) if is_file else fs.isfile(path):
            raise InvalidRequest(
                f"{self.place} exists, but an output is a folder, or a file ending in .jsonl or .csv"
            )
        if not (self.was_begun() or sink.is_empty() or (overwrite and is_file)):
            raise InvalidRequest(f"{self.place} holds data that no run wrote: choose a new or empty output")

    def _resume(
        self, sink: Sink, layout: Layout, origin: Origin, options: RunOptions, read_whole: ReadWhole | None
    ) -> bool:
        """False if there is nothing to keep."""
        earlier = self.checkpoint.load()
        if earlier is None:
            return False
        self._restore(sink)
        if options.retry_failed:
            earlier.allow_truncation(origin)
        difference = earlier.difference(origin)
        only_errors_to_keep = self.tally.failed and origin.files and not difference
        if not (self.tally.ok or only_errors_to_keep):
            return False
        difference = (
            difference or _adopt_columns(sink, layout) or correction_in(sink, layout, earlier, options)
        )
        if not difference and read_whole and earlier.read_by != origin.read_by:
            difference = misread_row(sink, layout, read_whole())
        if difference:
            raise self.checkpoint.refusal(difference, can_update=origin.can_update)
        origin.id, origin.chunks = earlier.id, earlier.chunks
        origin.revisions, origin.adapted = earlier.revisions, earlier.adapted
        return True

    def _restore(self, sink: Sink) -> None:
        self.tally = Tally()
        for table in sink.scan():
            self.tally.restore(table)

    def write(self, table: pa.Table) -> None:
        assert self._sink
        with self._writing():
            self._check_lock()
            self._sink.write(table)
        self.tally.count(table)

    def tick(self) -> None:
        assert self._sink
        now = time.monotonic()
        interval = min(max((now - self._opened) / 10, _MIN_COMMIT_SECONDS), _MAX_COMMIT_SECONDS)
        with self._writing():
            self._check_lock()
            if now - self._committed >= interval:
                self._sink.commit()
                self._committed = now

    def finish(self, rows_read: int, *, is_whole: bool) -> None:
        """`is_whole` is false if a limit has left rows of the input to do."""
        assert self._sink
        self._check_count(rows_read)
        with self._writing():
            self._check_lock()
            self._sink.finish(is_whole=is_whole)
            self._move_state_out()
        self.notes += self._sink.notes()
        self._sink = None

    def _move_state_out(self) -> None:
        """Where there is no place beside the folder, its parts' footers are enough to resume from."""
        if self.state != self.place / "_run":
            return
        if (outside := beside(self.place)) and (origin := self.checkpoint.load()):
            outside.fs.makedirs(outside.path, exist_ok=True)
            guard_state(outside, self.place)
            Checkpoint(outside, self.place).save(origin)
        if outside or self._stored_footer():
            self.state.remove_tree()

    def _check_count(self, rows_read: int) -> None:
        if rows_read != self.tally.rows:
            raise StokeholdError(f"{rows_read} rows were read, but {self.tally.rows} written")

    def close(self) -> None:
        """Keep what can be kept. An error here would only hide the one that ended the run."""
        with suppress(OSError, StokeholdError):
            if self._sink:
                self._check_lock()
                self._sink.commit()
        with suppress(OSError):
            if self._lock:
                self._lock.release()

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "once that is mended, the same command resumes"
            raise StokeholdError(f"cannot write {self.place}: {error.strerror or error}; {advice}") from error


def _adopt_columns(sink: Sink, layout: Layout) -> str | None:
    """Gives the reason, if the stored columns cannot hold the rows."""
    try:
        if stored := sink.stored_schema():
            layout.adopt(stored)
    except InvalidRequest as error:
        return str(error)
    return None
