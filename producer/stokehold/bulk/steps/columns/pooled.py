"""The answers of embed and pool."""

from typing import Any

import numpy as np
import pyarrow as pa

from stokehold.bulk.column_types import JSON, json_array
from stokehold.bulk.steps.columns.base import ACCOUNT, AnswerColumns, Answers, columns_of
from stokehold_core.jobs.requests import PoolTask
from stokehold_core.jobs.results import RowsResult

DOCUMENTS = ("documents", "document", "text_2")  # the names of a pair's second half

_ENTITY = pa.struct(
    {"label": pa.string(), "text": pa.string(), "start": pa.int32(), "end": pa.int32(), "score": pa.float64()}
)
_FILLED_BY = {
    pa.field("score", pa.float64()): ("score", "rerank"),
    pa.field("label", pa.string()): ("classify",),
    pa.field("probs", pa.list_(pa.float64())): ("classify",),
    pa.field("entities", pa.list_(_ENTITY)): ("token_classify",),
}


class VectorColumns(AnswerColumns):
    def __init__(self, dtype: str) -> None:
        # Not of a fixed size: rows may have their own `dimensions`, and many readers cannot take a null one.
        self._type = pa.list_(pa.field("element", pa.type_for_alias(dtype), nullable=False))
        self.fixed = [pa.field("embedding", self._type), *ACCOUNT]

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        matrix, failed = result.vectors, np.zeros(len(inputs), bool)
        failed[list(result.errors)] = True
        widths = np.where(failed, 0, matrix.shape[1] if result.widths is None else result.widths)
        is_full = (widths == matrix.shape[1]).all()
        values = matrix.reshape(-1) if is_full else matrix[np.arange(matrix.shape[1]) < widths[:, None]]
        offsets = np.concatenate([[0], np.cumsum(widths)]).astype(np.int32)
        mask = pa.array(failed) if failed.any() else None
        return Answers({"embedding": pa.ListArray.from_arrays(offsets, values, self._type, mask=mask)})


class PoolColumns(AnswerColumns):
    """With no task, the model chooses, so there are columns for a score, a class and entities."""

    def __init__(self, task: PoolTask | None) -> None:
        self.fixed = [pa.field("data", JSON), *ACCOUNT]
        self.typed = [field for field, tasks in _FILLED_BY.items() if task is None or task in tasks]

    def read(self, inputs: list[Any], result: RowsResult) -> Answers:
        outputs = result.outputs or []
        data = [output and _unwrapped(output, input) for output, input in zip(outputs, inputs, strict=True)]
        return Answers({"data": json_array(data)}, columns_of(list(map(_typed_values, outputs)), self.typed))


def _unwrapped(output: dict[str, Any], input: Any) -> Any:
    """A row with one text has one result, not a list of one."""
    if output["task"] in ("plugin", "rerank"):
        return output["data"]
    texts = next(filter(None, map(input.get, DOCUMENTS))) if isinstance(input, dict) else input
    return output["data"][0] if isinstance(texts, str) or isinstance(texts[0], int) else output["data"]


def _typed_values(output: dict[str, Any] | None) -> dict[str, Any]:
    """Only a row with one text or document has a single score, label or list of entities."""
    if output and len(output.get("entities") or ()) == 1:
        return {"entities": output["entities"][0]}
    if not output or output["task"] not in ("score", "rerank", "classify") or len(output["data"]) != 1:
        return {}
    [item] = output["data"]
    return {"score": item} if output["task"] == "score" else dict(item)
