"""The steps that send their rows to the fleet."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, Literal

import numpy as np
import orjson
import pyarrow as pa
from more_itertools import sliced

from stokehold.bulk.batch import Batch, Step, with_columns
from stokehold.bulk.sending.rows import Rows
from stokehold.bulk.sending.sender import Sender
from stokehold.bulk.steps.answers import WAITS, with_stored_answers
from stokehold.bulk.steps.model.question import Question, is_asked, part_of, row_contents
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult


class ModelStep(Step):
    """One model's questions. Several must not read each other's answers.

    A row's prompts go into one task, side by side, so that one engine computes what they share once.
    """

    def __init__(self, question: Question, sender: Sender, dtype: Literal["float32", "float16"]) -> None:
        self.questions, self.sender, self._dtype = [question], sender, dtype

    def can_ask_too(self, other: Question) -> bool:
        """Whether it prompts the same model, and needs none of the answers of these questions."""
        target, needed = self.questions[0].target, {*(other.reads or {}).values()}
        needed |= {field.name for field in other.condition.fields.values()}
        is_free = all(needed.isdisjoint(question.answers.schema.names) for question in self.questions)
        return is_free and other.target[:2] == target[:2] == (target.model, "generate")

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        held = self.questions[0].answers.held(self.sender.check_running)
        return map(Batch, chain(self.sender.answers(self._to_send(batches), self), map(self._finished, held)))

    def _to_send(self, batches: Iterator[Batch]) -> Iterator[Rows]:
        self.sender.waiting = "reading the answers of earlier runs"
        for question in self.questions:
            question.answers.open(self.sender.check_running)
        self.sender.waiting = None
        for batch in batches:
            yield from chain.from_iterable(map(self._prepared, self._parts(batch)))

    def prompts(self, batch: Batch) -> Iterator[Rows]:
        """To look ahead with. It changes no answer."""
        for rows in map(self.questions[0].prepare, self._parts(batch)):
            yield rows.take(np.flatnonzero(rows.table[self.questions[0].answers.hash].is_valid()).tolist())

    def _parts(self, batch: Batch) -> Iterator[Batch]:
        """Each question has its own copy of a row's text."""
        size = max(1, len(batch) // (self.questions[0].target.questions or len(self.questions)))
        return map(batch.take, sliced(range(len(batch)), size)) if size < len(batch) else iter([batch])

    def _prepared(self, batch: Batch) -> Iterator[Rows]:
        """The rows that are complete with their stored answers, and those to send."""
        self.sender.check_running()
        table, asked, found = batch.table, [], []
        for question in self.questions:
            asked.append(rows := question.prepare(batch))
            table = with_columns(table, rows.table)
            may_share = partial(question.are_deterministic, rows)
            found.append(question.answers.find(table, may_share, may_wait=len(self.questions) == 1))
        all_answers = [question.answers for question in self.questions]
        for span, part, must_run in with_stored_answers(table, all_answers, found):
            is_sent, waits = np.any(must_run, axis=0), found[0][span] == WAITS
            if waits.any():
                all_answers[0].hold(part.filter(waits))
            if (is_complete := ~is_sent & ~waits).any():
                yield Rows.complete(self._finished(part.filter(is_complete)))
            if is_sent.any():
                rows = self._side_by_side(part, [rows[span] for rows in asked], must_run)
                yield rows if is_sent.all() else rows.take(np.flatnonzero(is_sent).tolist())

    def _side_by_side(self, table: pa.Table, asked: list[Rows], must_run: list[Any]) -> Rows:
        """With several, a row's input and details are lists, with None for a question that is not asked."""
        if len(asked) == 1:
            return replace(asked[0], table=table)
        inputs = [
            [prompt if runs else None for prompt, runs in zip(rows.inputs, mask, strict=True)]
            for rows, mask in zip(asked, must_run, strict=True)
        ]
        params = [rows.details or [None] * len(table) for rows in asked]
        share = min(question.target.one_pass_share for question in self.questions)
        target = self.questions[0].target._replace(questions=len(asked), one_pass_share=share)
        sizes = np.sum([rows.sizes for rows in asked], axis=0)
        return Rows(target, table, list(zip(*inputs, strict=True)), sizes, list(zip(*params, strict=True)))

    def request(self, rows: Rows) -> RowsRequest:
        first, target = self.questions[0], rows.target
        assert target
        inputs, own, params = rows.inputs, rows.details, first.params
        if target.questions:
            places = [(row, n) for row in range(len(rows)) for n in range(target.questions)]
            places = [(row, n) for row, n in places if is_asked(inputs[row][n])]
            inputs = [inputs[row][number] for row, number in places]
            if own and len(self.questions) > 1:
                params, own = {}, [self.questions[n].params | (own[row][n] or {}) for row, n in places]
            elif own:
                own = [own[row] for row, _ in places]
        return RowsRequest(target.kind, inputs, params, own, target.task, self._dtype)

    def answered(self, rows: Rows, result: RowsResult) -> pa.Table:
        first, table = self.questions[0], rows.table
        if result.revision:
            is_adapted = "+" in result.revision and names_an_adapter(self.request(rows))
            first.answers.store.check_revision(result.model, result.revision, is_adapted=is_adapted)
        places: list[int | None] = []  # of each question of each row, in the result
        if rows.target and rows.target.questions:
            sent = count()
            places = [next(sent) if is_asked(prompt) else None for row in rows.inputs for prompt in row]
        if len(self.questions) == 1:
            columns = first.read(rows.inputs, part_of(result, places) if places else result)
            return self._finished(first.answers.fill(table, range(len(rows)), columns))
        for number, question in enumerate(self.questions):
            own = places[number :: len(self.questions)]
            if asked := [row for row, place in enumerate(own) if place is not None]:
                inputs = [rows.inputs[row][number] for row in asked]
                columns = question.read(inputs, part_of(result, [own[row] for row in asked]))
                table = question.answers.fill(table, asked, columns)
        return self._finished(table)

    def failed(self, rows: Rows, failure: Failure) -> pa.Table:
        table = rows.table
        for number, question in enumerate(self.questions):
            if len(self.questions) == 1 or is_asked(rows.inputs[0][number]):
                table = question.answers.fill(table, [0], {question.answers.error: [failure.message]})
        return self._finished(table)

    def _finished(self, table: pa.Table) -> pa.Table:
        for question in self.questions:
            table = question.answers.finished(table)
        return table

    def pack(self, rows: Rows) -> list[bytes]:
        return row_contents(rows.inputs, rows.details, {})

    def unpack(self, packed: bytes) -> tuple[Any, Any]:
        input, _, params = packed.partition(b"\n")
        return orjson.loads(input), orjson.loads(params) if params else None

    def notes(self) -> list[str]:
        return [note for question in self.questions for note in question.notes()]


def names_an_adapter(request: RowsRequest) -> bool:
    """A row's own parameters may still be JSON text."""
    given = [request.params, *(request.row_params or ())]
    return any(isinstance(params, dict | str) and "lora" in params for params in given)
