"""A few thousand input rows as they were read, and how their columns are found."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

BATCH_ROWS = 4096
BATCH_BYTES = 2**24

PAGE = pa.field("page", pa.int64())
# The columns in which a source gives an image or a recording. Each is named for its type of message part.
IMAGE_URL, AUDIO_URL = "_image_url", "_audio_url"

_NULL_TYPES = ("NoneType", "NaTType", "NAType")  # by name, since pandas may not be installed
_T = TypeVar("_T")


def batched(
    items: Iterable[_T],
    size: Callable[[_T], int],
    enough_bytes: int = BATCH_BYTES,
    enough_items: int = BATCH_ROWS,
) -> Iterator[list[_T]]:
    """A batch ends with the item that fills it. Checkpoints know data in memory by these ends."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total > enough_bytes or len(batch) == enough_items:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def fold(name: object) -> str:
    """Column names match whatever their case and padding."""
    return str(name).strip().casefold()


def find(name: str, columns: Iterable[str]) -> str | None:
    """The column's own spelling of this name. An exact match wins."""
    matches = [column for column in columns if fold(column) == fold(name)]
    return name if name in matches else next(iter(matches), None)


def spellings_of(names: Iterable[str], columns: list[str]) -> list[str]:
    """Each of these names that is a column, once."""
    return list(dict.fromkeys(filter(None, (find(name, columns) for name in names))))


class SheetCell(NamedTuple):
    """It may hold 0.125 and show 12.5%."""

    value: Any
    shown: str | None
    error: str | None


@dataclass(slots=True)
class Cells:
    """`data` is an Arrow batch, or records whose keys and types may differ from one to the next."""

    data: pa.RecordBatch | list[dict[str, Any]]
    unreadable: dict[int, str] = field(default_factory=dict)  # by index, with the reason
    lines: Sequence[int | str] | None = None  # each row's line, in a text file or a sheet
    page_starts: list[int] | None = None  # where each page starts in the text of the one row, for a PDF

    def __len__(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> list[str]:
        if isinstance(self.data, list):
            return list(dict.fromkeys(key for record in self.data for key in record))
        return list(self.data.schema.names)

    def take(self, indices: Sequence[int]) -> "Cells":
        if isinstance(self.data, list):
            data = [self.data[index] for index in indices]
        else:
            try:
                data = self.data.take(np.asarray(indices, np.int64))
            except pa.ArrowNotImplementedError:  # for views, which Polars gives
                data = pa.concat_batches([self.data[:0], *(self.data.slice(index, 1) for index in indices)])
        unreadable = {row: self.unreadable[at] for row, at in enumerate(indices) if at in self.unreadable}
        return Cells(data, unreadable, self.lines and [self.lines[at] for at in indices], self.page_starts)

    def with_columns(self, added: Mapping[str, list[Any]]) -> "Cells":
        """A row's own column of the same name wins."""
        data = self.data
        for name, values in added.items():
            if isinstance(data, list):
                data = [{name: value} | record for record, value in zip(data, values, strict=True)]
            else:
                data = data.append_column(name, pa.array(values))
        return replace(self, data=data)

    def array(self, name: str) -> pa.Array | None:
        """None for records, and for a column that is not here."""
        if isinstance(self.data, list) or (column := find(name, self.columns)) is None:
            return None
        return self.data.column(self.columns.index(column))

    def values(self, name: str) -> list[Any]:
        """As a model gets them. A sheet's cell gives its shown text, or fails its row."""
        values = self._stored(name)
        if not (values and isinstance(values[0], SheetCell)):
            return values
        for index, cell in enumerate(values):
            if cell.error:
                self.unreadable.setdefault(index, f"{name} holds {cell.error}")
        return [cell.shown for cell in values]

    def typed_values(self, name: str) -> list[Any]:
        """As a kept column holds them."""
        values = self._stored(name)
        return [cell.value for cell in values] if values and isinstance(values[0], SheetCell) else values

    def shown(self, name: str) -> list[Any]:
        """For a template: `str` of each value reads as its user sees it, whatever type it is stored in."""
        array = self.array(name)
        type = "" if array is None else str(array.type)
        if array is not None and type.startswith("extension<pandas."):  # Arrow has a period as a number
            return list(array.to_pandas())
        values = self.values(name)
        if array is not None and "float" in type:  # Arrow calls a float64 "double"
            return [_with_own_digits(value, array.type) for value in values]
        if array is None or "decimal" in type:  # `str` would write 0E-8
            return [f"{v:f}" if isinstance(v, Decimal) and v.is_finite() else v for v in values]
        return values

    def _stored(self, name: str) -> list[Any]:
        if isinstance(self.data, list):
            try:
                return [record[name] for record in self.data]
            except KeyError:
                spellings = [name, *(column for column in self.columns if fold(column) == fold(name))]
                return [next((record[s] for s in spellings if s in record), None) for record in self.data]
        array = self.array(name)
        if array is None:
            return [None] * len(self)
        if pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
            return [self._decoded(index, value) for index, value in enumerate(array.to_pylist())]
        if pa.types.is_nested(array.type):
            return [_without_nulls(value) for value in array.to_pylist(maps_as_pydicts="lossy")]
        return list(array.to_pylist())

    def line_prefix(self, index: int) -> str:
        return f"line {self.lines[index]}: " if self.lines else ""

    def _decoded(self, index: int, value: bytes | None) -> str | None:
        try:
            return None if value is None else value.decode()
        except UnicodeDecodeError:
            self.unreadable.setdefault(index, not_text("utf-8"))
            return None


def is_null(value: Any) -> bool:
    """NaN and NaT are nulls too, as they are in pandas."""
    if isinstance(value, float | np.generic | Decimal):
        return bool(value != value)
    return type(value).__name__ in _NULL_TYPES


def is_text(text: str) -> bool:
    """False if it holds a lone surrogate, which stands for a byte that could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def not_text(encoding: str) -> str:
    return f"the text is not {encoding.upper()}: save the file as UTF-8, or name its encoding"


def _without_nulls(value: Any) -> Any:
    """An Arrow struct gives every row every field. A null one stands for a key that the row lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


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
