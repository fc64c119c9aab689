"""A step that is the user's own function, from an Arrow table to the columns that it adds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from stokehold.bulk.batch import Batch, CircuitBreaker, Step, errors_in, with_columns
from stokehold.bulk.column_types import exact_json
from stokehold.bulk.steps.answers import StepAnswers, with_stored_answers
from stokehold.bulk.steps.condition import Condition
from stokehold_core.jobs.errors import InvalidRequest


def columns_added_by(
    name: str,
    function: Callable[[pa.Table], Any],
    reads: Mapping[str, pa.Field],
    declared: Mapping[str, Any] | None,
) -> pa.Schema:
    """An output's types are fixed before its first row. An empty table often shows them."""
    advice = 'say what it adds, as in adds={"words": "int64"}'
    empty = pa.table({column: pa.nulls(0, field.type) for column, field in reads.items()})
    try:
        added = pa.schema(declared) if declared else _as_table(name, function(empty)).schema
    except Exception as error:
        raise InvalidRequest(f"its columns are not known ({_described(error)}): {advice}") from error
    if not added or any("null" in str(type).replace("not null", "") for type in added.types):
        raise InvalidRequest(f"an empty table does not show the types of its columns: {advice}")
    return pa.schema((field.name, field.type) for field in added)


class Function(Step):
    """`reads` gives the table's column for each name that the function gets."""

    def __init__(
        self,
        function: Callable[[pa.Table], Any],
        reads: Mapping[str, pa.Field],
        condition: Condition,
        answers: StepAnswers,
        breaker: CircuitBreaker,
    ) -> None:
        self._function, self._reads, self._condition = function, reads, condition
        self._answers, self._breaker = answers, breaker

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self._answers.open()
        for batch in batches:
            yield from map(Batch, self._applied(batch.table))

    def _applied(self, table: pa.Table) -> Iterator[pa.Table]:
        answers, (is_chosen, errors) = self._answers, self._condition.apply(table)
        contents = map(exact_json, self._given(table).to_pylist())
        table = with_columns(table, answers.begun(contents, is_chosen, errors))
        found = answers.find(table, lambda: np.zeros(len(table), bool), may_wait=False)
        for _, part, [must_run] in with_stored_answers(table, [answers], [found]):
            if rows := np.flatnonzero(must_run).tolist():
                new = self._call(self._given(part.take(rows)))
                filled = answers.finished(answers.fill(part, rows, {n: new[n] for n in new.column_names}))
                self._breaker.check(errors_in(filled.take(rows)), len(rows))
            yield filled if rows else answers.finished(part)

    def _given(self, table: pa.Table) -> pa.Table:
        return pa.table({name: table[field.name] for name, field in self._reads.items()})

    def _call(self, given: pa.Table) -> pa.Table:
        """An error fails only the rows that cause it."""
        answers = self._answers
        try:
            added = _as_table(answers.step, self._function(given))
            if len(added) != len(given):
                raise ValueError(f"it gave {len(added)} rows for {len(given)}")
            names = [name for name in answers.schema.names if name not in (answers.error, answers.hash)]
            return answers.table(len(given), {name: added[name] for name in names})
        except Exception as error:
            if len(given) == 1:
                return answers.table(1, {answers.error: [_described(error)]})
        half = len(given) // 2
        return pa.concat_tables([self._call(given[:half]), self._call(given[half:])])


def _as_table(name: str, returned: Any) -> pa.Table:
    """One column alone takes the step's name."""
    is_column = not (isinstance(returned, Mapping) or hasattr(returned, "columns"))
    return pa.table({name: returned} if is_column else returned)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error!s:.500}"
