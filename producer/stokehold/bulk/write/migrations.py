"""Which rows of an earlier release's output still stand.

A row stands if it would be sent as it was, and no release since has corrected its answer. Corrections that
depend on the model alone are not here: they change its revision.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stokehold.bulk.options import RunOptions
from stokehold.bulk.work import IDENTITY, ROW_HASH, Layout, Rows, row_contents, row_hashes
from stokehold.bulk.write.checkpoint import ANSWERS_VERSION, Origin
from stokehold.bulk.write.jsonl_sink import JsonlSink
from stokehold.bulk.write.parquet_sink import ParquetSink
from stokehold.bulk.write.tally import NumberByRow

Choice = Callable[[pa.Table], NDArray[np.bool_]]  # of stored rows, by their columns in CHOSEN_BY

CHOSEN_BY = ("error", "truncated", "finish_reason", "choices")


def corrections(earlier: Origin, options: RunOptions) -> dict[str, Choice]:
    """What was wrong, with the rows that it was wrong in."""
    if earlier.answers_version >= ANSWERS_VERSION:
        return {}
    settings, found = earlier.settings, dict[str, Choice]()
    if settings.get("labels"):
        found["guessed the probabilities of labels"] = every_row
    if settings.get("schema") and (isinstance(options.json_schema, type) or _is_composed(settings["schema"])):
        found["left out what a schema's defaults, parts and validators make of an answer"] = every_row
    has_timestamps = (settings.get("params.transcription") or {}).get("timestamps")
    if settings.get("audio") and (has_timestamps or settings.get("template") or settings.get("system")):
        found["lost words of recordings with a prompt or timestamps"] = every_row
    if settings["task"] == "generate" or settings.get("params.truncation_side"):
        found["cut the template or the special tokens off long rows"] = _truncated
    if settings["task"] == "generate":
        found["hid that a later sample was cut short"] = _with_a_hidden_cut
    return found


def correction_in(
    sink: JsonlSink | ParquetSink, layout: Layout, earlier: Origin, options: RunOptions
) -> str | None:
    columns = pa.schema(field for field in layout.schema if field.name in CHOSEN_BY)
    for fault, choose in corrections(earlier, options).items():
        if choose is every_row or any(choose(table).any() for table in sink.read(columns)):
            return f"the release that began it {fault}"
    return None


def every_row(table: pa.Table) -> NDArray[np.bool_]:
    return np.ones(len(table), bool)


def _truncated(table: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(table["truncated"].fill_null(False))


def _with_a_hidden_cut(table: pa.Table) -> NDArray[np.bool_]:
    if "choices" not in table.column_names:
        return ~every_row(table)
    has_cut = pc.match_substring(table["choices"].cast(pa.string()), '"finish_reason":"length"')
    return np.asarray(pc.and_(has_cut, pc.not_equal(table["finish_reason"], "length")).fill_null(False))


def _is_composed(schema: dict[str, Any]) -> bool:
    """Whether it has more than one object's properties and their own defaults."""
    parts = [part for part in schema.get("properties", {}).values() if isinstance(part, dict)]
    own_defaults = sum(part.get("default") is not None for part in parts)
    text = json.dumps(schema)
    has_branches = schema.keys() & {"$ref", "anyOf", "oneOf"} or re.search('"(allOf|oneOf|then|else)":', text)
    return bool(has_branches) or len(re.findall('"default": (?!null)', text)) > own_defaults


def misread_row(sink: JsonlSink | ParquetSink, layout: Layout, read: Iterator[Rows]) -> str | None:
    """Compares what each answered row sent, and its kept values, with what the input gives today.

    Release 0.1 stored no hashes, so `read/first_release.py` compares its rules instead.
    """
    if ROW_HASH not in layout.schema or (first := next(read, None)) is None:
        return None
    digests = NumberByRow()
    for table in sink.read(pa.schema([*first.carried.schema, ROW_HASH, layout.schema.field("error")])):
        for source, row, digest in _digests(table.filter(table["error"].is_null()).drop_columns("error")):
            digests.set(source, row, digest)
    left = sum(1 for _ in digests)
    for rows in chain([first], read):
        hashes = row_hashes(row_contents(rows)) if rows.target else pa.nulls(len(rows))
        for source, row, digest in _digests(rows.carried.append_column(ROW_HASH.name, hashes)):
            if (was := digests.get(source, row)) not in (0, digest):
                return f"row {row} of {source or 'the input'} is not what it was when it was answered"
            left -= bool(was)
        if not left:
            break
    return None


def _digests(table: pa.Table) -> Iterator[tuple[str, int, int]]:
    sources, rows = (table[field.name].to_pylist() for field in IDENTITY)
    # As text, since Python has no time with nanoseconds.
    columns = [
        (column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist()
        for column in table.columns[len(IDENTITY) :]
    ]
    digests = (xxh3_64_intdigest(ascii(values).encode()) | 1 for values in zip(*columns, strict=True))
    return zip(sources, rows, digests, strict=True)
