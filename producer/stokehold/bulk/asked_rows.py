"""Rows that are each asked several questions. A row's input is the list of its prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from stokehold.bulk.plain_rows import PlainRows
from stokehold.bulk.read.chunks import Chunk
from stokehold.bulk.read.prompts import NOT_ASKED
from stokehold.bulk.work import Rows
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult


class AskedRows(PlainRows):
    """A row's prompts go into one task, side by side, so one engine computes what they share once."""

    def prepare(self, chunk: Chunk, identity: pa.Table, todo: Sequence[int]) -> Iterator[Rows]:
        """In parts, since each question has its own copy of a row's text."""
        step, wanted = max(1, len(chunk) // self.target.questions), np.asarray(todo)
        for start in range(0, len(chunk), step):
            if some := (wanted[(wanted >= start) & (wanted < start + step)] - start).tolist():
                yield from super().prepare(chunk.part(start, step), identity.slice(start, step), some)

    def request(self, rows: Rows) -> RowsRequest:
        prompts = _prompts(rows)
        sent = _places_of_sent(prompts)
        own = rows.own and [rows.own[place // self.target.questions] for place in sent]
        return super().request(replace(rows, inputs=[prompts[place] for place in sent], own=own))

    def outputs(self, rows: Rows, result: RowsResult) -> pa.Table:
        """A row has the error of its first question that failed, and keeps its other answers."""
        names, result = list(self._options.ask), _for_every_question(result, _prompts(rows))
        errors: dict[int, Failure] = {}
        for index, failure in sorted(result.errors.items()):
            row, question = divmod(index, len(names))
            errors.setdefault(
                row, Failure(code=failure.code, message=f"{names[question]}: {failure.message}")
            )
        by_row = {
            "errors": errors,
            "prompt_tokens": np.reshape(result.prompt_tokens, (len(rows), -1)).sum(axis=1).tolist(),
            "truncated": [index // len(names) for index in result.truncated],
        }
        return super().outputs(rows, result.model_copy(update=by_row))


def _prompts(rows: Rows) -> list[Any]:
    return [prompt for row in rows.inputs for prompt in row]


def _places_of_sent(prompts: list[Any]) -> list[int]:
    return [place for place, prompt in enumerate(prompts) if not isinstance(prompt, dict)]


def _for_every_question(result: RowsResult, prompts: list[Any]) -> RowsResult:
    """With a failure in the place of each question that could not be asked."""
    sent, outputs, tokens = _places_of_sent(prompts), list(result.outputs or ()), list(result.prompt_tokens)
    errors = {sent[index]: failure for index, failure in result.errors.items()}
    for place, prompt in enumerate(prompts):
        if isinstance(prompt, dict):
            errors[place] = Failure(code="invalid_request", message=f"{NOT_ASKED}, since {prompt[NOT_ASKED]}")
            outputs.insert(place, None)
            tokens.insert(place, 0)
    truncated = [sent[index] for index in result.truncated]
    return result.model_copy(
        update={"outputs": outputs, "errors": errors, "prompt_tokens": tokens, "truncated": truncated}
    )
