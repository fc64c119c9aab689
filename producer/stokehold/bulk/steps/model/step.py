"""The steps that send their rows to the fleet."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, Literal

import numpy as np
import orjson
import pyarrow as pa

from stokehold.bulk.batch import Batch, Step, with_columns
from stokehold.bulk.row_file import Positions, bounded_spans
from stokehold.bulk.sending.rows import Rows
from stokehold.bulk.sending.sender import Sender
from stokehold.bulk.steps.answers import WAITS
from stokehold.bulk.steps.model.question import Question, is_asked, part_of, row_contents
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult


class ModelStep(Step):
    """One model's questions. Several must not read each other's answers.

    A row's prompts go into one task, side by side, so that one engine computes what they share once.
    """

    def __init__(self, question: Question, sender: Sender, dtype: Literal["float32", "float16"]) -> None:
        self.questions, self.sender, self._dtype = [question], sender, dtype
        self.arrange: Callable[[Iterator[Rows]], Iterator[Rows]] = iter

    def can_ask_too(self, other: Question) -> bool:
        """Whether it prompts the same model, and needs none of the answers of these questions."""
        target, needed = self.questions[0].target, {*(other.reads or {}).values()}
        needed |= {field.name for field in other.condition.fields.values()} if other.condition else set()
        is_free = all(needed.isdisjoint(question.answers.schema.names) for question in self.questions)
        return is_free and other.target[:2] == target[:2] == (target.model, "generate")

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        held = self.questions[0].answers.held(self.sender.check_running)
        return map(Batch, chain(self.sender.answers(self._to_send(batches), self), map(self._finished, held)))

    def _to_send(self, batches: Iterator[Batch]) -> Generator[Rows, None, None]:
        self.sender.waiting = "reading the answers of earlier runs"
        for question in self.questions:
            question.answers.open(self.sender.check_running)
        self.sender.waiting = None
        yield from self.arrange(chain.from_iterable(map(self._prepared, batches)))

    def prompts(self, batch: Batch) -> Iterator[Rows]:
        """To look ahead with. It changes no answer."""
        for part in self._parts(batch):
            rows = self.questions[0].prepare(part)
            yield rows.take(np.flatnonzero(rows.table.column(0).is_valid()).tolist())

    def _parts(self, batch: Batch) -> Iterator[Batch]:
        """Each question has its own copy of a row's text."""
        size = max(1, len(batch) // (self.questions[0].target.questions or len(self.questions)))
        for start in range(0, len(batch), size):
            yield batch if size == len(batch) else batch.take(range(start, min(start + size, len(batch))))

    def _prepared(self, batch: Batch) -> Iterator[Rows]:
        for part in self._parts(batch):
            self.sender.check_running()
            table, asked, found = part.table, [], []
            for question in self.questions:
                asked.append(rows := question.prepare(part))
                table = with_columns(table, rows.table)
                is_same = partial(question.are_deterministic, rows)
                found.append(question.answers.find(table, is_same, may_wait=len(self.questions) == 1))
            sizes = np.sum([q.answers.sizes(at) for q, at in zip(self.questions, found, strict=True)], axis=0)
            for span in bounded_spans(sizes):
                yield from self._sorted_out(
                    table[span], [rows[span] for rows in asked], [at[span] for at in found]
                )

    def _sorted_out(self, table: pa.Table, asked: list[Rows], found: list[Positions]) -> Iterator[Rows]:
        """The rows that are complete with their stored answers, and those to send."""
        must_run = []
        for question, positions in zip(self.questions, found, strict=True):
            known, mask = question.answers.take(table, positions)
            table = with_columns(table, known)
            must_run.append(mask)
        is_sent, waits = np.any(must_run, axis=0), found[0] == WAITS
        rows = (
            replace(asked[0], table=table) if len(asked) == 1 else self._side_by_side(table, asked, must_run)
        )
        if waits.any():
            self.questions[0].answers.hold(table.filter(waits))
        if (is_complete := ~is_sent & ~waits).any():
            yield Rows.complete(self._finished(table.filter(is_complete)))
        if is_sent.any():
            yield rows if is_sent.all() else rows.take(np.flatnonzero(is_sent).tolist())

    def _side_by_side(self, table: pa.Table, asked: list[Rows], must_run: list[Any]) -> Rows:
        """Each row's input and details are lists, with None for a question that it need not be asked."""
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
            places = [
                (row, n) for row, all in enumerate(inputs) for n, one in enumerate(all) if is_asked(one)
            ]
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
            table = question.answers.with_error(table)
            if (
                table[truncated := question.titles.fixed["truncated"]].null_count
                and not question.answers.step
            ):
                table = with_columns(table, pa.table({truncated: table[truncated].fill_null(False)}))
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
