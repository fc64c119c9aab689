"""The answers of generate: free text, one of some labels, or an object that follows a schema."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from stokehold.bulk.column_types import JSON, MISFIT, from_json_values, json_array
from stokehold.bulk.steps.columns.base import ACCOUNT, AnswerColumns, Answers
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.results import RowsResult

_LOW_COVERAGE = 0.1  # below it, the model would nearly always have written something else
_MANY = 0.25  # of the answers

_TEXT = [
    pa.field("text", pa.string()),
    *ACCOUNT,
    pa.field("completion_tokens", pa.int32()),
    pa.field("finish_reason", pa.string()),
]
_DETAILS = [pa.field("choices", JSON), pa.field("prompt_logprobs", JSON)]
_BEYOND_TEXT = ("reasoning", "tool_calls", "logprobs", "token_ids", "prompt_text")
_OTHER_FORMS = ("response_format", "structured_outputs", "tools", "echo", "labels")


class TextColumns(AnswerColumns):
    fixed = _TEXT + _DETAILS

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        return Answers(_text(result) | _details(result))


class TranscriptColumns(TextColumns):
    fixed = _TEXT + _DETAILS + [pa.field("transcript", JSON)]

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        transcripts = [output and output.get("transcript") for output in result.outputs or ()]
        return Answers(super().read(inputs, result).fixed | {"transcript": json_array(transcripts)})


class LabelColumns(AnswerColumns):
    fixed = _TEXT

    def __init__(self, labels: list[str]) -> None:
        self._labels = labels
        probs = pa.struct([(label, pa.float64()) for label in labels])
        self.typed = [
            pa.field("label", pa.string()),
            pa.field("probs", probs),
            pa.field("coverage", pa.float64()),
        ]
        self.settings = {"labels": labels}
        self._answers = self._poorly_covered = 0

    def params(self, given: dict[str, Any]) -> dict[str, Any]:
        """Nothing is sampled. The temperature tells the run that equal rows get equal answers."""
        return GenerateParams.join(given, {"labels": self._labels, "temperature": 0}).given()

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        chosen, errors = [output or {} for output in result.outputs or ()], {}
        for index, output in enumerate(chosen):
            if output and output.get("probs", {}).keys() != set(self._labels):
                chosen[index], errors[index] = {}, "a row cannot have labels of its own"
            elif output:
                self._answers += 1
                self._poorly_covered += output["coverage"] < _LOW_COVERAGE
        typed = {field.name: [output.get(field.name) for output in chosen] for field in self.typed}
        return Answers(_text(result), typed, errors)

    def notes(self) -> list[str]:
        if self._poorly_covered <= _MANY * self._answers:
            return []
        return [
            f"coverage is under {_LOW_COVERAGE:.0%} in {self._poorly_covered:,} of {self._answers:,} new "
            "answers, so the model would seldom write any label next; make the prompt ask for one of them"
        ]


class SchemaColumns(AnswerColumns):
    fixed = _TEXT + _DETAILS

    def __init__(self, given: Any) -> None:
        from stokehold.bulk.steps.columns.json_schema import AnswerSchema  # jsonschema is slow to import

        self._schema = AnswerSchema(given)
        self.typed = self._schema.fields
        self.settings = {"schema": self._schema.json}

    def params(self, given: dict[str, Any]) -> dict[str, Any]:
        for name in _OTHER_FORMS:
            if given.get(name) is not None and given[name] is not False:
                raise InvalidRequest(f"{name} cannot be combined with schema, which sets the answer's form")
        if given.get("n", 1) > 1:
            raise InvalidRequest("n cannot be combined with schema: a row has one typed answer")
        return given | {"structured_outputs": {"json": self._schema.json}}

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        objects: list[dict[str, Any]] = [{}] * len(inputs)
        errors = {}
        for index, choice in _first_choices(result).items():
            try:
                objects[index] = self._schema.parse(choice["text"])
            except ValueError as error:
                errors[index] = _misfit(f"the answer does not fit the schema: {error}", choice)
        try:
            typed = self._columns(objects)
        except MISFIT:
            for index, answer in enumerate(objects):
                if reason := self._why_untyped(answer):
                    objects[index], errors[index] = {}, f"the answer does not fit its column: {reason}"
            typed = self._columns(objects)
        return Answers(_text(result) | _details(result), typed, errors)

    def _columns(self, objects: list[dict[str, Any]]) -> dict[str, pa.Array]:
        return {
            field.name: from_json_values([answer.get(field.name) for answer in objects], field.type)
            for field in self.typed
        }

    def _why_untyped(self, answer: dict[str, Any]) -> str | None:
        """A schema allows values that Arrow does not, such as a 30-digit integer or the 31st of February."""
        for field in self.typed:
            try:
                from_json_values([answer.get(field.name)], field.type)
            except MISFIT:
                return f"{field.name} is not a value of the type {field.type}"
        return None


def finish_reason(reasons: Iterable[str | None]) -> str | None:
    """Of a row's samples or questions. One that was cut short must not hide behind the others."""
    given = list(filter(None, reasons))
    return "length" if "length" in given else next(iter(given), None)


def _misfit(reason: str, choice: dict[str, Any]) -> str:
    if choice.get("finish_reason") == "length":
        return "the answer was cut short by max_tokens or the model's length"
    return reason


def _first_choices(result: RowsResult) -> dict[int, dict[str, Any]]:
    return {index: output["choices"][0] for index, output in enumerate(result.outputs or ()) if output}


def _text(result: RowsResult) -> dict[str, Any]:
    outputs = result.outputs or []
    return {
        "text": [output and output["text"] for output in outputs],
        "completion_tokens": [output and output["usage"]["completion_tokens"] for output in outputs],
        "finish_reason": [
            output and finish_reason(choice.get("finish_reason") for choice in output["choices"])
            for output in outputs
        ],
    }


def _details(result: RowsResult) -> dict[str, Any]:
    outputs = result.outputs or []
    choices = [output["choices"] if output and _has_more_than_text(output) else None for output in outputs]
    return {
        "choices": json_array(choices),
        "prompt_logprobs": json_array([output and output.get("prompt_logprobs") for output in outputs]),
    }


def _has_more_than_text(output: dict[str, Any]) -> bool:
    first, *others = output["choices"]
    return bool(others) or any(first.get(name) for name in _BEYOND_TEXT)
