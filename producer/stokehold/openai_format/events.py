"""Streamed replies, as server-sent events."""

from abc import ABC, abstractmethod
from typing import Any

from stokehold_core.json_codec import json_line

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"


def event(data: object, name: str = "", id: str = "") -> bytes:
    fields = (name and f"event: {name}\n") + (id and f"id: {id}\n")
    return b"%bdata: %b\n\n" % (fields.encode(), json_line(data))


class Encoder(ABC):
    """Writes one API's stream. Each job's deltas are followed by its result."""

    def begin(self, job_id: str) -> bytes:
        return b""

    @abstractmethod
    def deltas(self, deltas: list[Json]) -> bytes: ...

    @abstractmethod
    def result(self, result: Json) -> bytes: ...

    def error(self, status: int, body: Json) -> bytes:
        """`body` is the error in OpenAI's shape."""
        return event(body) + DONE


class NamedEvents(Encoder):
    """For an API that makes several events of one delta, each named by its type."""

    def __init__(self) -> None:
        self._unsent: list[bytes] = []

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._unsent.append(event({"type": name, **fields}, name))

    def _flush(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)
