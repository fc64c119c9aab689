"""Hive partitions: a folder called lang=en gives the column `lang` to the files under it."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import pyarrow as pa

from stokehold.bulk.options import RunOptions
from stokehold.bulk.read.chunks import Chunk, find, fold
from stokehold.bulk.read.prompts import Prompts
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.sources import Source
from stokehold_core.jobs.errors import InvalidRequest

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # one that is spelt the same when written back, unlike 007


def partition_values(source: Source) -> dict[str, str | None]:
    """By folded column name."""
    path = f"{source.place}/{source.member.info.filename}" if source.member else str(source.place)
    folders = path.encode(errors="backslashreplace").decode().split("/")[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {fold(unquote(key)): None if value == _NULL else unquote(value) for key, value in pairs}


def with_partitions(readers: list[Reader], sources: Sequence[Source], options: RunOptions) -> list[Reader]:
    """Adds only columns that the run names, so that a folder called prompt=v2 never becomes the input."""
    prompts = Prompts(options)
    for name in [*prompts.named, *prompts.system_names, *options.keep]:
        values = [partition_values(source) for source in sources]
        if not prompts.named and fold(name) in prompts.reads and any(fold(name) in own for own in values):
            raise InvalidRequest(
                f"the partition {name!r} could be taken for the input: name the input's column"
            )
        texts = (own.get(fold(name)) for own in values)
        are_integers = all(text is None or _INTEGER.fullmatch(text) for text in texts)
        type = pa.int64() if are_integers else pa.string()
        readers = [
            _WithConstant(reader, name, pa.scalar(own[fold(name)], pa.string()).cast(type))
            if fold(name) in own and reader.columns and not find(name, reader.columns)
            else reader
            for reader, own in zip(readers, values, strict=True)
        ]
    return readers


class _WithConstant(Reader):
    def __init__(self, reader: Reader, column: str, value: pa.Scalar) -> None:
        self._reader, self._column, self._value = reader, column, value
        self.name, self.rows, self.columns = reader.name, reader.rows, [*reader.columns, column]
        if reader.schema is not None:
            self.schema = reader.schema.append(pa.field(column, value.type))

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        for chunk in self._reader.chunks(columns):
            if isinstance(chunk.data, list):
                constant = {self._column: self._value.as_py()}
                chunk.data = [constant | record for record in chunk.data]
            else:
                chunk.data = chunk.data.append_column(self._column, pa.repeat(self._value, len(chunk)))
            yield chunk

    def notes(self) -> list[str]:
        return self._reader.notes()
