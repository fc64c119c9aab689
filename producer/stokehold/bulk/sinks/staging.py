"""Where an update writes its new output, and how that takes the old one's place whenever a kill comes."""

from pydantic import BaseModel

from stokehold.bulk.places import Place
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.jsonl import JsonlSink
from stokehold.bulk.sinks.parquet import ParquetSink

Sink = JsonlSink | ParquetSink


class _Journal(BaseModel):
    files: list[str]
    origin: Origin


class Staging:
    def __init__(self, state: Place) -> None:
        self._state, self._folder, self._journal = state, state / "update", state / "update/journal"
        self.next = self._folder / "next"  # the new output
        # Each runner saves its answers in a folder under one of these.
        self.of_runs, self.of_updates = state / "answers", self._folder / "answers"

    def free_next(self) -> None:
        if not self._journal.exists():
            self.next.remove_tree()

    def commit(self, origin: Origin) -> None:
        """The new output is whole. From here on, any run of this output finishes the swap before all else."""
        journal = _Journal(files=[file.name for file in self.next.children()], origin=origin)
        with self._journal.replacing(self._folder) as file:
            file.write(journal.model_dump_json().encode())

    def swap_if_committed(self, sink: Sink) -> None:
        """Each step is safe to repeat."""
        if stored := self._journal.read():
            journal = _Journal.model_validate_json(stored)
            sink.replace_with(self.next, journal.files)
            journal.origin.save(self._state)
            self.discard()

    def discard(self) -> None:
        # In this order. Answers that outlived the journal would count a second time beside the new output.
        self.of_runs.remove_tree()
        self.of_updates.remove_tree()
        self._journal.remove()
        self._folder.remove_tree()
