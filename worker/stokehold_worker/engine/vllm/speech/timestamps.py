"""Whisper's timed segments. It hears a window at a time, and each begins where the last whole segment ended.

vLLM cuts a recording beforehand instead, and so loses the segment that each cut leaves unfinished.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

_SECONDS_A_TOKEN = 0.02
_EDGE_SECONDS = 1.0  # a word this near a window's end may be cut in two


@dataclass(slots=True)
class _Segment:
    start: float
    end: float
    tokens: list[int]
    logprob: float


class Timeline:
    def __init__(self, duration: float, zero: int, decode: Callable[[list[int]], str]) -> None:
        self.position = 0.0  # where the next window begins
        self.segments: list[dict[str, Any]] = []  # in OpenAI's shape
        self._duration, self._zero, self._decode = duration, zero, decode  # `zero` is the token <|0.00|>

    @property
    def is_complete(self) -> bool:
        return self._duration - self.position < 5 * _SECONDS_A_TOKEN

    def add(self, written: list[tuple[int, float]], seconds: float, temperature: float) -> None:
        """Takes the tokens, with their logprobs, that the model wrote for the next `seconds`."""
        segments, has_more = self._read(written, seconds)
        is_last = self.position + seconds > self._duration - _SECONDS_A_TOKEN
        edge = seconds if is_last else seconds - _EDGE_SECONDS
        whole = [one for one in segments if one.end < edge] if has_more or not is_last else segments
        if whole and whole[-1].end >= _EDGE_SECONDS and (has_more or len(whole) < len(segments)):
            segments, heard = whole, whole[-1].end
        else:
            # What follows is silence, or the start of a word that was too short to hear.
            heard = max((edge + seconds) / 2, segments[-1].end if segments else 0)
        for segment in segments:
            text = self._decode(segment.tokens)
            self.segments.append({
                "id": len(self.segments),
                "seek": int(self.position),
                "start": round(self.position + segment.start, 2),
                "end": round(self.position + segment.end, 2),
                "text": text,
                "tokens": segment.tokens,
                "temperature": temperature,
                "avg_logprob": segment.logprob,
                "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
                "no_speech_prob": None,
            })  # fmt: skip
        self.position += heard

    def _read(self, written: list[tuple[int, float]], seconds: float) -> tuple[list[_Segment], bool]:
        """The segments, and whether the model began one more than it ended."""
        segments: list[_Segment] = []
        now, has_more = 0.0, False
        for is_time, run in groupby(written, key=lambda step: step[0] >= self._zero):
            tokens, logprobs = zip(*run, strict=True)
            has_more = not is_time or len(tokens) > 1
            if not is_time:
                segments.append(_Segment(now, seconds, list(tokens), fmean(logprobs)))
                continue
            times = [min(max((token - self._zero) * _SECONDS_A_TOKEN, now), seconds) for token in tokens]
            if segments:
                segments[-1].end = times[0]
            now = max(times)
        return segments, has_more
