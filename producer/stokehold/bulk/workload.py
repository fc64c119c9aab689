"""Roughly what a run will ask of its model, which decides how a run with no stack up starts it."""

from collections.abc import Mapping
from typing import Any

from stokehold_core.settings.model import Workload

_BYTES_PER_TOKEN = 4
_USUAL_ANSWER_TOKENS = 256
FILE_ROW_BYTES = 8000  # what a document, an image or a recording counts as


def workload(rows: int, prompt_bytes: float, params: Mapping[str, Any], *, chooses: bool) -> Workload:
    """Of `rows` rows with so many bytes each. `chooses` is for labels, which need no answer."""
    each = 0 if chooses else (params.get("max_tokens") or _USUAL_ANSWER_TOKENS) * (params.get("n") or 1)
    return Workload(prompt_tokens=int(rows * prompt_bytes / _BYTES_PER_TOKEN), answer_tokens=rows * each)
