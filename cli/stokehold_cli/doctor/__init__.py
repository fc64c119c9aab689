"""`stokehold doctor`: finds what would stop a fleet, with no model loaded and nothing started."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]  # a problem stops the fleet, or loses its jobs
    subject: str
    text: str  # with what to change, unless it is "ok"
