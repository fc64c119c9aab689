"""The answers to several questions, each in a column of its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import orjson
import pyarrow as pa

from stokehold.bulk.batch import IDENTITY, ROW_HASH
from stokehold.bulk.cells import fold
from stokehold.bulk.column_types import JSON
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
        joined, shared = Answers({}), []
        for number, name in enumerate(self._names):
            outputs = result.outputs[number :: len(self._names)]
            answers = self._each.read(inputs, result.model_copy(update={"outputs": outputs}))
            values = [answers.fixed["text"], *answers.typed.values()][-len(self._own) :]
            joined.fixed |= dict(zip(self._titles(name), values, strict=True))
            joined.errors = {row: f"{name}: {why}" for row, why in answers.errors.items()} | joined.errors
            shared.append(answers.fixed)
        joins: dict[str, Callable[..., Any]] = {f.name: self._by_name for f in self._shared if f.type == JSON}
        joins |= {"completion_tokens": lambda each: sum(filter(None, each)), "finish_reason": finish_reason}
        for column, join in joins.items():
            joined.fixed[column] = list(map(join, zip(*(each[column] for each in shared), strict=True)))
        return joined

    def notes(self) -> list[str]:
        return self._each.notes()

    def _by_name(self, texts: Iterable[str | bytes | None]) -> bytes | None:
        named = {name: orjson.Fragment(text) for name, text in zip(self._names, texts, strict=True) if text}
        return orjson.dumps(named) if named else None
