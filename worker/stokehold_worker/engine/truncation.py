"""Cuts a conversation to a number of tokens. System messages and the chat template stay whole.

The oldest turns leave first. In the oldest that stays, the longest texts of the user and of tools are cut.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import Conversation

_INSTRUCTIONS = ("system", "developer")
_CUT = ("user", "tool")


@dataclass(frozen=True, slots=True)
class Truncation:
    keep: int
    keeps_end: bool  # of a text that is cut
    measure: Callable[[Conversation], Awaitable[int]]  # the tokens of its whole prompt
    encode: Callable[[str], Awaitable[list[int]]]
    decode: Callable[[list[int]], str]

    async def cut(self, messages: Conversation, length: int) -> Conversation:
        """`length` is the measure of `messages`, and is above `keep`."""
        turns = [0, *[index for index, message in enumerate(messages) if message["role"] == "user"][1:]]

        def since(turn: int) -> tuple[Conversation, Conversation, Conversation]:
            start, end = turns[turn], turns[turn + 1] if turn + 1 < len(turns) else len(messages)
            instructions = [message for message in messages[:start] if message["role"] in _INSTRUCTIONS]
            return instructions, messages[start:end], messages[end:]

        too_long, fits = 0, len(turns)
        while fits - too_long > 1:
            middle = (too_long + fits) // 2
            if (found := await self.measure(_joined(*since(middle)))) > self.keep:
                too_long, length = middle, found
            else:
                fits = middle
        if shortened := await self._cut_turn(*since(too_long), length):
            return shortened
        if fits < len(turns):
            return _joined(*since(fits))
        raise InvalidRequest(
            f"the conversation cannot be cut to {self.keep} tokens: "
            "its template, system message, tools and images leave no room for the user's text"
        )

    async def _cut_turn(
        self, before: Conversation, turn: Conversation, after: Conversation, length: int
    ) -> Conversation | None:
        """None if nothing would be left of its texts."""
        turn = [_copied(message) for message in turn]
        places = [place for message in turn if message["role"] in _CUT for place in _texts_in(message)]
        texts = [holder[key] for holder, key in places]
        ids = [await self.encode(text) for text in texts]
        sizes, excess = list(map(len, ids)), 0
        # Tokens merge at a cut, so the first try may leave a few too many.
        for attempt in count():
            excess += (length - self.keep) * 2**attempt
            if not (most := _cap(sizes, sum(sizes) - excess)):
                break
            for (holder, key), text, tokens in zip(places, texts, ids, strict=True):
                if len(tokens) > most:
                    holder[key] = self._part_of(text, tokens, most)
            shortened = _joined(before, turn, after)
            if (length := await self.measure(shortened)) <= self.keep:
                return shortened
        return None

    def _part_of(self, text: str, ids: list[int], most: int) -> str:
        """Taken from the text itself, since a character that is cut in two decodes as U+FFFD."""
        if self.keeps_end:
            return text[len(text) - len(self.decode(ids[-most:]).lstrip("\ufffd")) :]
        return text[: len(self.decode(ids[:most]).rstrip("\ufffd"))]


def _cap(sizes: list[int], total: int) -> int:
    """The largest size that each may keep, if all may keep `total`."""
    caps = range(1, max(sizes, default=0) + 1)
    return bisect_left(caps, True, key=lambda cap: sum(min(size, cap) for size in sizes) > total)


def _joined(*parts: Conversation) -> Conversation:
    return [message for part in parts for message in part]


def _copied(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return dict(message)
    typed = [dict(part) if isinstance(part, dict) else {"type": "text", "text": part} for part in parts]
    return message | {"content": typed}


def _texts_in(message: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """The object and the key of each."""
    content = message.get("content")
    places = [(part, "text") for part in content] if isinstance(content, list) else [(message, "content")]
    return [(holder, key) for holder, key in places if isinstance(holder.get(key), str)]
