"""Which rows a named step is for: those that have not failed, and that meet its `when`."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold_core.jobs.errors import InvalidRequest

_DATABASE = {"enable_external_access": False, "threads": 1}
_POSITION = "_position"


class Condition:
    """`fields` gives the table's column for each name that the SQL may use."""

    def __init__(self, sql: str | None, fields: Mapping[str, pa.Field]) -> None:
        self._sql, self.fields = sql, fields
        if sql is not None:
            import duckdb  # only a run that needs it pays for loading it

            self._duck, self._error = duckdb.connect(config=dict(_DATABASE)), duckdb.Error
            try:
                self._true_among(pa.schema(fields.values()).empty_table(), np.arange(0))
            except duckdb.Error as error:
                raise InvalidRequest(f"when: {_first_line(error)}") from None

    def apply(self, table: pa.Table) -> tuple[NDArray[np.bool_], dict[int, str]]:
        """Which rows are chosen, and the errors of those for which the SQL fails."""
        is_sound = np.asarray(table["error"].is_null())
        if self._sql is None:
            return is_sound, {}
        is_chosen, errors = np.zeros(len(table), bool), dict[int, str]()
        groups = [np.flatnonzero(is_sound)]
        while groups:
            try:
                is_chosen[self._true_among(table, rows := groups.pop())] = True
            except self._error as error:
                if len(rows) > 1:
                    groups += np.array_split(rows, 2)
                else:
                    errors |= dict.fromkeys(rows.tolist(), f"when: {_first_line(error)}")
        return is_chosen, errors

    def _true_among(self, table: pa.Table, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        columns = {name: table[field.name].take(rows) for name, field in self.fields.items()}
        with self._duck.cursor() as cursor:
            relation = cursor.from_arrow(pa.table(columns | {_POSITION: rows}))
            return np.asarray(relation.filter(self._sql or "").select(_POSITION).fetchnumpy()[_POSITION])


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
