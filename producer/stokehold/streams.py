"""A reader's place in a job's stream. An event's id is its attempt and its number in that attempt."""

import re
from typing import Any

from stokehold_core.jobs.errors import InvalidRequest

Event = dict[str, Any]

_WHOLE = "all"  # in place of an attempt: the events were made from the result


class Cursor:
    def __init__(self, after: str | None) -> None:
        self._attempt, self._read = "", 0
        if after is not None:
            if not (named := re.fullmatch(r"([0-9a-z]+)-([0-9]{1,9})", str(after))):
                raise InvalidRequest(f"{after!r:.100} is not the id of a stream event")
            self._attempt, self._read = named[1], int(named[2])

    def is_behind(self, attempt: str, deltas: list[Event]) -> bool:
        return len(deltas) > (self._read if attempt == self._attempt else 0)

    def advance(self, attempt: str, deltas: list[Event]) -> list[Event]:
        events = []
        if attempt != self._attempt:
            if self._read:
                events.append({"id": f"{attempt}-0", "type": "reset"})
            self._attempt, self._read = attempt, 0
        for delta in deltas[self._read :]:
            self._read += 1
            fields = {"index": 0, "text": delta} if isinstance(delta, str) else delta
            events.append({"id": f"{attempt}-{self._read}", "type": "delta", **fields})
        return events

    def finish(self, deltas: list[Event], result: dict[str, Any]) -> list[Event]:
        """What is left to send of a job that succeeded: all of it, if it kept no stream."""
        if "choices" not in result:
            raise InvalidRequest("only a generate job has a stream")
        whole = [choice | {"revision": result.get("revision")} for choice in result["choices"]]
        return [] if deltas else self.advance(_WHOLE, whole)
