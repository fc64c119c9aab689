"""The files of releases 0.1 and 0.2, where they differ from today's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stokehold.bulk.places import Place

_READERS = ("inscriptis", "mammoth", "pypdfium2", "w3lib")  # whose versions are now in `read_by`


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "answers_version" in checkpoint or "version" not in checkpoint:  # or it is being made, not loaded
        return checkpoint
    settings = {name: value for name, value in checkpoint["settings"].items() if name not in _READERS}
    revisions, adapted = checkpoint.get("revisions", {}), []
    if settings["task"] == "batch lines":  # any line may have named an adapter
        adapted = list(revisions)
    elif not revisions:  # a model at a bucket's URL had none
        revisions = {settings["model"]: "unknown"}
    return dict(checkpoint, answers_version=1, settings=settings, revisions=revisions, adapted=adapted)


def rename_parts(folder: Place) -> None:
    """Their names lacked "train"."""
    for part in folder.children():
        if name := re.fullmatch(r"(part-\d+)\.parquet", part.name):
            (folder / "_SUCCESS").remove()
            part.publish(folder / f"{name[1]}.train.parquet")


def saved_answers(folder: Place) -> Iterator[pa.Table]:
    """An update saved its answers as Parquet."""
    for part in folder.children():
        if part.name.endswith(".parquet"):
            with suppress(pa.ArrowInvalid), part.open() as file:
                yield pq.read_table(file)
