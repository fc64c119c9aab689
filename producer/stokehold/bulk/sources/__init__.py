"""A run's input as batches of rows. A row that cannot be read keeps its place, with the reason.

`listing` finds the files, `formats` names the reader of each, and `Source` numbers the rows that they give.
"""

import os
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from stokehold.bulk.batch import Batch
from stokehold.bulk.cells import IMAGE_URL, Cells, find, fold
from stokehold.bulk.child import map_ahead
from stokehold.bulk.places import Location
from stokehold.bulk.sources.documents import with_images
from stokehold.bulk.sources.file import File, Reading, fingerprints
from stokehold.bulk.sources.formats import kind_named_by, libraries_for, open_readers
from stokehold.bulk.sources.lines import jsonl_cells
from stokehold.bulk.sources.listing import Listing
from stokehold.bulk.sources.memory import MemoryReader, lasts
from stokehold.bulk.sources.reader import Reader, explaining
from stokehold_core.extras import require_modules
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown

__all__ = ["Reading", "Source", "jsonl_cells", "kind_named_by"]

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # one that is spelt the same when written back, unlike 007


class Source:
    """`data` is a path, or data in memory. A run's output may lie in its input's folder, and is not read."""

    def __init__(
        self,
        data: Any,
        reading: Reading,
        is_output: Callable[[Location], bool] = lambda place: False,
        output_exists: bool = False,
    ) -> None:
        self._reading, self.lasts = reading, lasts(data)
        self.is_slow = reading.documents or reading.images or reading.audio
        self._files: list[File] = []
        self.files: dict[str, str] = {}  # the fingerprints, by name
        self.left_out: dict[str, str] = {}  # the files that are not read, with the reasons
        if isinstance(data, str | os.PathLike):
            with explaining(str(input := Location.at(data))):
                self._files, self.left_out = Listing(input, reading).files(is_output, output_exists)
                self.files = fingerprints(self._files)
        elif self.is_slow:
            raise InvalidRequest("documents, audio and images are for files: give a path, or an image_column")
        self.read_by = libraries_for(self._files)  # another version of any may read other rows

        readers = open_readers(self._files) or [MemoryReader(data)]
        if reading.delimiter and not any(file.format in ("csv", "tsv") for file in self._files):
            raise InvalidRequest("delimiter is for CSV files: if the input is one, give the format csv")
        self.readers = {reader.name: reader for reader in readers if reader.columns}
        self.columns = {name: list(reader.columns) for name, reader in self.readers.items()}
        self.schemas = {name: reader.schema for name, reader in self.readers.items()}  # None for records
        for name in reading.named:
            self._add_partition(name)
        if image_column := reading.image_column:
            require_modules("PIL")
            for name, columns in self.columns.items():
                if not find(image_column, columns):
                    raise InvalidRequest(f"{name}: {unknown('column', image_column, map(str, columns))}")
                columns.append(IMAGE_URL)

        counts = [reader.rows for reader in self.readers.values() if reader.rows is not None]
        self._is_counted = len(counts) == len(self.readers)
        self.total = sum(counts) if self._is_counted else None  # or else an estimate, once reading begins
        self._with_notes: list[Reader] = []  # of those that have been read, and the one being read

    def _add_partition(self, column: str) -> None:
        """A file's own column of this name wins."""
        found = ((file.name, file.partitions()) for file in self._files)
        texts = {name: partitions[fold(column)] for name, partitions in found if fold(column) in partitions}
        if texts and fold(column) in self._reading.usual:
            raise InvalidRequest(
                f"the partition {column!r} could be taken for the input: name the input's column"
            )
        are_integers = all(text is None or _INTEGER.fullmatch(text) for text in texts.values())
        field = pa.field(column, pa.int64() if are_integers else pa.string())
        for name, text in texts.items():
            if name in self.columns and not find(column, self.columns[name]):
                self.readers[name].partitions[column] = int(text) if text and are_integers else text
                self.columns[name].append(column)
                if (schema := self.schemas[name]) is not None:
                    self.schemas[name] = schema.append(field)

    def notes(self) -> list[str]:
        """What the user should know of the reading so far. Any thread may ask."""
        readers = list(self._with_notes)
        return [f"{reader.name}: {note}" for reader in readers for note in list(reader.notes.values())]

    def preview(self, name: str, columns: list[str]) -> Iterator[Cells]:
        """One file's rows, to look at before the run. Of data in memory, the first batch stands for all."""
        reader = self.readers[name]
        return iter([reader.first]) if isinstance(reader, MemoryReader) else reader.cells(columns)

    def batches(self, columns: list[str]) -> Iterator[Batch]:
        """Each batch is from one file, and has at least these columns, as far as the file has them."""

        def begin(reader: Reader) -> Iterator[Cells]:
            """The first batch is the whole of all but the largest documents."""
            cells = reader.cells(columns)
            return chain(list(islice(cells, 1)), cells)

        image_column, readers = self._reading.image_column, self.readers.values()
        columns = [*columns, image_column] if image_column else columns
        rows = bytes_before = 0
        total_bytes = sum(file.size for file in self._files)
        for reader, read in zip(readers, (map_ahead if self.is_slow else map)(begin, readers), strict=True):
            self._with_notes.append(reader)
            first = 1
            for cells in with_images(read, image_column, reader.notes) if image_column else read:
                rows += len(cells)
                if self._is_counted:
                    self.total = max(self.total or 0, rows)
                elif self._files:
                    self.total = rows * total_bytes // max(1, bytes_before + reader.file.position)
                yield Batch.numbered(reader.name, first, cells)
                first += len(cells)
            if not reader.notes:
                self._with_notes.pop()
            bytes_before += reader.file.size if self._files else 0
        self.total = rows
