"""What every kind of answer gives a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import pyarrow as pa

from stokehold_core.jobs.results import RowsResult

ACCOUNT = list(pa.schema({"error": pa.string(), "prompt_tokens": pa.int32(), "truncated": pa.bool_()}))


@dataclass(slots=True)
class Answers:
    """One task's, as columns. A list of values of the type JSON holds their texts."""

    fixed: dict[str, Any]
    typed: dict[str, Any] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # the rows whose answers do not fit, by index


class AnswerColumns:
    fixed: list[pa.Field]  # the answer as the model gave it, then ACCOUNT and other details
    typed: Sequence[pa.Field] = ()  # values drawn from the answer; renamed where another column has the name
    settings: Mapping[str, Any] = MappingProxyType({})  # what a resumed run must agree on

    def params(self, given: dict[str, Any]) -> dict[str, Any]:
        """The run's parameters, with those that make the model answer in this form."""
        return given

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        raise NotImplementedError

    def notes(self) -> list[str]:
        """What the user should know of the answers read so far."""
        return []


def columns_of(rows: list[dict[str, Any]], fields: Sequence[pa.Field]) -> dict[str, Any]:
    return {name: [row.get(name) for row in rows] for name in pa.schema(fields).names}
