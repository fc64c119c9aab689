"""What one step asks a model about each row, and the columns that the answers fill."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from more_itertools import chunked

from stokehold.bulk.batch import IDENTITY, NOT_ASKED, ROW_HASH, Batch, column_of
from stokehold.bulk.cells import Cells, find
from stokehold.bulk.column_types import JSON, free_name, json_array
from stokehold.bulk.sending.rows import Rows, Target
from stokehold.bulk.steps.answers import StepAnswers
from stokehold.bulk.steps.carry import cells_of
from stokehold.bulk.steps.columns.base import AnswerColumns
from stokehold.bulk.steps.condition import Condition
from stokehold.bulk.steps.model.prompts import Prompts, params_column
from stokehold.bulk.steps.reuse import Mask
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.results import Failure, RowsResult

_PROMPT = pa.field("prompt", JSON)  # a preview's column
_MISPLACED = (
    "a template puts the question before the document, so {0} is computed again for each question; "
    "put {0} first, and it is computed once"
)


def answer_fields(
    step: str, columns: AnswerColumns, reserved: list[str], *, shows_prompt: bool
) -> list[pa.Field]:
    """As the output calls them. A named step's answer has its name. With labels, that is the label."""
    answer, *details = columns.fixed
    shown, drawn = [_PROMPT] if shows_prompt else [], []
    taken = [*reserved, *(field.name for field in (*shown, *columns.fixed, *IDENTITY, ROW_HASH))]
    for field in _drawn(step, columns):
        taken.append(free_name(field.name, "output_", taken))
        drawn.append(field.with_name(taken[-1]))
    fields = [field.with_name(column_of(step, field.name)) for field in (*shown, *drawn, *details)]
    fields.insert(len(shown), answer.with_name(step or answer.name))
    return fields


def _drawn(step: str, columns: AnswerColumns) -> Sequence[pa.Field]:
    return columns.typed[1:] if step and "labels" in columns.settings else columns.typed


@dataclass
class Question:
    model: str
    prompts: Prompts
    params: dict[str, Any]
    columns: AnswerColumns
    answers: StepAnswers
    condition: Condition
    source_columns: Mapping[str, list[str]]  # for a plain run, by source
    reads: Mapping[str, str] | None  # for a named step, the table's column for each name in its prompt
    shows_prompt: bool
    _first_notes: list[str] | None = None

    @cached_property
    def target(self) -> Target:
        """Scoring has an output for each token of the prompt, so its tasks are smaller than labels' are."""
        prompts, share = self.prompts, 0
        if prompts.task == "generate" and GenerateParams.join(self.params).may_take_one_pass:
            share = 4 if "labels" in self.params else 16
        return Target(self.model, prompts.task or "generate", prompts.pool_task, len(prompts.ask) or 1, share)

    def prepare(self, batch: Batch) -> Rows:
        """Their table has only each row's hash, or else why it cannot be sent, if it was to be."""
        if self.reads is None:
            cells, columns = batch.cells, self.source_columns[batch.table["source"][0].as_py()]
        else:
            cells, columns = cells_of(batch.table, self.reads), list(self.reads)
        assert cells
        inputs, params = self.prompts.of(cells, columns), self._own_params(cells, batch.table)
        if self._first_notes is None and self.target.kind == "generate":
            document = self.prompts.misplaced_document(cells)
            self._first_notes = [_MISPLACED.format(f"{{{document}}}")] if document else []
        contents = _contents(inputs, params, cells.unreadable)
        sizes = np.fromiter(map(len, contents), np.int64, len(contents))
        if samples := self._samples(batch.table):
            contents = [b"%b\n%d" % pair for pair in zip(contents, samples, strict=True)]
        is_wanted, errors = self.condition.apply(batch.table)
        errors |= {at: cells.line_prefix(at) + why for at, why in cells.unreadable.items() if is_wanted[at]}
        is_wanted[list(errors)] = False
        by_question = zip(*inputs, strict=True) if self.prompts.ask else [inputs]
        asks = zip(*(zip(prompts, params, strict=True) for prompts in by_question), strict=True)
        return Rows(self.target, self.answers.begun(contents, is_wanted, errors), list(asks), sizes)

    def _samples(self, table: pa.Table) -> list[int] | None:
        column = column_of(self.answers.step, "sample")
        return table[column].to_pylist() if column in self.answers.samples else None

    def _own_params(self, cells: Cells, table: pa.Table) -> list[Any]:
        column = params_column(self.target.kind)
        params = cells.values(column) if find(column, cells.columns) else [None] * len(cells)
        if not (self.answers.step and self.target.kind == "generate"):
            return params
        # Parsed, so that they can be joined with those of a step that shares the task, and with a seed.
        for index, given in enumerate(params):
            try:
                params[index] = None if given is None else GenerateParams.join(given).given()
            except InvalidRequest as error:
                cells.unreadable.setdefault(index, str(error))
                params[index] = None
        for index, sample in enumerate(self._samples(table) or ()):
            own = params[index] or {}
            if (seed := own.get("seed", self.params.get("seed"))) is not None:  # or all would be the same
                params[index] = own | {"seed": seed + sample}
        return [own or None for own in params]

    def are_deterministic(self, rows: Rows) -> Mask:
        """Whether equal rows would get equal answers. With no temperature given, a model may sample."""
        if self.target.kind != "generate":
            return np.ones(len(rows), bool)
        return np.array([self._is_greedy(params) for (_, params), *_ in rows.asks], bool)

    def _is_greedy(self, own: Any) -> bool:
        try:
            params = self.params if own is None else GenerateParams.join(self.params, own).given()
        except InvalidRequest:  # the worker will fail the row, and say why
            return False
        return params.get("temperature") == 0

    def read(self, prompts: list[Any], result: RowsResult) -> dict[str, Any]:
        """The columns of the rows that these prompts are from."""
        inputs, each = prompts[:: self.target.questions], self.target.questions
        shown = [_prompts_shown(prompts, result, each)] if self.shows_prompt else []
        if names := list(self.prompts.ask):
            result = _by_row(result, names, prompts)
        answers = self.columns.read(inputs, result)
        errors = answers.errors | {index: failure.message for index, failure in result.errors.items()}
        truncated = np.zeros(len(inputs), bool)
        truncated[[index for index in result.truncated if index not in result.errors]] = True
        fixed = answers.fixed | {"prompt_tokens": result.prompt_tokens, "truncated": truncated}
        fixed["error"] = list(map(errors.get, range(len(inputs))))
        answer, *details = (fixed[field.name] for field in self.columns.fixed)
        drawn = (answers.typed[field.name] for field in _drawn(self.answers.step, self.columns))
        return dict(zip(self.answers.schema.names, (*shown, answer, *drawn, *details), strict=False))

    def notes(self) -> list[str]:
        notes = [*(self._first_notes or ()), *self.columns.notes()]
        return [f"{self.answers.step}: {note}" if self.answers.step else note for note in notes]


