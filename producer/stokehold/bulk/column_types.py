"""The Arrow type that holds a column's values unchanged. Where there is none, they are stored as JSON."""

import json
from collections.abc import Callable, Collection, Sequence
from datetime import date, datetime
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pybase64

JSON = pa.json_()
MAX_FIELDS = 256  # in one column's objects, nested ones included
MAX_DEPTH = 16

MISFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)


def free_name(name: str, prefix: str, taken: Collection[str]) -> str:
    while name in taken:
        name = prefix + name
    return name


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The schema's columns, with nulls for those that the table lacks."""
    names = set(table.column_names)
    columns = [table[f.name] if f.name in names else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)


def type_of(values: list[Any]) -> pa.DataType:
    """Takes linear time. Arrow's own inference does not, and makes 1.0 of `True` after 1.5."""
    try:
        type = _inferred(values, MAX_FIELDS, MAX_DEPTH)
    except MISFIT:
        return JSON
    if pa.types.is_struct(type):  # objects that lack half of the keys are not records of one kind
        sizes = [len(value) for value in values if value is not None]
        if 2 * sum(sizes) <= len(sizes) * type.num_fields:
            return JSON
    return type


def common_type(types: list[pa.DataType]) -> pa.DataType:
    """For a column whose parts have these types, which differ."""
    if len(types) < 2:
        return _storable(types[0]) if types else JSON
    plain = [_storable(type.value_type if pa.types.is_dictionary(type) else type) for type in types]
    if any(map(pa.types.is_decimal, plain)) and any(map(pa.types.is_floating, plain)):
        return JSON
    try:
        common = _unified(plain)
    except pa.ArrowException:
        return JSON
    return common if _field_count(common) <= MAX_FIELDS else JSON


def _storable(type: pa.DataType) -> pa.DataType:
    """Arrow cannot reorder a column of views, and Parquet has no type for an empty object."""
    if type == pa.string_view():
        return pa.large_string()
    return JSON if "struct<>" in str(type) else type


def typed_array(values: list[Any], type: pa.DataType) -> pa.Array:
    """Raises one of MISFIT if `type` would change a value."""
    own = _inferred(values, max(MAX_FIELDS, _field_count(type)), MAX_DEPTH)
    if own == pa.null():
        return pa.nulls(len(values), type)
    plain = type.value_type if pa.types.is_dictionary(type) else type
    if _field_count(_unified([plain, own])) > _field_count(plain):
        raise TypeError(f"{own} has other keys")
    # Built and then cast, because Arrow would silently build 1.5 as the integer 1.
    return pa.array(values, own).cast(type)


def from_json_values(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """From values as JSON has them, where dates and times are text. Raises one of MISFIT."""
    if type == JSON:
        return json_array(values, exact_json)
    if pa.types.is_list(type) and pa.types.is_floating(type.value_type):  # vectors, which may be float16
        return pa.array(values, pa.list_(pa.float64())).cast(type)
    if not (pa.types.is_nested(type) or pa.types.is_temporal(type)):
        return pa.array(values, type)
    return pa.array([_with_dates(value, type) for value in values], type)


def _with_dates(value: Any, type: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_struct(type):
        return {field.name: _with_dates(value.get(field.name), field.type) for field in type}
    if pa.types.is_list(type):
        return [_with_dates(item, type.value_type) for item in value]
    if pa.types.is_timestamp(type):
        if (moment := datetime.fromisoformat(value)).tzinfo is None:
            raise ValueError(f"{value} has no time zone")
        return moment
    return date.fromisoformat(value) if pa.types.is_date(type) else value


def _inferred(values: list[Any], max_fields: int, depth: int) -> pa.DataType:
    present = [value for value in values if value is not None]
    kinds = set(map(_kind, set(map(type, present))))
    if len(kinds) > 1:
        raise TypeError(f"it mixes {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    if depth == 0:
        raise TypeError(f"it is nested over {MAX_DEPTH} deep")
    if kinds == {list}:
        return pa.list_(_inferred(list(chain.from_iterable(present)), max_fields, depth - 1))
    if kinds != {dict}:
        return pa.array(present).type
    fields = []
    for key in dict.fromkeys(chain.from_iterable(present)):
        field = pa.field(key, _inferred([value.get(key) for value in present], max_fields - 1, depth - 1))
        fields.append(field)
        max_fields -= 1 + _field_count(field.type)
        if max_fields < 0:
            raise TypeError(f"its objects have over {MAX_FIELDS} keys")
    return pa.struct(fields)


def _kind(cls: type) -> type:
    """Classes of one kind may share a column, as int and float do."""
    if issubclass(cls, tuple):
        return list
    return next((kind for kind in (bool, Real, str, list, dict) if issubclass(cls, kind)), cls)


def _unified(types: list[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema([("column", type)]) for type in types]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _field_count(type: pa.DataType) -> int:
    nested = sum(_field_count(type.field(index).type) for index in range(type.num_fields))
    return nested + (type.num_fields if pa.types.is_struct(type) else 0)


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, _spelt_out, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def exact_json(value: Any) -> bytes:
    """For users' own values. `to_json` is faster, but refuses long integers and makes null of NaN."""
    return _EXACT.encode(value).encode(errors="backslashreplace")


def json_array(values: Sequence[Any], encode: Callable[[Any], bytes] = to_json) -> pa.Array:
    texts = [None if value is None else encode(value) for value in values]
    return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string()))


def _spelt_out(value: Any) -> Any:
    if isinstance(value, bytes):
        return pybase64.b64encode_as_string(value)
    if isinstance(value, np.number | np.bool_ | np.ndarray):
        return value.tolist()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


_EXACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_spelt_out)
