"""A run's input, checked before any work is sent, and then read as the rows that are left to do."""

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from stokehold.bulk.asked_rows import AskedRows
from stokehold.bulk.batch_lines import BatchLines, holds_batch_lines
from stokehold.bulk.options import RunOptions
from stokehold.bulk.places import Place
from stokehold.bulk.plain_rows import PlainRows
from stokehold.bulk.read.chunked_reader import ModelRoom
from stokehold.bulk.read.chunks import CHUNK_BYTES, CHUNK_ROWS, Chunk, find
from stokehold.bulk.read.first_release import READER_VERSION, find_misreading
from stokehold.bulk.read.listing import Listing
from stokehold.bulk.read.opening import (
    keeping_places,
    open_readers,
    reading_settings,
    reading_software,
    with_images_or_chunks,
    with_named_kind,
)
from stokehold.bulk.read.partitions import with_partitions
from stokehold.bulk.read.read_ahead import map_ahead
from stokehold.bulk.read.readers import DataReader, Reader, reading
from stokehold.bulk.read.sources import Source, fingerprints
from stokehold.bulk.work import IDENTITY, Layout, Rows, Target
from stokehold.bulk.write.checkpoint import Origin
from stokehold.bulk.write.output import Output
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.store.records import Registration

# Rows of documents or images that are gathered for tasks. More would keep the engine waiting.
_SLOW_ROWS = 512
_ROOM = "the room for a chunk"  # a setting


class Input:
    """Used on the reading thread."""

    def __init__(
        self,
        data: Any,
        output: Output,
        options: RunOptions,
        models: Mapping[str, Registration],
        room: ModelRoom | None = None,
    ) -> None:
        """Without `room`, an input that is to be cut into chunks can be checked, but not read."""
        self._output, self._limit = output, options.limit
        self._data, self._options, self._models, self._room = data, options, models, room
        self._sources: list[Source] = []
        self._readers: list[Reader]
        self.left_out: dict[str, str] = {}  # the files that are not read, with the reasons
        self._fingerprints: dict[str, str] = {}
        misreading = None
        if isinstance(data, str | os.PathLike):
            place = Place.at(data)
            options = with_named_kind(place, options)
            misreading = self._open_files(place, options)
        elif options.reads_whole_files:
            raise InvalidRequest("documents, audio and images are for files: give a path, or an image_column")
        else:
            self._readers = [DataReader(data)]
        if options.delimiter and not any(source.format in ("csv", "tsv") for source in self._sources):
            raise InvalidRequest("delimiter is for CSV files: if the input is one, give the format csv")
        self._is_slow_to_read = options.reads_whole_files
        is_costly = self._is_slow_to_read or options.image_column or options.chunk_tokens
        self.can_be_read_again = not is_costly and _lasts(data)
        self._checks_chunks = not self._sources
        self._readers = with_images_or_chunks(self._readers, options, room)
        is_typed = output.format == "parquet"
        self.layout = _layout(self._readers, keeping_places(options, self._readers), models, is_typed)
        settings = self.layout.settings | reading_settings(options)
        if options.chunk_tokens:
            settings[_ROOM] = room.tokens if room else self._earlier_room(options)
        self.origin = Origin(
            settings=settings,
            files=self._fingerprints,
            reader_version=READER_VERSION,
            read_by=reading_software(self._sources),
            misreading=misreading,
        )
        self._finished_notes: list[str] = []  # of the files that have been read to their ends
        if room and room.tokens < (options.chunk_tokens or 0):
            self._finished_notes.append(
                f"chunks have {room.tokens} tokens at most, so that they fit the model"
            )
        self._reading: Reader | None = None
        self.stopped_at_limit = False  # with rows left, as far as can be told
        self.rows = 0  # read so far
        self.skipped = 0  # of those, how many the output had already
        counts = [reader.rows for reader in self._readers if reader.rows is not None]
        self._is_counted = len(counts) == len(self._readers)
        self._expected = sum(counts) if self._is_counted else None

    def _open_files(self, place: Place, options: RunOptions) -> str | None:
        """Gives the reason, if the output was begun by a release that read these files otherwise."""
        output = self._output
        with reading(str(place)):
            listing = Listing(place, options)
            self._sources = _without_output(output, place, listing.sources)
            self._fingerprints = fingerprints(self._sources)
        root = Place(place.fs, listing.root)
        self.left_out = {
            name: reason
            for name, reason in sorted(listing.left_out.items())
            if not _is_in_output(output, root / name)
        }
        readers = open_readers(self._sources, options)
        self._readers = with_partitions(readers, self._sources, options)
        earlier = self._earlier(options)
        if earlier and earlier.reader_version < READER_VERSION:
            return find_misreading(self._sources, readers, earlier.files or {}, options)
        return None

    def _earlier(self, options: RunOptions) -> Origin | None:
        return None if options.overwrite or not self._output.was_begun() else self._output.checkpoint.load()

    def _earlier_room(self, options: RunOptions) -> int | None:
        """A check with no model takes the room to be as it was."""
        earlier = self._earlier(options)
        return earlier.settings.get(_ROOM) if earlier else None

    @property
    def notes(self) -> list[str]:
        """What the readers have had to say so far. Any thread may ask."""
        current = self._reading
        return self._finished_notes + (current.notes() if current else [])

    @property
    def total(self) -> int | None:
        return min((count for count in (self._expected, self._limit) if count is not None), default=None)

    def left_to_do(self) -> Iterator[Rows]:
        rows = _SLOW_ROWS if self._is_slow_to_read else CHUNK_ROWS
        return _joined(self._prepared(), rows) if self._sources else self._prepared()

    def read_again(self) -> Iterator[Rows]:
        """The same rows without their kept columns, for another thread. It changes nothing."""
        again = Input(self._data, self._output, self._options.model_copy(update={"keep": ()}), self._models)
        again._checks_chunks = False
        return again.left_to_do()

    def read_whole(self) -> Iterator[Rows]:
        """Every row, done or not, with its kept columns. It is empty for data that reading uses up."""
        if not _lasts(self._data):
            return iter(())
        options = self._options.model_copy(update={"limit": None})
        again = Input(self._data, Output(self._output.place, locked=True), options, self._models, self._room)
        again._checks_chunks, again.layout = False, self.layout
        return again.left_to_do()

    def _prepared(self) -> Iterator[Rows]:
        for number, (source, first, chunk) in enumerate(self._chunks()):
            if self._checks_chunks:
                self._output.checkpoint.check_chunk(number, _checksum(chunk, self.layout.reads))
            count = len(chunk) if self._limit is None else min(len(chunk), self._limit - self.rows)
            todo = self._output.tally.missing(source, first, count)
            self.rows += count
            self.skipped += count - len(todo)
            if todo:
                columns = [pa.repeat(source, len(chunk)), np.arange(first, first + len(chunk))]
                identity = pa.table(columns, schema=pa.schema(IDENTITY))
                yield from filter(len, self.layout.prepare(chunk, identity, todo))
            if count < len(chunk) or (self.rows == self._limit and not _lasts(self._data)):
                self.stopped_at_limit = True
                break
        self._expected = self.rows

    def _chunks(self) -> Iterator[tuple[str, int, Chunk]]:
        """Each chunk, with its source and the number of its first row."""
        bytes_before, total_bytes = 0, sum(source.size for source in self._sources)
        begun = (
            map_ahead(self._begun, self._readers) if self._is_slow_to_read else map(self._read, self._readers)
        )
        # Data in memory has no source.
        for reader, chunks, source in zip_longest(self._readers, begun, self._sources):
            self._reading, first = reader, 1
            with reading(reader.name) if source else nullcontext():
                for chunk in chunks:
                    if source and not self._is_counted and (bytes_read := bytes_before + source.position):
                        self._expected = (self.rows + len(chunk)) * total_bytes // bytes_read
                    yield reader.name, first, chunk
                    first += len(chunk)
            bytes_before += source.size if source else 0
            self._reading = None
            self._finished_notes += reader.notes()

    def _read(self, reader: Reader) -> Iterator[Chunk]:
        if reader.columns:
            yield from reader.chunks(self.layout.reads)

    def _begun(self, reader: Reader) -> Iterator[Chunk]:
        """With its first chunk read, which is the whole of all but the largest documents."""
        chunks = self._read(reader)
        return chain(list(islice(chunks, 1)), chunks)


