"""A sink in memory, for `map` and previews. It has no earlier runs, and keeps nothing for later ones."""

from secrets import token_hex
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.output import Contents
from stokehold.bulk.sinks.tally import Tally


class TableSink:
    is_typed, is_update, resumed, answers = True, False, 0, None

    def __init__(self, name: str) -> None:
        self.name, self.id, self.notes = name, token_hex(8), list[str]()
        self.tally = Tally(Origin(settings={}))

    def open(self, contents: Contents) -> None:
        self.tally, self._tables = Tally(contents.origin), [contents.schema.empty_table()]

    def write(self, table: pa.Table) -> None:
        self._tables.append(table.select(self._tables[0].column_names))
        self.tally.add(table)

    def table(self) -> pa.Table:
        order = [(name, "ascending") for name in self.tally.rows_held.key.names]
        return pa.concat_tables(self._tables).sort_by(order)

    def missing(self, table: pa.Table) -> NDArray[np.bool_]:
        return np.ones(len(table), bool)

    def scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="stokehold-")

    def _no(self, *_: object) -> bool:
        return False

    def _nothing(self, *_: object, **__: object) -> None:
        """What only a stored output has to do."""

    holds = was_begun = _no
    earlier = check = check_batch = check_revision = tick = finish = close = _nothing
