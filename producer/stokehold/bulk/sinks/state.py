"""A run's own folder: its lock, checkpoint, drafts and saved answers, and an update's new output."""

import tempfile
from contextlib import suppress

from filelock import BaseFileLock
from pydantic import BaseModel

from stokehold.bulk.places import Place
from stokehold.bulk.sinks.access import guard_state
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.formats import Sink, beside
from stokehold.bulk.sinks.lock import Lease, lock
from stokehold.bulk.sinks.parquet import ParquetSink
from stokehold_core.jobs.errors import InvalidRequest

_SCRATCH = ".scratch"  # how the names of temporary folders end


class _Journal(BaseModel):
    files: list[str]
    origin: Origin


class State:
    def __init__(self, output: Place, sink: Sink) -> None:
        self.folder, self._output, self._sink = sink.state, output, sink
        self._update = self.folder / "update"
        self.next, self._journal = self._update / "next", self._update / "journal"
        # Each runner saves its answers in a folder under one of these.
        self.answers_of_runs, self.answers_of_updates = self.folder / "answers", self._update / "answers"
        self._lock: BaseFileLock | Lease | None = None

    def was_begun(self) -> bool:
        return bool((self.folder / "checkpoint").exists() or self._footer())

    def origin(self) -> Origin | None:
        """A folder that was moved has left its checkpoint behind, and may lie beside another's."""
        own, in_parts = self.origin_in(self.folder), Origin.parse(self._footer(), self._output)
        return in_parts if in_parts and not (own and own.id == in_parts.id) else own

    def origin_in(self, folder: Place) -> Origin | None:
        file = folder / "checkpoint"
        return Origin.parse(file.read(), self._output) if file.exists() else None

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Beside a local output, since the system's temporary folder may be small or in memory."""
        folder = self.folder.path if self.folder.is_local else None
        return tempfile.TemporaryDirectory(_SCRATCH, dir=folder, ignore_cleanup_errors=True)

    def claim(self) -> None:
        """Take the lock, and finish what a killed runner left half done."""
        guard_state(self.folder, self._output)
        self._lock = lock(self.folder, self._output)
        for child in self.folder.children():
            if child.name.endswith(".draft"):
                child.remove()
            elif child.name.endswith(_SCRATCH):
                child.remove_tree()
        self._finish_swap()
        self.next.remove_tree()

    def check_lock(self) -> None:
        if isinstance(self._lock, Lease):
            self._lock.check()

    def release(self) -> None:
        if self._lock:
            with suppress(OSError, InvalidRequest):
                self.check_lock()
                if not self._journal.exists():
                    self.next.remove_tree()
            self._lock.release()
        self._lock = None

    def swap(self, origin: Origin) -> None:
        """Put `next` in the output's place. Once the journal is written, any later run finishes that."""
        journal = _Journal(files=[file.name for file in self.next.children()], origin=origin)
        with self._journal.replacing(self._update) as file:
            file.write(journal.model_dump_json().encode())
        self._finish_swap()

    def discard_answers(self) -> None:
        # In this order. Answers that outlived the journal would count a second time beside the new output.
        self.answers_of_runs.remove_tree()
        self.answers_of_updates.remove_tree()
        self._journal.remove()
        self._update.remove_tree()

    def move_out_of_output(self, origin: Origin) -> None:
        """Where there is no place beside the folder, its parts' footers are enough to resume from."""
        if self.folder != self._output / "_run":
            return
        if outside := beside(self._output):
            outside.make_folder()
            guard_state(outside, self._output)
            origin.save(outside)
        if outside or self._footer():
            self.folder.remove_tree()

    def _finish_swap(self) -> None:
        """Each step is safe to repeat."""
        if stored := self._journal.read():
            journal = _Journal.model_validate_json(stored)
            self._sink.replace_with(self.next, journal.files)
            journal.origin.save(self.folder)
            self.discard_answers()

    def _footer(self) -> bytes | None:
        is_folder = self._output.fs.isdir(self._output.path)
        return self._sink.stored_footer() if is_folder and isinstance(self._sink, ParquetSink) else None
