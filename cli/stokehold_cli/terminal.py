"""What the commands print, with control codes escaped. Remarks go to stderr, by `logs.note`."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from stokehold_core.jobs.errors import InvalidRequest, StokeholdError
from stokehold_core.logs import inert, note


def show(text: str, end: str = "\n") -> None:
    print(inert(text), end=end, flush=True)


def show_json(value: Any) -> None:
    """One line of ASCII. Models become their fields."""
    print(json.dumps(value, default=lambda model: model.model_dump(mode="json")), flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, one line for each row and nothing cut off, so that grep and awk work on it."""
    lines = [[inert(" ".join(str(cell).split())) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def duration(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s"


def without_login(url: str) -> str:
    """A Redis URL that is safe to show. Its query can hold a password too."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


def confirm(question: str, *, otherwise: str) -> None:
    """Returns only if the answer is yes."""
    print(f"{inert(question)} [y/N]: ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        note("")
        raise InvalidRequest(f"{otherwise}, since nobody answered; --yes does not ask")
    if answer.strip().lower() not in ("y", "yes"):
        raise StokeholdError(otherwise)
