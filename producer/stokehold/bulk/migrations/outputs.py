"""The outputs of releases 0.1 and 0.2: where their files differ from today's, and which answers were wrong.

Corrections that depend on the model alone are not here: they change its revision.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stokehold.bulk.batch import ROW_HASH
from stokehold.bulk.places import Location

if TYPE_CHECKING:
    from stokehold.bulk.sinks.checkpoint import Origin

ANSWERS_VERSION = 2  # raised by a release that corrects answers
JUDGED_BY = ("truncated", "finish_reason", "choices")  # the columns that `faults_of_rows` reads

_READERS = ("inscriptis", "mammoth", "pypdfium2", "w3lib")  # whose versions are now in `read_by`


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "answers_version" in checkpoint:
        return checkpoint
    settings = {name: value for name, value in checkpoint["settings"].items() if name not in _READERS}
    has_lines = settings["task"] == "batch lines"  # any of which may have named an adapter
    new = {"answers_version": 1, "settings": settings, "is_adapted": has_lines or "params.lora" in settings}
    if not (has_lines or checkpoint.get("revisions")):  # a model at a bucket's URL had none
        new["revisions"] = {settings["model"]: "unknown"}
    return checkpoint | new


def rename_parts(folder: Location) -> None:
    """Their names lacked "train"."""
    for part in folder.children():
        if name := re.fullmatch(r"(part-\d+)\.parquet", part.name):
            (folder / "_SUCCESS").remove()
            part.publish(folder / f"{name[1]}.train.parquet")


def saved_answers(folder: Location) -> Iterator[pa.Table]:
    """An update saved its answers as Parquet."""
    for part in folder.children():
        if part.name.endswith(".parquet"):
            with suppress(pa.ArrowInvalid), part.open() as file:
                yield pq.read_table(file)


def fault_of_every_row(earlier: "Origin", new: "Origin") -> str | None:
    settings = earlier.settings if earlier.answers_version < ANSWERS_VERSION else {}
    if settings.get("labels"):
        return "an earlier release guessed the probabilities of labels"
    if settings.get("schema") and (new.has_validators or _is_composed(settings["schema"])):
        return "an earlier release left out what a schema's defaults, parts and validators make of an answer"
    has_timestamps = (settings.get("params.transcription") or {}).get("timestamps")
    if settings.get("audio") and (has_timestamps or settings.get("template") or settings.get("system")):
        return "an earlier release lost words of recordings with a prompt or timestamps"
    return None


def faults_of_rows(earlier: "Origin", table: pa.Table) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Each fault, with which of the table's rows have it."""
    settings = earlier.settings if earlier.answers_version < ANSWERS_VERSION else {}
    if settings.get("task") == "generate" or settings.get("params.truncation_side"):
        yield "an earlier release cut the template or the special tokens off long rows", table["truncated"]
    if settings.get("task") == "generate":
        has_cut = pc.match_substring(table["choices"].cast(pa.string()), '"finish_reason":"length"')
        is_hidden = pc.and_(has_cut, pc.not_equal(table["finish_reason"], "length"))
        yield "an earlier release hid that a later sample was cut short", is_hidden


def _is_composed(schema: dict[str, Any]) -> bool:
    """Whether it has more than one object's properties and their own defaults."""
    parts = [part for part in schema.get("properties", {}).values() if isinstance(part, dict)]
    own_defaults = sum(part.get("default") is not None for part in parts)
    text = json.dumps(schema)
    has_branches = schema.keys() & {"$ref", "anyOf", "oneOf"} or re.search('"(allOf|oneOf|then|else)":', text)
    return bool(has_branches) or len(re.findall('"default": (?!null)', text)) > own_defaults


def answer_columns(
    earlier: "Origin", new: "Origin", stored: pa.Schema, read: Callable[[pa.Schema], Iterator[pa.Table]]
) -> set[str]:
    """Of a pool run's output. Release 0.2 had no `entities`, which classes or scores leave null."""
    # A stored `label` or `score` may have been a kept column.
    names = set(stored.names) - (set(earlier.settings["keep"]) - set(new.settings["keep"]))
    tables = read(pa.schema(field for field in stored if field.name in {"label", "score"} & names))
    has_others = any(column.null_count < len(column) for table in tables for column in table.columns)
    return names | {"entities"} if has_others else names


def unhashed_files(earlier: "Origin", new: "Origin", stored: pa.Schema) -> list[str]:
    """Release 0.1 stored no hashes. In these files, each row has the same prompt in both runs."""
    names = (earlier.settings.keys() | new.settings.keys()) - {"keep"}
    is_alike = all(earlier.settings.get(name) == new.settings.get(name) for name in names)
    if not stored or ROW_HASH.name in stored.names or earlier.steps or new.misreading or not is_alike:
        return []
    return [name for name, fingerprint in earlier.files.items() if new.files.get(name) == fingerprint]