def _contents(inputs: list[Any], params: list[Any], unreadable: dict[int, str]) -> list[bytes]:
    """What each row sends: a line of JSON for its input, then its own parameters if it has any."""

    def encoded(index: int, value: Any) -> bytes:
        try:
            text = orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
            if isinstance(value, (list, dict)) and b"null" in text:  # which is also how orjson writes NaN
                json.dumps(value, allow_nan=False, default=str, skipkeys=True)
        except orjson.JSONEncodeError as error:
            unreadable.setdefault(index, f"the row cannot be written as JSON: {error}")
        except ValueError:
            unreadable.setdefault(index, "the row holds NaN or infinity, which JSON cannot carry")
        else:
            return text
        return b""

    # Adding the line end also copies each text out of orjson's large buffer, which would be slow to hold.
    contents = [encoded(index, input) + b"\n" for index, input in enumerate(inputs)]
    for index, own in enumerate(params):
        if own is not None:
            contents[index] += encoded(index, own)
    return contents


def is_asked(prompt: Any) -> bool:
    return prompt is not None and not (isinstance(prompt, dict) and NOT_ASKED in prompt)


def part_of(result: RowsResult, indices: Sequence[int | None]) -> RowsResult:
    """The result for these of its prompts. None stands for one that was not sent."""
    outputs, truncated = result.outputs or [], set(result.truncated)
    part = {
        "outputs": [None if index is None else outputs[index] for index in indices],
        "prompt_tokens": [0 if index is None else result.prompt_tokens[index] for index in indices],
        "errors": {at: result.errors[index] for at, index in enumerate(indices) if index in result.errors},
        "truncated": [at for at, index in enumerate(indices) if index in truncated],
    }
    return result.model_copy(update=part)


def _by_row(result: RowsResult, names: list[str], prompts: list[Any]) -> RowsResult:
    """With `ask`, a row has the error of its first question that failed, and keeps its other answers."""
    errors: dict[int, Failure] = {}
    for index, prompt in enumerate(prompts):
        row, question = divmod(index, len(names))
        if index in result.errors or not is_asked(prompt):
            failure = result.errors.get(index)
            why = failure.message if failure else f"{NOT_ASKED}, since {prompt[NOT_ASKED]}"
            errors.setdefault(row, Failure(code="invalid_request", message=f"{names[question]}: {why}"))
    by_row = {
        "errors": errors,
        "prompt_tokens": np.reshape(result.prompt_tokens, (-1, len(names))).sum(axis=1).tolist(),
        "truncated": [index // len(names) for index in result.truncated],
    }
    return result.model_copy(update=by_row)


def _prompts_shown(prompts: list[Any], result: RowsResult, each: int) -> pa.Array:
    """As the engine wrote them out, with the chat template, where it has said."""
    choices = ((output or {}).get("choices", [{}])[0] for output in result.outputs or [None] * len(prompts))
    texts = [choice.get("prompt_text") or prompt for choice, prompt in zip(choices, prompts, strict=True)]
    return json_array(list(chunked(texts, each)) if each > 1 else texts)
