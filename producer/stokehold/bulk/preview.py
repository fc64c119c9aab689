"""What a sample of a run says of the whole."""

import json
import math
import time

from stokehold.bulk.builder import Pipeline
from stokehold.bulk.column_types import JSON
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.summary import Preview, RunSummary


def preview_of(pipeline: Pipeline, sink: TableSink, summary: RunSummary, rows: int) -> Preview:
    """`rows` are the whole output's. Rows in the slots that the sample left free may add no time at all."""
    table = sink.table().drop_columns([answers.hash for answers in pipeline.asking.answers])
    sample, scale = table.to_pylist(), rows / max(1, len(table))
    for name in (field.name for field in table.schema if field.type == JSON):
        for row in sample:
            row[name] = row[name] and json.loads(row[name])
    seconds = time.monotonic() - (pipeline.asking.senders[0].began or time.monotonic())
    slots = max(1, min(served.slots for served in pipeline.served.values()))
    return Preview(
        sample=sample,
        rows=rows,
        prompt_tokens=round(summary.prompt_tokens * scale),
        completion_tokens=round(summary.completion_tokens * scale),
        seconds=(seconds * min(scale, math.ceil(rows / slots)), seconds * scale),
    )
