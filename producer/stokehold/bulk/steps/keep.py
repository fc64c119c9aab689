"""The input's columns that go through to the output, each with one type for the whole run."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stokehold.bulk.batch import Batch, Step
from stokehold.bulk.cells import Cells, find
from stokehold.bulk.column_types import (
    JSON,
    MISFIT,
    common_type,
    exact_json,
    json_array,
    type_of,
    typed_array,
)
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown

Preview = Callable[[str, list[str]], Iterator[Cells]]  # of these columns, in the file of this name


class Keep(Step):
    def __init__(self, fields: Mapping[str, pa.Field]) -> None:
        """Each column's field in the output, by its name in the input."""
        self._names, self.adds = list(fields), list(fields.values())

    def adopt(self, stored: pa.Schema) -> None:
        """Go on with the types that an output began with, so that all its parts agree."""
        for field in self.adds:
            if field.type == JSON and pa.types.is_floating(stored.field(field.name).type):
                raise InvalidRequest(f"it holds the column {field.name!r} as floats, which changed values")
        self.adds = [stored.field(field.name) for field in self.adds]

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            assert batch.cells is not None
            table = batch.table
            for name, field in zip(self._names, self.adds, strict=True):
                table = table.append_column(field, _column(batch.cells, name, field.type))
            yield replace(batch, table=table)


def kept_types(
    names: Sequence[str],
    columns: Mapping[str, list[str]],
    schemas: Mapping[str, pa.Schema | None],
    preview: Preview,
    *,
    typed: bool,
) -> dict[str, pa.DataType]:
    """`columns` and `schemas` are each file's. An output that is not `typed` takes every value as JSON."""
    found: dict[str, list[pa.DataType]] = {name: [] for name in names}
    for name, type in _found_types(list(found), schemas, preview) if typed and names else ():
        if type not in (pa.null(), *found[name]):
            found[name].append(type)
    known = [str(column) for own in columns.values() for column in own]
    for name in (name for name in names if known and not (found[name] or find(name, known))):
        raise InvalidRequest(f"keep: {unknown('column', name, known)}")
    types = {name: common_type(found[name]) for name in names}
    # A common type may still not hold every value: a float does not hold the integer 2**53 + 1.
    doubtful = [name for name in found if len(found[name]) > 1 and types[name] != JSON]
    for cells in (cells for file in schemas if doubtful for cells in preview(file, doubtful)):
        for name in doubtful:
            try:
                _column(cells, name, types[name])
            except InvalidRequest:
                types[name] = JSON
    return types


def _found_types(
    names: list[str], schemas: Mapping[str, pa.Schema | None], preview: Preview
) -> Iterator[tuple[str, pa.DataType]]:
    """From the files that declare their types, and from the values of the rest."""
    for file, schema in schemas.items():
        for cells in preview(file, names) if schema is None else ():
            yield from ((name, type_of(cells.typed_values(name))) for name in names)
        for name in names:
            if schema is not None and (own := find(name, schema.names)):
                yield name, schema.types[schema.names.index(own)]


def _column(cells: Cells, name: str, type: pa.DataType) -> pa.Array:
    array = cells.array(name)
    try:
        if type == JSON:
            return json_array(
                cells.typed_values(name) if array is None else _python_values(array), exact_json
            )
        if array is None:
            return typed_array(cells.typed_values(name), type)
        return pa.nulls(len(cells), type) if array.null_count == len(array) else array.cast(type)
    except MISFIT as error:
        raise InvalidRequest(f"keep: column {name!r} began as {type}, and then: {error}") from None


def _python_values(array: pa.Array) -> list[Any]:
    if array.type == JSON:
        return [text and _parsed(text) for text in array.to_pylist()]
    if pa.types.is_timestamp(array.type) or array.type == pa.time64("ns"):  # Python's would drop nanoseconds
        return list(pc.replace_substring(array.cast(pa.string()), " ", "T").to_pylist())
    try:
        values: list[Any] = array.to_pylist(maps_as_pydicts="strict")
        if pa.types.is_map(array.type):
            exact_json(values)
    except (KeyError, TypeError):  # a map with a repeated key, or with keys such as dates, becomes pairs
        values = array.to_pylist()
    return values


def _parsed(text: str) -> Any:
    """Arrow does not check that a column of JSON holds JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text
