"""Texts to token ids, by vLLM's rules, with no Python object for each token.

Run as a script, this is a tokeniser process. It imports nothing of the project, to start quickly.
"""

import signal
import struct
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

import orjson
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

ID_BYTES = 4  # ids travel as int32
FRAME = struct.Struct("<QQ")  # the sizes of a message's JSON part and of its raw part
_LONGEST_TEXT = 1_000_000  # characters; the ordinary path cuts or refuses a longer one unread
_CACHED_WORDS = 250_000  # about 40 MB
_LONGEST_CACHED_WORD = 48  # characters; longer runs, as in scripts with no spaces, seldom recur


@dataclass(frozen=True, slots=True)
class TextRules:
    """What the model decides about tokenising."""

    tokenizer: str  # as in tokenizer.json
    max_tokens: int
    vocabulary: int
    lower_case: bool = False
    side: Literal["left", "right"] = "right"


class Options(NamedTuple):
    """What a request decides."""

    keep: int | None = None
    side: Literal["left", "right"] | None = None
    special_tokens: bool = True


class Tokens(NamedTuple):
    ids: bytes  # of all inputs, end to end
    lengths: list[int]  # 0 for an input that is left to the ordinary path
    truncated: list[int]


class _WordCache(dict[str, bytes]):
    """Most words of a text have been seen before, and a look-up is far cheaper than tokenising."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> bytes:
        ids = _as_bytes(self._tokenizer.encode(word, add_special_tokens=False).ids)
        if len(word) <= _LONGEST_CACHED_WORD:
            if len(self) >= _CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids


class TextTokenizer:
    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        self._tokenizer = tokenizer = Tokenizer.from_str(rules.tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._words = _WordCache(tokenizer) if _splits_at_spaces(tokenizer) else None
        self._has_foreign_ids = max(tokenizer.get_vocab().values()) >= rules.vocabulary

        sample = tokenizer.encode("a")
        content = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self._opening = _as_bytes(sample.ids[: content[0]])
        self._closing = _as_bytes(sample.ids[content[-1] + 1 :])

    def encode(self, inputs: list[str | list[int]], options: Options) -> Tokens:
        rules = self._rules
        keep = (options.keep or 0) * ID_BYTES
        side = options.side or rules.side
        opening, closing = (self._opening, self._closing) if options.special_tokens else (b"", b"")
        room = max(0, keep - len(opening) - len(closing))
        texts = self._contents(
            [item for item in inputs if isinstance(item, str) and len(item) <= _LONGEST_TEXT]
        )

        rows, truncated = [], []
        for index, item in enumerate(inputs):
            if not isinstance(item, str):
                content, row = None, _as_bytes(item)
            elif len(item) <= _LONGEST_TEXT:
                content = next(texts)
                row = opening + content + closing
            else:
                content, row = None, b""
            if is_cut := 0 < keep < len(row):
                # vLLM keeps a text's special tokens, unless the request names a side.
                if content is not None and not options.side:
                    row = opening + _cut(content, room, side) + closing
                row = _cut(row, keep, side)
            may_be_foreign = content is None or self._has_foreign_ids
            if len(row) > rules.max_tokens * ID_BYTES or (may_be_foreign and self._is_foreign(row)):
                row = b""
            elif is_cut:
                truncated.append(index)
            rows.append(row)
        return Tokens(b"".join(rows), [len(row) // ID_BYTES for row in rows], truncated)

    def _contents(self, texts: list[str]) -> Iterator[bytes]:
        if self._rules.lower_case:
            texts = [text.lower() for text in texts]
        if self._words is not None:
            look_up = self._words.__getitem__
            return (b"".join(map(look_up, text.split(" "))) for text in texts)
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return (_as_bytes(encoding.ids) for encoding in encodings)

    def _is_foreign(self, ids: bytes) -> bool:
        return max(memoryview(ids).cast("i"), default=0) >= self._rules.vocabulary


def _splits_at_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a text's tokens are always those of its words, one after another. So it is for BERT's."""
    return (
        isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(tokenizer.model, models.WordPiece)
        and not any(
            " " in token.content + tokenizer.normalizer.normalize_str(token.content)
            for token in tokenizer.get_added_tokens_decoder().values()
        )
    )


def _as_bytes(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()


def _cut(ids: bytes, size: int, side: str) -> bytes:
    return ids[max(0, len(ids) - size) :] if side == "left" else ids[:size]


def frame(message: object, raw: bytes = b"") -> bytes:
    body = orjson.dumps(message)
    return FRAME.pack(len(body), len(raw)) + body + raw


def _bodies(source: BinaryIO) -> Iterator[bytes]:
    while header := source.read(FRAME.size):
        yield source.read(FRAME.unpack(header)[0])


def _serve(source: BinaryIO, sink: BinaryIO) -> None:
    """Answer until the worker's end of the socket closes, as it does however the worker dies."""
    tokenizer = None
    for message in map(orjson.loads, _bodies(source)):
        if tokenizer is None:
            tokenizer, tokens = TextTokenizer(TextRules(**message)), Tokens(b"", [], [])
        else:
            tokens = tokenizer.encode(message[0], Options(*message[1:]))
        sink.write(frame([tokens.lengths, tokens.truncated], tokens.ids))
        sink.flush()


if __name__ == "__main__":
    # A signal to the whole process group starts a drain, which still needs tokens.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _serve(sys.stdin.buffer, sys.stdout.buffer)
