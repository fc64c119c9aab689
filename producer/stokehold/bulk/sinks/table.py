"""A sink in memory, for `map` and previews. It has no earlier runs, and keeps nothing for later ones."""

from collections.abc import Iterator
from secrets import token_hex
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.places import Place
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.output import Contents
from stokehold.bulk.sinks.tally import Tally


class TableSink:
    is_typed, is_update, resumed = True, False, 0

    def __init__(self, name: str) -> None:
        self.name, self.id, self.notes = name, token_hex(8), list[str]()
        self.tally = Tally(Origin(settings={}))

    def open(self, contents: Contents) -> None:
        self.tally = Tally(contents.origin)
        self._order = ["source", "row", *contents.origin.samples]
        self._tables = [contents.schema.empty_table()]

    def write(self, table: pa.Table) -> None:
        self._tables.append(table.select(self._tables[0].column_names))
        self.tally.count(table)

    def table(self) -> pa.Table:
        return pa.concat_tables(self._tables).sort_by([(name, "ascending") for name in self._order])

    def missing(self, table: pa.Table) -> NDArray[np.bool_]:
        return np.ones(len(table), bool)

    def holds(self, place: Place) -> bool:
        return False

    def was_begun(self) -> bool:
        return False

    def earlier(self) -> Origin | None:
        return None

    def stored(self, step: str, schema: pa.Schema) -> Iterator[pa.Table]:
        return iter(())

    def unhashed_files(self) -> list[str]:
        return []

    def scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="stokehold-")

    def _nothing(self, *_: object, **__: object) -> None:
        """What only a stored output has to do."""

    check = check_batch = check_revision = save = tick = close = _nothing
