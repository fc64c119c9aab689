"""Texts, pairs and conversations to token ids, with no Python object for each token.

Run as a script, this is a tokeniser process. It imports nothing of the project, to start quickly.
"""

import re
import signal
import struct
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, BinaryIO, Literal, NamedTuple

import orjson
from tokenizers import Tokenizer

ID_BYTES = 4  # ids travel as int32
FRAME = struct.Struct("<QQ")  # the sizes of a message's JSON part and of its raw part
# One space between two words. Most tokenizers never look across it; other white space is less certain.
WORD_GAP = re.compile(r" (?<=[\w.,] )(?=\w)")
_CACHED_WORDS = 250_000  # about 40 MB
_LONGEST_CACHED_WORD = 48  # characters; longer runs, as in scripts with no spaces, seldom recur
_PASSAGE_CHARACTERS = 512
_CACHED_PASSAGES = 2048  # about 3 MB


@dataclass(frozen=True, slots=True)
class TextRules:
    """What the model decides about tokenising."""

    tokenizer: str  # as in tokenizer.json
    side: Literal["left", "right"] = "right"
    by_word: bool = False  # a text's tokens are those of its words, one after another
    generates: bool = False  # its texts may then be chats, and often begin alike


class ChatTemplate(NamedTuple):
    text: str
    variables: dict[str, Any]
    takes_parts: bool  # a message's content must be a list of parts


class Options(NamedTuple):
    """What a request decides."""

    keep: int | None = None
    side: Literal["left", "right"] | None = None
    special_tokens: bool = True
    lower_case: bool = False
    template: list[str] | None = None  # a reranker's text before, between and after the two of a pair
    chat: ChatTemplate | None = None  # with one, the texts are conversations


class Inputs(NamedTuple):
    texts: list[Any]  # strings, token ids or conversations
    queries: list[str] | None = None  # one for each text, with which it makes a pair


class Tokens(NamedTuple):
    ids: bytes  # of all inputs, end to end
    lengths: list[int]
    boundaries: list[int]  # how many of each input's tokens have the first token type
    truncated: list[int]


class _WordCache(dict[str, bytes]):
    """Most words of a text have been seen before, and a look-up is far cheaper than tokenising."""

    def __init__(self, tokenizer: Tokenizer, before: str) -> None:
        self._tokenizer = tokenizer
        self._before = before

    def __missing__(self, word: str) -> bytes:
        ids = _as_bytes(self._tokenizer.encode(self._before + word, add_special_tokens=False).ids)
        if len(word) <= _LONGEST_CACHED_WORD:
            if len(self) >= _CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids


