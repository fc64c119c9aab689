"""The steps that the user asked for, each built on the columns of those before it."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import pyarrow as pa

from stokehold.bulk.batch import ERROR, IDENTITY, CircuitBreaker, Step, column_of
from stokehold.bulk.builder.inputs import Input, words_of
from stokehold.bulk.cells import AUDIO_URL, IMAGE_URL, find, spellings_of
from stokehold.bulk.options import PARAMS, FunctionOptions, ModelOptions
from stokehold.bulk.sending.sender import Sending
from stokehold.bulk.served import Models, Served
from stokehold.bulk.steps.answers import StepAnswers
from stokehold.bulk.steps.carry import Carry
from stokehold.bulk.steps.columns import answer_columns
from stokehold.bulk.steps.condition import Condition
from stokehold.bulk.steps.function import Function, columns_added_by
from stokehold.bulk.steps.keep import Keep
from stokehold.bulk.steps.model.batch_lines import BatchLines
from stokehold.bulk.steps.model.prompts import params_column
from stokehold.bulk.steps.model.question import Question, answer_fields
from stokehold.bulk.steps.model.step import ModelStep
from stokehold.bulk.steps.select import Samples, Unfinished
from stokehold_core.celery.messages import check_extra
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown

_NOT_FOR_LINES = ("params", "chat", "system", "keep", "pool_task", "preview")
# Settings, on which a resumed run must agree.
_ALWAYS_STORED = {"pool_task", "column", "template", "system", "dtype"}
_STORED_IF_USED = {"ask", "when", "samples"}


class Steps:
    def __init__(self, input: Input, models: Models) -> None:
        self._input, self._sink, self._options = input, input.sink, input.options
        self.steps: list[Step] = []
        self.fields: list[pa.Field] = []  # that they add to the output
        self.reads: list[str] = []  # of the input's columns
        self.settings: dict[str, dict[str, Any]] = {}  # by step
        self.samples: dict[str, int] = {}  # by their columns
        self.answers: list[StepAnswers] = []
        self.breakers: list[CircuitBreaker] = []
        self._typed: dict[str, pa.Field] = {}  # the input's columns that SQL and functions get
        self._carry = Carry()  # and those that templates get
        for name, step in input.options.steps.items():
            try:
                if isinstance(step, FunctionOptions):
                    self._add_function(name, step)
                elif input.has_batch_lines:
                    self._add_batch_lines(step, models)
                else:
                    self._add_model(name, step, input.served[name])
            except InvalidRequest as error:
                raise type(error)(f"step {name}: {error}") if name else error from None
        if input.first_step:
            self.steps[:0] = [Keep(self._typed), self._carry]
            self.fields.append(ERROR)
            self.reads = [*self._typed, *self._carry.names]

    def _add_batch_lines(self, step: ModelOptions, models: Models) -> None:
        model = models.get(step.model)
        for name in filter((dict(self._options) | dict(step)).get, _NOT_FOR_LINES):
            raise InvalidRequest(f"{name} does not apply to batch lines, which carry their own requests")
        self.steps.append(lines := BatchLines(models, model, self._sending()))
        for source in self._input.by_source:
            lines.check(source, partial(self._input.source.preview, source, []))
        self.fields += lines.adds
        self.settings[""] = {"model": model and model.name, "task": "batch lines"}

    def _add_function(self, name: str, step: FunctionOptions) -> None:
        known = [column for column in self._known() if column not in (IMAGE_URL, AUDIO_URL)]
        for column in (column for column in step.reads if not find(column, known)):
            raise InvalidRequest(f"reads: {unknown('column', column, known)}")
        reads, condition = self._typed_fields(step.reads or known), self._condition(step.when)
        added = columns_added_by(name, step.function, reads, step.adds)
        answers = self._new_answers(name, [*added, ERROR.with_name(column_of(name, "error"))])
        self.steps.append(Function(step.function, reads, condition, answers, self._new_breaker()))
        self.settings[name] = {"task": "function", "schema": str(added), "reads": list(reads)}
        self.settings[name] |= step.model_dump(include={"version", "when"})

    def _add_model(self, name: str, step: ModelOptions, served: Served) -> None:
        if step.samples:
            self.samples[column := column_of(name, "sample")] = step.samples
            copies = self._options.copies // prod(self.samples.values())
            self.steps += [Samples(column, step.samples), Unfinished(self._sink.missing, copies)]
            self._add_fields([pa.field(column, pa.int64())])
        question, last = self._question(name, step, served), self.steps[-1] if self.steps else None
        if not (isinstance(last, ModelStep) and last.take_on(question)):
            self.steps.append(ModelStep(question, step.dtype, self._sending()))

    def _question(self, name: str, step: ModelOptions, served: Served) -> Question:
        input, model, task, is_preview = self._input, served.model, served.task, bool(self._options.preview)
        if not (model and task):
            raise InvalidRequest("name the model, and the task: generate, embed or pool")
        check_extra(parsed := PARAMS[task].join(*step.params), model.allow_extra)
        if (given := parsed.given()).get("stream"):
            raise InvalidRequest("stream is for single jobs: a run writes whole answers")
        known, earlier = self._known(), self._earlier()
        prompts = input.prompts(name, known, earlier)
        for source, own in ({"the rows": known} if name and input.columns else input.by_source).items():
            prompts.check(source, own, self._options.keep)
        self.reads = [*prompts.reads, params_column(task)]

        forms = step.model_dump(include={"pool_task", "dtype", "labels"})
        is_audio = prompts.media == AUDIO_URL
        columns = answer_columns(
            task, given, schema=step.json_schema, ask=list(step.ask), audio=is_audio, **forms
        )
        self.settings[name] = (
            {"model": model.name, "model's source": model.source, "task": task, "chat": served.is_chat}
            | step.model_dump(include=_ALWAYS_STORED)
            | step.model_dump(include=_STORED_IF_USED, exclude_defaults=True)
            | {f"params.{key}": value for key, value in given.items()}
            | dict(columns.settings)
            | ({"system's columns": prompts.system_columns} if prompts.system_columns else {})
        )
        params = columns.params(given)
        if is_preview and prompts.is_chat and not (is_audio or "labels" in params):  # which refuse it
            params["return_prompt_text"] = True

        reads, condition = None, self._condition(step.when)
        if name:
            late = [key for key in prompts.system_names if not find(key, known)]  # later rows may have them
            found = [*spellings_of(self.reads, known), *late]
            reads = {own: own if own in earlier else self._carry.column_for(own) for own in found}
        # Release 0.1 had no `score` or `label` for pool, so a kept column with such a name must keep it.
        reserved = input.kept if task == "pool" and not name else []
        answers = self._new_answers(name, answer_fields(name, columns, reserved, shows_prompt=is_preview))
        return Question(
            model.name, prompts, params, columns, answers, condition, input.by_source, reads, is_preview
        )

    def _earlier(self) -> list[str]:
        hashes = {answers.hash for answers in self.answers}
        return [field.name for field in self.fields if field.name not in hashes]

    def _known(self) -> list[str]:
        """The columns that the next step may read."""
        return list(dict.fromkeys([*self._earlier(), *self._input.columns]))

    def _condition(self, sql: str | None) -> Condition:
        return Condition(sql, self._typed_fields(words_of(sql)))

    def _typed_fields(self, names: Iterable[str]) -> dict[str, pa.Field]:
        """Each of these names that is a column, with its field in the batches' tables."""
        added, found = {field.name: field for field in self.fields}, spellings_of(names, self._known())
        new = self._input.types([name for name in found if name not in added | self._typed], typed=True)
        self._typed |= {name: pa.field(f"_value.{name}", type) for name, type in new.items()}
        return {name: added.get(name) or self._typed[name] for name in found}

    def _add_fields(self, fields: Iterable[pa.Field]) -> None:
        for field in fields:
            taken = (other.name for other in (*IDENTITY, ERROR, *self.fields))
            if self._input.first_step and find(field.name, taken):
                raise InvalidRequest(f"the output would have two columns called {field.name!r}")
            self.fields.append(field)

    def _new_answers(self, name: str, fields: Sequence[pa.Field]) -> StepAnswers:
        self.answers.append(StepAnswers(name, fields, self._sink, self.samples, self._input.by_source))
        self._add_fields(self.answers[-1].schema)
        return self.answers[-1]

    def _new_breaker(self) -> CircuitBreaker:
        self.breakers.append(CircuitBreaker(self._options.stop_after_failures))
        return self.breakers[-1]

    def _sending(self) -> Sending:
        return Sending(self._options.batch_size, self._new_breaker(), self._sink.check_revision)
