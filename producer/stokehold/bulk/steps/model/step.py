"""The step that asks one model its questions, unless their answers are stored."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, count, cycle
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from more_itertools import flatten, sliced

from stokehold.bulk.batch import Batch, with_columns
from stokehold.bulk.sending.rows import Rows
from stokehold.bulk.sending.sender import Sender, Sending
from stokehold.bulk.steps.answers import WAITS, with_stored_answers
from stokehold.bulk.steps.model.question import Question, is_asked, part_of
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult


class ModelStep(Sender):
    """A row's prompts go into one task, side by side, so that one engine computes what they share once."""

    def __init__(self, question: Question, dtype: Literal["float32", "float16"], sending: Sending) -> None:
        super().__init__(sending)
        self.questions, self._first, self._target, self._dtype = [question], question, question.target, dtype

    def take_on(self, other: Question) -> bool:
        """It asks that too, if it prompts the same model, and needs none of the answers of this step."""
        target, needed = self._target, {*(other.reads or {}).values()}
        needed |= {field.name for field in other.condition.fields.values()}
        is_free = all(needed.isdisjoint(question.answers.schema.names) for question in self.questions)
        if not (is_free and other.target[:2] == target[:2] == (target.model, "generate")):
            return False
        self.questions.append(other)
        share = min(target.one_pass_share, other.target.one_pass_share)
        self._target = target._replace(questions=len(self.questions), one_pass_share=share)
        return True

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        held = map(self._finished, self._first.answers.held(self.check_running))
        return chain(super().apply(batches), map(Batch, held))

    def to_send(self, batches: Iterator[Batch]) -> Iterator[Rows]:
        self.is_opening = True
        for question in self.questions:
            question.answers.open(self.check_running)
        self.is_opening = False
        for batch in flatten(map(self._parts, batches)):
            yield from self._unanswered(batch)

    def prompts(self, batch: Batch) -> Iterator[Rows]:
        for rows in map(self._first.prepare, self._parts(batch)):
            yield rows.take(np.flatnonzero(rows.table[self._first.answers.hash].is_valid()))

    def _parts(self, batch: Batch) -> Iterator[Batch]:
        """Each question has its own copy of a row's text."""
        self.check_running()
        size = max(1, len(batch) // self._target.questions)
        return map(batch.take, sliced(range(len(batch)), size)) if size < len(batch) else iter([batch])

    def _unanswered(self, batch: Batch) -> Iterator[Rows]:
        table, each, found = batch.table, [], []
        for question in self.questions:
            each.append(rows := question.prepare(batch))
            table = with_columns(table, rows.table)
            may_share = partial(question.are_deterministic, rows)
            found.append(question.answers.find(table, may_share, may_wait=len(self.questions) == 1))
        for span, part, must_run in with_stored_answers(table, [q.answers for q in self.questions], found):
            is_sent, waits = np.any(must_run, axis=0), found[0][span] == WAITS
            if waits.any():
                self._first.answers.hold(part.filter(waits))
            if (is_complete := ~is_sent & ~waits).any():
                self.pass_on(self._finished(part.filter(is_complete)))
            if is_sent.any():
                sizes = np.sum([rows.sizes[span] for rows in each], axis=0)
                rows = Rows(self._target, part, _side_by_side([r.asks[span] for r in each], must_run), sizes)
                yield rows if is_sent.all() else rows.take(np.flatnonzero(is_sent))

    def request(self, rows: Rows) -> RowsRequest:
        asks, params, target = list(flatten(rows.asks)), self._first.params, rows.target
        if len(self.questions) > 1:
            each = zip(cycle(self.questions), asks)
            asks, params = [(prompt, question.params | (own or {})) for question, (prompt, own) in each], {}
        if target.questions > 1:
            asks = [(prompt, own) for prompt, own in asks if is_asked(prompt)]
        inputs, own = map(list, zip(*asks, strict=True))
        row_params = own if own.count(None) < len(own) else None
        return RowsRequest(target.kind, inputs, params, row_params, target.task, self._dtype)

    def answered(self, rows: Rows, result: RowsResult) -> pa.Table:
        table, prompts = rows.table, [prompt for prompt, _ in flatten(rows.asks)]
        if rows.target.questions > 1:
            sent = count()
            result = part_of(result, [next(sent) if is_asked(prompt) else None for prompt in prompts])
        if (each := len(self.questions)) == 1:
            columns = self._first.read(prompts, result)
            return self._finished(self._first.answers.fill(table, range(len(rows)), columns))
        for number, question in enumerate(self.questions):
            if places := [at for at in range(number, len(prompts), each) if is_asked(prompts[at])]:
                columns = question.read([prompts[at] for at in places], part_of(result, places))
                table = question.answers.fill(table, [at // each for at in places], columns)
        return self._finished(table)

    def failed(self, row: Rows, failure: Failure) -> pa.Table:
        table = row.table
        for question, (prompt, _) in zip(self.questions, row.asks[0], strict=False):
            if prompt is not None:
                table = question.answers.fill(table, [0], {question.answers.error: [failure.message]})
        return self._finished(table)

    def _finished(self, table: pa.Table) -> pa.Table:
        for question in self.questions:
            table = question.answers.finished(table)
        return table

    def notes(self) -> list[str]:
        return [note for question in self.questions for note in question.notes()]


def _side_by_side(by_question: list[list[Any]], must_run: list[Any]) -> list[Any]:
    """What each row asks. A question that need not be run keeps its place, with no prompt."""
    if len(by_question) == 1:
        return by_question[0]
    rows = zip(zip(*by_question, strict=True), np.transpose(must_run).tolist(), strict=True)
    return [[ask if runs else (None, None) for [ask], runs in zip(*row, strict=True)] for row in rows]
