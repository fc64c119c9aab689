"""The input's columns that go through to the output, each with one type for the whole run."""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stokehold.bulk.read.chunks import Chunk, find
from stokehold.bulk.read.readers import Reader, reading
from stokehold.bulk.work import JSON, exact_json, json_array
from stokehold.bulk.write.column_types import MISFIT, common_type, storable, type_of, typed_array
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown


class Kept:
    """`taken` are the output's own columns. A kept one with such a name gets `input_` before it.

    An output that is not `typed` is text, and takes every kept value as JSON.
    """

    def __init__(
        self, names: Sequence[str], readers: Sequence[Reader], taken: list[str], typed: bool
    ) -> None:
        self.names = list(dict.fromkeys(names))
        types = dict.fromkeys(self.names, pa.null())
        widened = set()
        for name, type in _found_types(self.names, readers) if typed and names else ():
            if types[name] == pa.null():
                types[name] = type
            elif type not in (pa.null(), types[name]):
                types[name] = common_type(types[name], type)
                widened.add(name)
        columns = [str(column) for reader in readers for column in reader.columns]
        for name in self.names:
            if columns and not find(name, columns) and types[name] == pa.null():
                raise InvalidRequest(f"keep: {unknown('column', name, columns)}")
            types[name] = storable(types[name])
        # A common type may still not hold every value: a float does not hold the integer 2**53 + 1.
        if doubtful := [name for name in widened if types[name] != JSON]:
            for chunk in _chunks(readers, doubtful):
                types |= {name: JSON for name in doubtful if not _fits(chunk, name, types[name])}
        self.fields = [pa.field(self._title(name, taken), types[name]) for name in self.names]

    def adopt(self, stored: pa.Schema) -> None:
        """Go on with the types that an output began with, so that all its parts agree."""
        for field in self.fields:
            if field.type == JSON and pa.types.is_floating(stored.field(field.name).type):
                raise InvalidRequest(
                    f"it holds the kept column {field.name!r} as floats, which changed values"
                )
        self.fields = [stored.field(field.name) for field in self.fields]

    def beside(self, identity: pa.Table, chunk: Chunk) -> pa.Table:
        for name, field in zip(self.names, self.fields, strict=True):
            try:
                identity = identity.append_column(field, _column(chunk, name, field.type))
            except MISFIT as error:
                raise InvalidRequest(
                    f"keep: column {name!r} began as {field.type}, and then: {error}"
                ) from None
        return identity

    def _title(self, name: str, taken: list[str]) -> str:
        return free_name(name, "input_", [*taken, *self.names]) if name in taken else name


def free_name(name: str, prefix: str, taken: Collection[str]) -> str:
    while name in taken:
        name = prefix + name
    return name


def _found_types(names: list[str], readers: Sequence[Reader]) -> Iterator[tuple[str, pa.DataType]]:
    """From the files that declare their types, and from the values of the rest."""
    for reader in readers:
        if reader.schema is not None:
            for name in names:
                if column := find(name, reader.schema.names):
                    yield name, reader.schema.types[reader.schema.names.index(column)]
            continue
        for chunk in _chunks([reader], names):
            for name in names:
                array = chunk.array(name)
                yield name, type_of(chunk.typed_values(name)) if array is None else array.type


def _chunks(readers: Sequence[Reader], names: list[str]) -> Iterator[Chunk]:
    for reader in readers:
        with reading(reader.name):
            yield from reader.preview(names)


def _fits(chunk: Chunk, name: str, type: pa.DataType) -> bool:
    try:
        _column(chunk, name, type)
    except MISFIT:
        return False
    return True


def _column(chunk: Chunk, name: str, type: pa.DataType) -> pa.Array:
    array = chunk.array(name)
    if type == JSON:
        return json_array(chunk.typed_values(name) if array is None else _python_values(array), exact_json)
    if array is None:
        return typed_array(chunk.typed_values(name), type)
    return pa.nulls(len(chunk), type) if array.null_count == len(array) else array.cast(type)


def _python_values(array: pa.Array) -> list[Any]:
    if array.type == JSON:
        return [text and _parsed(text) for text in array.to_pylist()]
    if pa.types.is_timestamp(array.type) or array.type == pa.time64("ns"):  # Python's would drop nanoseconds
        return list(pc.replace_substring(array.cast(pa.string()), " ", "T").to_pylist())
    try:
        values: list[Any] = array.to_pylist(maps_as_pydicts="strict")
        if pa.types.is_map(array.type):
            exact_json(values)
    except (
        KeyError,
        TypeError,
    ):  # maps with a repeated key, or with keys such as dates, become lists of pairs
        values = array.to_pylist()
    return values


def _parsed(text: str) -> Any:
    """Arrow does not check that a column of JSON holds JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text
