"""What follows from an output's name: its format, and the run's own folder beside it.

NAME.run/checkpoint        what the output was made from
NAME.run/lock*
NAME.run/answers/*/        each runner's saved answers, until the output is whole
NAME.run/update/answers/*/ the same for updates
NAME.run/update/next/      an update's new output
NAME.run/update/journal    says that `next` is whole, and is to take the output's place
"""

import os
import tempfile
from contextlib import suppress

from filelock import BaseFileLock
from pydantic_core import from_json, to_json

from stokehold.bulk.migrations.outputs import upgraded
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.access import guard_state
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.csv import CsvSink
from stokehold.bulk.sinks.jsonl import JsonlSink
from stokehold.bulk.sinks.lock import Lease, lock
from stokehold.bulk.sinks.parquet import ParquetSink, stored_footer
from stokehold_core.jobs.errors import InvalidRequest

_SCRATCH = ".scratch"  # how the names of temporary folders end
# Whoever gives one of these does not expect a folder of Parquet.
_OTHER_FORMATS = {
    *("json", "ndjson", "jsonlines", "tsv", "psv", "tab", "txt", "text", "md", "html", "xml", "yaml", "yml"),
    *("xls", "xlsx", "xlsm", "ods", "pdf", "docx"),
    *("arrow", "feather", "ipc", "avro", "orc", "lance", "db", "sqlite", "sqlite3", "duckdb", "sql"),
    *("npy", "npz", "h5", "hdf5", "pkl", "pickle", "pt", "safetensors", "faiss", "bin"),
    *("gz", "bz2", "xz", "zst", "zstd", "lz4", "br", "zip", "tar", "tgz", "7z"),
}


class State:
    def __init__(self, output: Location, *, locked: bool) -> None:
        self._output, self._is_locked, self.sink = output, locked, _sink_at(output, locked)
        self.folder = self.sink.state
        self._update = self.folder / "update"
        self.next, self._journal = self._update / "next", self._update / "journal"
        self.answers_of_runs, self.answers_of_updates = self.folder / "answers", self._update / "answers"
        self._lock: BaseFileLock | Lease | None = None

    def was_begun(self) -> bool:
        return bool((self.folder / "checkpoint").exists() or stored_footer(self._output))

    def origin(self) -> Origin | None:
        """A folder that was moved has left its checkpoint behind, and may lie beside another's."""
        own, in_parts = self.origin_in(self.folder), Origin.parse(stored_footer(self._output), self._output)
        return in_parts if in_parts and not (own and own.id == in_parts.id) else own

    def origin_in(self, folder: Location) -> Origin | None:
        file = folder / "checkpoint"
        return Origin.parse(file.read(), self._output) if file.exists() else None

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Beside a local output, since the system's temporary folder may be small or in memory."""
        folder = self.folder.path if self.folder.is_local else None
        return tempfile.TemporaryDirectory(_SCRATCH, dir=folder, ignore_cleanup_errors=True)

    def claim(self) -> None:
        """Take the lock, and finish what a killed runner left half done."""
        self.folder.make_folder()
        if not self._is_locked:
            return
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
        """Once the journal is written, any later run finishes this."""
        journal = {"files": [file.name for file in self.next.children()], "origin": origin.model_dump()}
        with self._journal.replacing(self._update) as file:
            file.write(to_json(journal))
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
        if outside := _beside(self._output):
            outside.make_folder()
            guard_state(outside, self._output)
            origin.save(outside)
        if outside or stored_footer(self._output):
            self.folder.remove_tree()

    def _finish_swap(self) -> None:
        """Each step is safe to repeat."""
        if stored := self._journal.read():
            journal = from_json(stored)
            self.sink.replace_with(self.next, journal["files"])
            Origin.model_validate(upgraded(journal["origin"])).save(self.folder)
            self.discard_answers()


def _sink_at(output: Location, locked: bool) -> JsonlSink | ParquetSink:
    ending = os.path.splitext(output.name.lower())[1].removeprefix(".")
    state = Location(output.fs, f"{output.path}.run")
    if ending == "jsonl":
        return JsonlSink(output, state, locked=locked)
    assert locked, "only JSONL drops the rows that a stale runner repeats"
    if (output / "_run/checkpoint").exists():  # it stays inside until the run has ended
        return ParquetSink(output, output / "_run")
    # A folder that a run has begun resumes under any name.
    is_begun = output.fs.isdir(output.path) and ((_beside(output) or state) / "checkpoint").exists()
    if ending in _OTHER_FORMATS and not is_begun:
        choices = "name a file ending in .jsonl or .csv, or a folder for Parquet"
        raise InvalidRequest(f"{output}: a run does not write .{ending} files; {choices}")
    if ending == "csv" and not is_begun:
        return CsvSink(output, state)
    return ParquetSink(output, _beside(output) or output / "_run")


def _beside(folder: Location) -> Location | None:
    """Polars reads no folder that holds anything but the table.

    None for a whole bucket or disk, and where nothing can be written beside the folder.
    """
    path = os.path.realpath(folder.path) if folder.is_local else folder.path
    state = Location(folder.fs, f"{path}.run")
    if not folder.is_local:
        return state if "/" in path else None
    parent = os.path.dirname(path)
    is_closed = os.path.exists(parent) and not os.access(parent, os.W_OK) and not state.exists()
    return None if is_closed or os.path.ismount(path) else state