class TextTokenizer:
    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        if rules.generates:  # loads what renders chats, before it takes work
            _rendered([], "", {}, takes_parts=False)
        self._tokenizer = tokenizer = Tokenizer.from_str(rules.tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._first_words = _WordCache(tokenizer, before="")
        self._later_words = _WordCache(tokenizer, before=" ")
        self._passage = lru_cache(_CACHED_PASSAGES)(self._words)
        self._text_specials = _special_tokens(tokenizer, "a")
        self._pair_specials = _special_tokens(tokenizer, "a", "a")
        # The first token type ends this many tokens after the query, if there is a second type.
        pair = tokenizer.encode("a", "a")
        query_end = len(pair.ids) - pair.sequence_ids[::-1].index(0)
        self._after_query = pair.type_ids.index(1) - query_end if 1 in pair.type_ids else None

    def encode(self, inputs: Inputs, options: Options) -> Tokens:
        if inputs.queries is not None:
            return self._encode_pairs(inputs.texts, inputs.queries, options)
        keep, side = options.keep, options.side or self._rules.side
        opening, closing = self._text_specials if options.special_tokens else (b"", b"")
        rows, truncated = [], []
        texts = [_rendered(chat, *options.chat) for chat in inputs.texts] if options.chat else inputs.texts
        for index, text in enumerate(texts):
            if isinstance(text, str):
                content = self._content(text.lower() if options.lower_case else text)
                row = opening + content + closing
            else:
                row = _as_bytes(text)
            if keep and _count(row) > keep:
                truncated.append(index)
                if isinstance(text, str):  # its special tokens stay
                    room = max(0, keep - _count(opening + closing))
                    row = opening + _cut(content, room, side) + closing
                row = _cut(row, keep, side)
            rows.append(row)
        lengths = list(map(_count, rows))
        return Tokens(b"".join(rows), lengths, lengths, truncated)

    def _encode_pairs(self, documents: list[str | list[int]], queries: list[str], options: Options) -> Tokens:
        keep, side = options.keep, options.side or self._rules.side
        opening, middle, closing = self._pair_specials
        if template := options.template:  # which stays whole in a cut, as special tokens do
            opening, middle, closing = map(self._content, template)
            opening, closing = self._text_specials[0] + opening, closing + self._text_specials[1]
        specials = _count(opening + middle + closing)
        query_ids = {query: self._content(query) for query in set(queries)}
        rows, boundaries, truncated = [], [], []
        for index, (query, document) in enumerate(zip(queries, documents, strict=True)):
            if template:
                written = self._content(f"{template[0]}{query}{template[1]}{document}{template[2]}")
                row = written.join(self._text_specials)
                if not keep or _count(row) <= keep:
                    rows.append(row)
                    boundaries.append(_count(row))
                    continue
            first, second = query_ids[query], self._content(str(document))
            if keep and (template or specials + _count(first) + _count(second) > keep):
                truncated.append(index)
                first, second = _cut_longer_first(first, second, max(0, keep - specials), side)
            row = opening + first + middle + second + closing
            boundary = _count(row)
            if self._after_query is not None and not template:
                boundary = _count(opening + first) + self._after_query
            if keep and (excess := _count(row) - keep) > 0:
                row = _cut(row, keep, side)
                boundary = max(0, boundary - excess) if side == "left" else min(boundary, keep)
            rows.append(row)
            boundaries.append(boundary)
        return Tokens(b"".join(rows), list(map(_count, rows)), boundaries, truncated)

    def _content(self, text: str) -> bytes:
        """Texts that begin alike are cut into the same passages, so what they share is tokenised once."""
        if not self._rules.by_word:
            return self._first_words[text]
        if not self._rules.generates:  # keeping passages that never recur would cost a tenth of the time
            return self._words(text, opens_text=True)
        passages, start = [], 0
        while gap := WORD_GAP.search(text, start + _PASSAGE_CHARACTERS):
            passages.append(self._passage(text[start : gap.start()], not start))
            start = gap.end()
        return b"".join(passages) + self._words(text[start:], not start)

    def _words(self, passage: str, opens_text: bool) -> bytes:
        first, *later = WORD_GAP.split(passage)
        opening = self._first_words[first] if opens_text else self._later_words[first]
        return opening + b"".join(map(self._later_words.__getitem__, later))


def _rendered(
    chat: list[Any], template: str, variables: dict[str, Any], takes_parts: bool
) -> str | list[int]:
    """No tokens, if the template refuses the conversation."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if takes_parts:
        chat = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    try:
        texts, _ = render_jinja_template([chat], chat_template=template, **variables)
    except Exception:
        return []
    return str(texts[0])


def _special_tokens(tokenizer: Tokenizer, text: str, second: str | None = None) -> list[bytes]:
    """What the tokenizer puts before, between and after its texts."""
    sample = tokenizer.encode(text, second)
    parts: list[list[int]] = [[], []] if second is None else [[], [], []]
    place = 0
    for token, sequence in zip(sample.ids, sample.sequence_ids, strict=True):
        if sequence is None:
            parts[place].append(token)
        else:
            place = sequence + 1
    return list(map(_as_bytes, parts))


def _cut_longer_first(first: bytes, second: bytes, room: int, side: str) -> tuple[bytes, bytes]:
    """As `tokenizers` does: the shorter text keeps up to half of the room, and the longer takes the rest."""
    shorter = min(_count(first), _count(second), room // 2)
    if len(first) <= len(second):
        return _cut(first, shorter, side), _cut(second, room - shorter, side)
    return _cut(first, room - shorter, side), _cut(second, shorter, side)


def _as_bytes(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()


def _cut(ids: bytes, size: int, side: str) -> bytes:
    size *= ID_BYTES
    return ids[max(0, len(ids) - size) :] if side == "left" else ids[:size]


def _count(ids: bytes) -> int:
    return len(ids) // ID_BYTES


def frame(message: object, raw: bytes = b"") -> bytes:
    body = orjson.dumps(message, default=list)  # named tuples
    return FRAME.pack(len(body), len(raw)) + body + raw


def _bodies(source: BinaryIO) -> Iterator[bytes]:
    while header := source.read(FRAME.size):
        yield source.read(FRAME.unpack(header)[0])


def _serve(source: BinaryIO, sink: BinaryIO) -> None:
    """Answer until the worker's end of the socket closes, as it does however the worker dies."""
    tokenizer = None
    for message in map(orjson.loads, _bodies(source)):
        if tokenizer is None:
            tokenizer, tokens = TextTokenizer(TextRules(**message)), Tokens(b"", [], [], [])
        else:
            tokens = tokenizer.encode(Inputs(*message[0]), Options(*message[1]))
        sink.write(frame([tokens.lengths, tokens.boundaries, tokens.truncated], tokens.ids))
        sink.flush()


if __name__ == "__main__":
    # A signal to the whole process group starts a drain, which still needs tokens.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _serve(sys.stdin.buffer, sys.stdout.buffer)
