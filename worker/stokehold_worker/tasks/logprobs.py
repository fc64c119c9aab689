"""Writes a bulk task's `logprob_texts`, so that a context that its rows share is sent once."""

import numpy as np
import orjson

from stokehold_worker.engine.prefixes import common_length


class LogprobTexts(list[orjson.Fragment]):
    _last = np.empty(0, np.uint8)

    def add(self, row: int, text: bytes) -> None:
        before, self._last = self._last, np.frombuffer(text, np.uint8)
        # Back to a brace, so as not to part the bytes of a character.
        common = max(0, text.rfind(b"{", 0, common_length(before, self._last)))
        self.append(orjson.Fragment(orjson.dumps([row, common, text[common:].decode()])))
