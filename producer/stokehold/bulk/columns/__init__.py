"""The columns that hold a row's answer. Each kind of answer has its own."""

from typing import Any

from stokehold.bulk.columns.asked import AskColumns
from stokehold.bulk.columns.base import AnswerColumns
from stokehold.bulk.columns.generated import LabelColumns, SchemaColumns, TextColumns, TranscriptColumns
from stokehold.bulk.columns.pooled import PoolColumns, VectorColumns
from stokehold.bulk.options import RunOptions


def answer_columns(options: RunOptions, params: dict[str, Any]) -> AnswerColumns:
    if options.task == "embed":
        return VectorColumns(options.dtype)
    if options.task == "pool":
        return PoolColumns(options.pool_task)
    each = _generated(options, list(options.labels) or params.get("labels"))
    return AskColumns(list(options.ask), each) if options.ask else each


def _generated(options: RunOptions, labels: list[str] | None) -> AnswerColumns:
    if options.json_schema is not None:
        return SchemaColumns(options.json_schema)
    if labels:
        return LabelColumns(labels)
    return TranscriptColumns() if options.audio and not options.ask else TextColumns()