def _joined(pieces: Iterator[Rows], enough_rows: int) -> Iterator[Rows]:
    """Small files are gathered into chunks, so that their rows share tasks."""
    held: dict[Target | None, list[Rows]] = {}
    count = size = 0
    for rows in pieces:
        held.setdefault(rows.target, []).append(rows)
        count += len(rows)
        size += int(rows.sizes.sum()) + rows.carried.get_total_buffer_size()
        if count >= enough_rows or size >= CHUNK_BYTES:
            yield from map(Rows.join, held.values())
            held, count, size = {}, 0, 0
    yield from map(Rows.join, held.values())


def _lasts(data: Any) -> bool:
    """Files, lists, tables and Arrow datasets do. An iterator is used up, and may never end."""
    is_table = hasattr(data, "shape") or isinstance(data, pa.Array | pa.ChunkedArray)
    return isinstance(data, os.PathLike | Sequence) or is_table or hasattr(data, "scanner")


def _without_output(output: Output, input: Place, sources: list[Source]) -> list[Source]:
    """A run's output may lie in its input's folder, and must not be read as input."""
    others = [source for source in sources if not _is_in_output(output, source.place)]
    if output.place.holds(input) or not others or (len(others) < len(sources) and not output.was_begun()):
        raise InvalidRequest(f"the output {output.place} is, or holds, the input: choose another")
    return others


def _is_in_output(output: Output, place: Place) -> bool:
    return output.place.holds(place) or output.state.holds(place)


def _layout(
    readers: list[Reader], options: RunOptions, models: Mapping[str, Registration], typed: bool
) -> Layout:
    filled = [reader for reader in readers if reader.columns]
    is_plain = (
        options.column or options.template or options.ask or options.chunk_tokens or options.image_column
    )
    batch_files = [] if is_plain or options.format == "excel" else list(filter(holds_batch_lines, filled))
    if 0 < len(batch_files) < len(filled):
        one, other = batch_files[0], next(reader for reader in filled if not holds_batch_lines(reader))
        raise InvalidRequest(f"{one.name} holds batch lines, but {other.name} does not: run them apart")
    if batch_files or not (filled or options.task):  # an empty file of batch lines needs no task
        return BatchLines(options, models, readers)
    if not (options.model and options.task):
        raise InvalidRequest("name the model, and the task: generate, embed or pool")
    return (AskedRows if options.ask else PlainRows)(options, models[options.model], readers, typed)


def _checksum(chunk: Chunk, columns: list[str]) -> int:
    if isinstance(chunk.data, list) and not columns:
        return zlib.crc32(ascii(chunk.data).encode())
    present = [name for name in columns if find(name, chunk.columns)]
    return zlib.crc32(ascii([chunk.values(name) for name in present]).encode())
