"""The answers to several questions, each in a column of its own."""

from collections.abc import Sequence
from typing import Any

import orjson
import pyarrow as pa

from stokehold.bulk.batch import IDENTITY, ROW_HASH
from stokehold.bulk.cells import fold
from stokehold.bulk.column_types import JSON, json_array
from stokehold.bulk.steps.columns.base import AnswerColumns, Answers
from stokehold.bulk.steps.columns.generated import LabelColumns, finish_reason
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.results import RowsResult


class AskColumns(AnswerColumns):
    """`each` reads one question's answers. Its text or label is the column NAME, and its `x` is NAME_x."""

    def __init__(self, names: Sequence[str], each: AnswerColumns) -> None:
        self._names, self._each = list(names), each
        text, *self._shared = each.fixed
        self._own = list(each.typed) if isinstance(each, LabelColumns) else [text, *each.typed]
        own = [field for name in names for field in map(pa.Field.with_name, self._own, self._titles(name))]
        self.fixed = own + self._shared
        self.settings = {**each.settings, "ask's names": self._names}
        taken = [fold(field.name) for field in (*IDENTITY, ROW_HASH, *self.fixed)]
        for field in own:
            if taken.count(fold(field.name)) > 1:
                raise InvalidRequest(f"ask: the output would have two columns called {field.name!r}")

    def _titles(self, name: str) -> list[str]:
        return [name, *(f"{name}_{field.name}" for field in self._own[1:])]

    def params(self, given: dict[str, Any]) -> dict[str, Any]:
        return self._each.params(given)

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        """`result.outputs` holds the first row's answers, then the second's, and so on."""
        assert result.outputs is not None
        joined, each = Answers({}), []
        for number, name in enumerate(self._names):
            outputs = result.outputs[number :: len(self._names)]
            answers = self._each.read(inputs, result.model_copy(update={"outputs": outputs}))
            typed = [answers.typed[field.name] for field in self._each.typed]
            values = typed if len(typed) == len(self._own) else [answers.fixed["text"], *typed]
            joined.fixed |= dict(zip(self._titles(name), values, strict=True))
            for row, message in answers.errors.items():
                joined.errors.setdefault(row, f"{name}: {message}")
            each.append(answers.fixed)

        def by_row(column: str) -> list[tuple[Any, ...]]:
            values = [columns[column] for columns in each]
            return list(zip(*(v.to_pylist() if isinstance(v, pa.Array) else v for v in values), strict=True))

        joined.fixed["completion_tokens"] = [sum(filter(None, row)) for row in by_row("completion_tokens")]
        joined.fixed["finish_reason"] = list(map(finish_reason, by_row("finish_reason")))
        for field in self._shared:
            if field.type == JSON:
                joined.fixed[field.name] = json_array(list(map(self._by_name, by_row(field.name))))
        return joined

    def notes(self) -> list[str]:
        return self._each.notes()

    def _by_name(self, texts: tuple[str | None, ...]) -> dict[str, Any] | None:
        named = zip(self._names, texts, strict=True)
        return {name: orjson.Fragment(text) for name, text in named if text} or None
