"""Cuts a text into spans of so many tokens, at the strongest break near each one's end.

Child processes load it, so that many cores cut texts. To start quickly, it imports nothing of Stokehold's.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

_WORD = re.compile(r"\S")
_SPACE = re.compile(r"\s")
_PARAGRAPH_END = re.compile(r"\S(?=[^\S\n]*\n[^\S\n]*\n)")
# The last three stops are Chinese and Japanese, which no space follows.
_SENTENCE_END = re.compile(
    r"[.!?\u2026\u061f\u0964][\"'\u201d\u2019\u00bb)\]]*(?=\s)|[\u3002\uff01\uff1f]\u300d?"
)
_LINE_END = re.compile(r"\S(?=[^\S\n]*\n)")
_WORD_END = re.compile(r"\S(?=\s)")

_CHARACTERS_PER_TOKEN = 6  # a first guess at how much text to tokenise, a little over the usual
_LOOKAHEAD = 16  # characters past a span's limit that may show a break to be there

Span = tuple[int, int, int | None]  # its start, its end and its page


class _Tokens:
    """Where each token starts in the whole text. Few are asked for, and a list of all would be slower."""

    def __init__(self, encoding: Any, start: int) -> None:
        self._encoding, self.start = encoding, start

    def __len__(self) -> int:
        return len(self._encoding)

    def __getitem__(self, index: int) -> int:
        return self.start + int(self._encoding.token_to_chars(index)[0])


class Splitter:
    """Only a span's worth is tokenised at a time, so memory does not grow with the text."""

    def __init__(self, tokenizer: str, lower_case: bool = False) -> None:
        from tokenizers import Tokenizer
        from tokenizers.normalizers import Lowercase, Sequence

        self._tokenizer = loaded = Tokenizer.from_str(tokenizer)
        loaded.no_truncation()
        loaded.no_padding()
        if lower_case:
            loaded.normalizer = Sequence([Lowercase(), *filter(None, [loaded.normalizer])])

    def count(self, text: str, special: bool = False) -> int:
        return len(self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0])

    def split(
        self, text: str, frames: list[list[str]], pages: list[int] | None, most: int, overlap: int, room: int
    ) -> list[Span]:
        """Spans that cover all but white space, or none if a character cannot fit. `pages` are their starts.

        A span has `most` tokens at most. Put between the parts of any of the frames, it has `room` at most.
        """

        def excess(span: str) -> int:
            counts = {prompt: self.count(prompt) for prompt in {span, *map(span.join, frames)}}
            return max(counts[span] - most, max(counts.values()) - room)

        size = min(most, *((room - self.count("".join(frame))) // max(1, len(frame) - 1) for frame in frames))
        if size < 1:
            return []
        spans: list[Span] = []
        for number, (first, last) in enumerate(pairwise([*(pages or [0]), len(text)]), 1):
            page = text[first:last]
            start = new = _next_word(page, 0)  # with an overlap, a span starts before its new text
            while new < len(page):
                tokens = self._tokens_from(page, start, size)
                if end := _fitting_end(page, tokens, new, size, excess):
                    spans.append((first + start, first + end, number if pages else None))
                    start = _overlap_start(page, tokens, end, overlap * size // most)
                    new = _next_word(page, end)
                elif start < new:  # the overlap left no room
                    start = new
                else:
                    return []
        return spans

    def _tokens_from(self, text: str, start: int, size: int) -> _Tokens:
        """More than `size` tokens, or all that are left."""
        length = size * _CHARACTERS_PER_TOKEN
        while True:
            encoding = self._tokenizer.encode(text[start : start + length], add_special_tokens=False)
            if len(encoding) > size or start + length >= len(text):
                return _Tokens(encoding, start)
            length *= 2


def _fitting_end(text: str, tokens: _Tokens, new: int, size: int, excess: Callable[[str], int]) -> int | None:
    """An end past `new`. `excess` says by how many tokens a span is too long, as it will be sent."""
    while size > 0 and (limit := tokens[size] if size < len(tokens) else len(text)) > new:
        end = _best_end(text, new, limit) if _WORD.search(text, limit) else len(text.rstrip())
        if (over := excess(text[tokens.start : end])) <= 0:
            return end
        size = min(size - 1, bisect_left(tokens, end) - over)
    return None


def _best_end(text: str, new: int, limit: int) -> int:
    """A paragraph's end is preferred only if it leaves the span at least half full."""
    middle = (new + limit) // 2
    breaks = [(_PARAGRAPH_END, middle), (_SENTENCE_END, middle), (_SENTENCE_END, new), (_PARAGRAPH_END, new)]
    for pattern, earliest in [*breaks, (_LINE_END, middle), (_WORD_END, new)]:
        ends = (match.end() for match in pattern.finditer(text, earliest, limit + _LOOKAHEAD))
        if end := max((end for end in ends if end <= limit), default=None):
            return end
    return limit


def _overlap_start(text: str, tokens: _Tokens, end: int, overlap: int) -> int:
    """The earliest sentence in the span's last `overlap` tokens, or else the earliest word."""
    count = bisect_left(tokens, end)
    if not overlap or count <= overlap:
        return _next_word(text, end)
    earliest = max(tokens[count - overlap], tokens.start + 1)
    sentence = _SENTENCE_END.search(text, max(tokens.start, earliest - 2), end)
    if sentence and earliest <= (after := _next_word(text, sentence.end())) < end:
        return after
    space = _SPACE.search(text, earliest - 1, end)
    return _next_word(text, space.start() if space else earliest)


def _next_word(text: str, position: int) -> int:
    word = _WORD.search(text, position)
    return word.start() if word else len(text)


_splitter = cache(Splitter)


def split_texts(texts: bytes, tokenizer: str, lower_case: bool, prefix: str, **rest: Any) -> list[list[Span]]:
    """`texts` has each text with its frames. The model's own `prefix` goes before each frame."""
    splitter = _splitter(tokenizer, lower_case)
    return [
        splitter.split(text, [[prefix + first, *others] for first, *others in frames], **rest)
        for text, frames in json.loads(texts)
    ]
