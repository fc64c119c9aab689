"""Rows of a table: one model and task for all, and a typed column for the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from stokehold.bulk.columns import answer_columns
from stokehold.bulk.columns.base import AnswerColumns
from stokehold.bulk.options import PARAMS, RunOptions
from stokehold.bulk.read.chunks import Chunk, find
from stokehold.bulk.read.prompts import Prompts
from stokehold.bulk.read.question_order import QuestionOrder
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.work import IDENTITY, ROW_HASH, Rows, Target, json_sizes, row_contents, row_hashes
from stokehold.bulk.write.kept import Kept, free_name
from stokehold_core.celery.messages import check_extra
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult
from stokehold_core.store.records import Registration


class PlainRows:
    def __init__(
        self, options: RunOptions, model: Registration, readers: Sequence[Reader], typed: bool
    ) -> None:
        assert options.task
        self._options = options
        self.target = Target(model.name, options.task, options.pool_task, len(options.ask))
        params = PARAMS[options.task].join(*options.params)
        check_extra(params, model.allow_extra)
        if getattr(params, "stream", None):
            raise InvalidRequest("stream is for single jobs: a run writes whole answers")
        self._answers = answer_columns(options, params.given())
        self._params = self._answers.params(params.given())
        self._own_params = own_params_column(options)
        self._columns = {reader.name: reader.columns for reader in readers}
        columns = list({column for reader in readers for column in reader.columns})
        self._prompts = Prompts(options, columns)
        self._question_order = QuestionOrder(self._prompts)
        for reader in readers:
            if reader.columns:
                self._prompts.check(reader.name, reader.columns)
        self._kept, self._titles = _name_columns(options, self._answers, readers, typed)
        answer, *details = self._answers.fixed
        drawn = [field.with_name(self._titles[field.name]) for field in self._answers.typed]
        self.answer_fields = [answer, *drawn, *details, ROW_HASH]
        self.reads = [*self._prompts.reads, self._own_params, *options.keep]
        self.settings = {"model": model.name, "model's source": model.source, **options.decisive()}
        self.settings |= {f"params.{name}": value for name, value in params.given().items()}
        self.settings |= self._answers.settings
        if self._prompts.system_columns:
            self.settings["system's columns"] = self._prompts.system_columns

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(IDENTITY + self._kept.fields + self.answer_fields)

    def adopt(self, stored: pa.Schema) -> None:
        self._kept.adopt(stored)
        results = {field.name: field for field in self.answer_fields}
        self.answer_fields = [results[name] for name in stored.names if name in results]

    def prepare(self, chunk: Chunk, identity: pa.Table, todo: Sequence[int]) -> Iterator[Rows]:
        inputs = self._prompts.of(chunk, self._columns[identity["source"][0].as_py()])
        chunk.mark_non_finite(inputs)
        if self.target.kind == "generate":
            self._question_order.look_at(replace(chunk, unreadable={}))  # which must fail no row
        sizes, own = json_sizes(inputs, chunk.unreadable), None
        if find(self._own_params, chunk.columns):
            own = chunk.values(self._own_params)
            chunk.mark_non_finite(own)
            sizes += json_sizes(own, chunk.unreadable)
        rows = Rows(self.target, self._kept.beside(identity, chunk), inputs, sizes, own)
        if chunk.unreadable:
            bad = [index for index in todo if index in chunk.unreadable]
            reasons = (chunk.line_prefix(index) + chunk.unreadable[index] for index in bad)
            yield rows.take(bad).refused([Failure(code="invalid_request", message=why) for why in reasons])
            todo = [index for index in todo if index not in chunk.unreadable]
        yield rows if len(todo) == len(rows) else rows.take(todo)

    def pack(self, rows: Rows) -> list[bytes]:
        return row_contents(rows)

    def unpack(self, packed: list[bytes]) -> tuple[list[Any], list[Any] | None]:
        parts = [content.partition(b"\n") for content in packed]
        own = [orjson.loads(params) if params else None for _, _, params in parts]
        has_own = any(params is not None for params in own)
        return [orjson.loads(input) for input, _, _ in parts], own if has_own else None

    def notes(self) -> list[str]:
        return self._question_order.notes() + self._answers.notes()

    def are_deterministic(self, rows: Rows) -> list[bool]:
        """Whether equal rows would get equal answers. With no temperature given, a model may sample."""
        shared = self.target.kind != "generate" or self._params.get("temperature") == 0
        if self.target.kind != "generate" or not rows.own:
            return [shared] * len(rows)
        return [shared if params is None else self._is_greedy(params) for params in rows.own]

    def _is_greedy(self, own_params: Any) -> bool:
        try:
            return GenerateParams.join(self._params, own_params).temperature == 0
        except InvalidRequest:  # the worker will fail the row, and say why
            return False

    def request(self, rows: Rows) -> RowsRequest:
        target = self.target
        return RowsRequest(target.kind, rows.inputs, self._params, rows.own, target.task, self._options.dtype)

    def outputs(self, rows: Rows, result: RowsResult) -> pa.Table:
        answers = self._answers.read(rows.inputs, result)
        errors: list[str | None] = [None] * len(rows)
        truncated = np.zeros(len(rows), bool)
        truncated[result.truncated] = True
        for index, message in answers.errors.items():
            errors[index] = message
        for index, failure in result.errors.items():
            errors[index], truncated[index] = failure.message, False
        account = {"error": errors, "prompt_tokens": result.prompt_tokens, "truncated": truncated}
        drawn = {self._titles[name]: values for name, values in answers.typed.items()}
        hashes = {ROW_HASH.name: row_hashes(row_contents(rows))}
        return self._table(rows, answers.fixed | drawn | account | hashes)

    def failures(self, rows: Rows) -> pa.Table:
        errors = [failure.message for failure in rows.inputs]
        return self._table(rows, {"error": errors, "truncated": [False] * len(rows)})

    def _table(self, rows: Rows, columns: dict[str, Any]) -> pa.Table:
        columns = columns | dict(zip(rows.carried.column_names, rows.carried.columns, strict=True))
        schema = self.schema
        arrays = [
            columns[field.name] if field.name in columns else pa.nulls(len(rows), field.type)
            for field in schema
        ]
        return pa.table(arrays, schema=schema)


def own_params_column(options: RunOptions) -> str:
    return "sampling_params" if options.task == "generate" else "pooling_params"


def _name_columns(
    options: RunOptions, answers: AnswerColumns, readers: Sequence[Reader], typed: bool
) -> tuple[Kept, dict[str, str]]:
    """The kept columns, and the name in the output of each column that is drawn from the answer."""
    taken = [field.name for field in (*IDENTITY, *answers.fixed, ROW_HASH)]
    # Release 0.1 had no `score` or `label` for pool, so a kept column with such a name must keep it.
    reserved = options.keep if options.task == "pool" else ()
    titles: dict[str, str] = {}
    for field in answers.typed:
        titles[field.name] = free_name(field.name, "output_", [*taken, *reserved, *titles.values()])
    return Kept(options.keep, readers, [*taken, *titles.values()], typed), titles
