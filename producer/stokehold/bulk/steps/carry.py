"""Takes the input's values along with the rows, for named steps to word their prompts with."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from stokehold.bulk.batch import Batch, Step, with_columns
from stokehold.bulk.cells import Cells, is_null
from stokehold.bulk.column_types import exact_json

_PREFIX = "_cell."


class Carry(Step):
    """From here on, a batch is only its table. A value goes as JSON, since its column may mix types."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def column_for(self, name: str) -> str:
        if name not in self.names:
            self.names.append(name)
        return _PREFIX + name

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            cells = batch.cells
            assert cells
            columns: dict[str, pa.Array] = {}
            for name in self.names:
                view = replace(cells, unreadable={})  # a bad value fails only the steps that use it
                values = view.shown(name)
                texts = [None if at in view.unreadable else _encoded(v) for at, v in enumerate(values)]
                columns[_PREFIX + name] = pa.array(texts, pa.large_string())
            reasons = {index: cells.line_prefix(index) + why for index, why in cells.unreadable.items()}
            columns["error"] = pa.array(list(map(reasons.get, range(len(batch)))), pa.string())
            yield Batch(with_columns(batch.table, pa.table(columns)))


def cells_of(table: pa.Table, columns: Mapping[str, str]) -> Cells:
    """`columns` gives the table's own name for each that is wanted."""
    values = []
    for column in columns.values():
        if column.startswith(_PREFIX):
            values.append([text and json.loads(text) for text in table[column].to_pylist()])
        else:
            values.append(Cells(pa.record_batch({column: table[column].combine_chunks()})).shown(column))
    return Cells([dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)])


def _encoded(value: Any) -> bytes | None:
    if is_null(value):
        return None
    return exact_json(value if isinstance(value, str | int | list | dict) else str(value))
