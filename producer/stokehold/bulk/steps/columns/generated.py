"""The answers of generate: free text, one of some labels, or an object that follows a schema."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from stokehold.bulk.column_types import JSON, MISFIT, from_json_values, to_json
from stokehold.bulk.steps.columns.base import ACCOUNT, AnswerColumns, Answers, columns_of
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.results import RowsResult

_LOW_COVERAGE = 0.1  # below it, the model would nearly always have written something else
_MANY = 0.25  # of the answers

_TEXT = [pa.field("text", pa.string()), *ACCOUNT]
_TEXT += [pa.field("completion_tokens", pa.int32()), pa.field("finish_reason", pa.string())]
_DETAILS = [pa.field("choices", JSON), pa.field("prompt_logprobs", JSON)]
_BEYOND_TEXT = ("reasoning", "tool_calls", "logprobs", "token_ids", "prompt_text")
_OTHER_FORMS = ("response_format", "structured_outputs", "tools", "echo", "labels")


def finish_reason(reasons: Iterable[str | None]) -> str | None:
    """Of a row's samples or questions. One that was cut short must not hide behind the others."""
    given = list(filter(None, reasons))
    return "length" if "length" in given else next(iter(given), None)


def _values(output: dict[str, Any]) -> dict[str, Any]:
    first, *others = choices = output["choices"]
    values = {
        "text": output["text"],
        "completion_tokens": output["usage"]["completion_tokens"],
        "finish_reason": finish_reason(choice.get("finish_reason") for choice in choices),
        "choices": to_json(choices) if others or any(map(first.get, _BEYOND_TEXT)) else None,
    }
    for name in ("prompt_logprobs", "transcript"):  # workers send logprobs as text, which is slow to parse
        values[name] = value if isinstance(value := output.get(name), str | None) else to_json(value)
    return values


class TextColumns(AnswerColumns):
    fixed = _TEXT + _DETAILS

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        return Answers(
            columns_of([_values(each) if each else {} for each in result.outputs or ()], self.fixed)
        )


class TranscriptColumns(TextColumns):
    fixed = _TEXT + _DETAILS + [pa.field("transcript", JSON)]


class LabelColumns(TextColumns):
    fixed = _TEXT

    def __init__(self, labels: list[str]) -> None:
        self._labels, self.settings = labels, {"labels": labels}
        probs = pa.struct([(label, pa.float64()) for label in labels])
        self.typed = list(pa.schema({"label": pa.string(), "probs": probs, "coverage": pa.float64()}))
        self._answers = self._poorly_covered = 0

    def params(self, given: dict[str, Any]) -> dict[str, Any]:
        """Nothing is sampled. The temperature tells the run that equal rows get equal answers."""
        return GenerateParams.join(given, {"labels": self._labels, "temperature": 0}).given()

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        answers, chosen = super().read(inputs, result), [output or {} for output in result.outputs or ()]
        for index, output in enumerate(chosen):
            if output and output.get("probs", {}).keys() != set(self._labels):
                chosen[index], answers.errors[index] = {}, "a row cannot have labels of its own"
            elif output:
                self._answers += 1
                self._poorly_covered += output["coverage"] < _LOW_COVERAGE
        answers.typed = columns_of(chosen, self.typed)
        return answers

    def notes(self) -> list[str]:
        if self._poorly_covered <= _MANY * self._answers:
            return []
        return [
            f"coverage is under {_LOW_COVERAGE:.0%} in {self._poorly_covered:,} of {self._answers:,} new "
            "answers, so the model would seldom write any label next; make the prompt ask for one of them"
        ]


class SchemaColumns(TextColumns):
    def __init__(self, given: Any) -> None:
        from stokehold.bulk.steps.columns.json_schema import AnswerSchema  # jsonschema is slow to import

        self._schema = AnswerSchema(given)
        self.typed, self.settings = self._schema.fields, {"schema": self._schema.json}

    def params(self, given: dict[str, Any]) -> dict[str, Any]:
        for name in _OTHER_FORMS:
            if given.get(name) is not None and given[name] is not False:
                raise InvalidRequest(f"{name} cannot be combined with schema, which sets the answer's form")
        if given.get("n", 1) > 1:
            raise InvalidRequest("n cannot be combined with schema: a row has one typed answer")
        return given | {"structured_outputs": {"json": self._schema.json}}

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        answers, objects = super().read(inputs, result), [dict[str, Any]()] * len(inputs)
        for index, output in enumerate(result.outputs or ()):
            try:
                objects[index] = self._schema.parse(output["text"]) if output else {}
            except ValueError as error:
                answers.errors[index] = f"the answer does not fit the schema: {error}"
                if answers.fixed["finish_reason"][index] == "length":
                    answers.errors[index] = "the answer was cut short by max_tokens or the model's length"
        # A schema allows values that Arrow does not, such as a 30-digit integer or the 31st of February.
        for field in (field for field in self.typed if _column(field, objects) is None):
            for index in (index for index, each in enumerate(objects) if _column(field, [each]) is None):
                why = f"{field.name} is not a value of the type {field.type}"
                objects[index], answers.errors[index] = {}, f"the answer does not fit its column: {why}"
        answers.typed = {field.name: _column(field, objects) for field in self.typed}
        return answers


def _column(field: pa.Field, objects: list[dict[str, Any]]) -> pa.Array | None:
    """None if the field's type cannot hold their values."""
    try:
        return from_json_values([each.get(field.name) for each in objects], field.type)
    except MISFIT:
        return None
