"""A value in a template reads as its user sees it, whatever type it is stored in."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from stokehold.bulk.read.chunks import Chunk

_NULL_TYPES = ("NoneType", "NaTType", "NAType")  # by name, since pandas may not be installed


def shown(chunk: Chunk, name: str) -> list[Any]:
    """The column's values, such that `str` of each is its text."""
    array = chunk.array(name)
    type = "" if array is None else str(array.type)
    if array is not None and type.startswith("extension<pandas."):  # Arrow has a period as a number
        return list(array.to_pandas())
    values = chunk.values(name)
    if array is not None and "float" in type:  # Arrow calls a float64 "double"
        return [_with_own_digits(value, array.type) for value in values]
    if array is None or "decimal" in type:  # `str` would write 0E-8
        return [f"{v:f}" if isinstance(v, Decimal) and v.is_finite() else v for v in values]
    return values


def is_null(value: Any) -> bool:
    """NaN and NaT are nulls too, as they are in pandas."""
    if isinstance(value, float | np.generic | Decimal):
        return bool(value != value)
    return type(value).__name__ in _NULL_TYPES


def _with_own_digits(value: Any, type: pa.DataType) -> Any:
    """Python widens a float32 0.1 to 0.10000000149011612."""
    if pa.types.is_dictionary(type):
        type = type.value_type
    if isinstance(value, float) and pa.types.is_floating(type):
        return float(str(type.to_pandas_dtype()(value)))
    if isinstance(value, list) and hasattr(type, "value_type"):
        return [_with_own_digits(item, type.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(type):
        return {key: _with_own_digits(item, type.field(key).type) for key, item in value.items()}
    return value
