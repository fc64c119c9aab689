"""Where an update works, and how its new output takes the old one's place whenever a kill comes."""

from pydantic import BaseModel

from stokehold.bulk.places import Place
from stokehold.bulk.write.checkpoint import Checkpoint, Origin
from stokehold.bulk.write.jsonl_sink import JsonlSink
from stokehold.bulk.write.parquet_sink import ParquetSink


class _Journal(BaseModel):
    files: list[str]
    origin: Origin


class Staging:
    def __init__(self, state: Place) -> None:
        self._folder = state / "update"
        self.answers = self._folder / "answers"  # of the rows that have been run: Parquet, with a checkpoint
        self.next = self._folder / "next"  # the new output
        self.scratch = self._folder / "scratch"
        self._journal = self._folder / "journal"

    def prepare(self) -> None:
        for folder in (self.next, self.scratch):
            folder.remove_tree()
        for folder in (self.next, self.scratch, self.answers):
            folder.fs.makedirs(folder.path, exist_ok=True)

    def commit(self, origin: Origin) -> None:
        """The new output is whole. From here on, any run of this output finishes the swap before all else."""
        journal = _Journal(files=[file.name for file in self.next.children()], origin=origin)
        with self._journal.replacing(self._folder) as file:
            file.write(journal.model_dump_json().encode())

    def swap_if_committed(self, sink: JsonlSink | ParquetSink, checkpoint: Checkpoint) -> None:
        """Each step is safe to repeat."""
        if (stored := self._journal.read()) is None:
            return
        journal = _Journal.model_validate_json(stored)
        sink.replace_with(self.next, journal.files)
        checkpoint.save(journal.origin)
        self.discard()

    def discard(self) -> None:
        # In this order. Answers that outlived the journal would count a second time beside the new output.
        (self.answers / "checkpoint").remove()
        self._journal.remove()
        self._folder.remove_tree()
