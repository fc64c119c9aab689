"""Which answers of an earlier release were wrong, or lack something.

Corrections that depend on the model alone are not here: they change its revision.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

ANSWERS_VERSION = 2  # raised by a release that corrects answers

EVERY_ROW = pc.scalar(True)
JUDGED_BY = ("truncated", "finish_reason", "choices")  # the columns that the conditions below read


def corrections(version: int, settings: dict[str, Any], *, has_validators: bool) -> dict[str, pc.Expression]:
    """Each fault, with the rows that have it. `has_validators`: the schema is a pydantic model."""
    if version >= ANSWERS_VERSION:
        return {}
    faults = {}
    if settings.get("labels"):
        faults["guessed the probabilities of labels"] = EVERY_ROW
    if settings.get("schema") and (has_validators or _is_composed(settings["schema"])):
        faults["left out what a schema's defaults, parts and validators make of an answer"] = EVERY_ROW
    has_timestamps = (settings.get("params.transcription") or {}).get("timestamps")
    if settings.get("audio") and (has_timestamps or settings.get("template") or settings.get("system")):
        faults["lost words of recordings with a prompt or timestamps"] = EVERY_ROW
    if settings["task"] == "generate" or settings.get("params.truncation_side"):
        faults["cut the template or the special tokens off long rows"] = pc.field("truncated")
    if settings["task"] == "generate" and not settings.get("labels"):
        has_cut = pc.match_substring(pc.field("choices").cast(pa.string()), '"finish_reason":"length"')
        faults["hid that a later sample was cut short"] = has_cut & (pc.field("finish_reason") != "length")
    return {f"an earlier release {fault}": rows for fault, rows in faults.items()}


def _is_composed(schema: dict[str, Any]) -> bool:
    """Whether it has more than one object's properties and their own defaults."""
    parts = [part for part in schema.get("properties", {}).values() if isinstance(part, dict)]
    own_defaults = sum(part.get("default") is not None for part in parts)
    text = json.dumps(schema)
    has_branches = schema.keys() & {"$ref", "anyOf", "oneOf"} or re.search('"(allOf|oneOf|then|else)":', text)
    return bool(has_branches) or len(re.findall('"default": (?!null)', text)) > own_defaults


def needs_no_entities(stored: pa.Schema, read: Callable[[pa.Schema], Iterator[pa.Table]]) -> bool:
    """Release 0.2 had no such column. A model that gave classes or scores would leave it null."""
    tables = read(pa.schema(field for field in stored if field.name in ("label", "score")))
    return any(column.null_count < len(column) for table in tables for column in table.columns)


def files_read_alike(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Release 0.1 stored no hashes. In these files, each row has the same prompt under both checkpoints."""
    names = (was["settings"].keys() | now["settings"].keys()) - {"keep"}
    if any(was["settings"].get(name) != now["settings"].get(name) for name in names):
        return []
    return [name for name, fingerprint in was["files"].items() if now["files"].get(name) == fingerprint]
