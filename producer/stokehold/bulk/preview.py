"""What a sample of a run says of the whole."""

import math

import orjson
import pyarrow as pa

from stokehold.bulk.column_types import JSON
from stokehold.bulk.summary import Preview, RunSummary


def preview_of(sample: pa.Table, summary: RunSummary, rows: int, seconds: float, slots: int) -> Preview:
    """`rows` are the whole output's. A sample that left slots free says only that they may add no time."""
    shown = sample.select([name for name in sample.column_names if not name.endswith("_hash")])
    json_columns = {field.name for field in shown.schema if field.type == JSON}
    scale = rows / max(1, len(sample))
    return Preview(
        sample=[
            {name: orjson.loads(v) if name in json_columns and v else v for name, v in row.items()}
            for row in shown.to_pylist()
        ],
        rows=rows,
        prompt_tokens=round(summary.prompt_tokens * scale),
        completion_tokens=round(summary.completion_tokens * scale),
        seconds=(seconds * min(scale, math.ceil(rows / max(1, slots))), seconds * scale),
    )
