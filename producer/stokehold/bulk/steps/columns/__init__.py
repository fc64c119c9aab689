"""The columns that hold a row's answer. Each kind of answer has its own."""

from collections.abc import Sequence
from typing import Any

from stokehold.bulk.steps.columns.asked import AskColumns
from stokehold.bulk.steps.columns.base import AnswerColumns
from stokehold.bulk.steps.columns.generated import LabelColumns, SchemaColumns, TextColumns, TranscriptColumns
from stokehold.bulk.steps.columns.pooled import PoolColumns, VectorColumns
from stokehold_core.jobs.requests import Kind, PoolTask


def answer_columns(
    task: Kind,
    params: dict[str, Any],
    *,
    pool_task: PoolTask | None = None,
    dtype: str = "float32",
    labels: Sequence[str] = (),
    schema: Any = None,
    ask: Sequence[str] = (),
    audio: bool = False,
) -> AnswerColumns:
    if task == "embed":
        return VectorColumns(dtype)
    if task == "pool":
        return PoolColumns(pool_task)
    each: AnswerColumns = TranscriptColumns() if audio and not ask else TextColumns()
    if schema is not None:
        each = SchemaColumns(schema)
    elif labels := labels or params.get("labels") or ():
        each = LabelColumns(list(labels))
    return AskColumns(ask, each) if ask else each
