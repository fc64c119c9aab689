"""Where a text's tokens lie in it: to cut it by tokens, and to name its entities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

LONGEST_TEXT = 1_000_000  # characters; no more of a text is read


class Spans:
    def __init__(self, tokenizer: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def count(self, text: str) -> int:
        """With the special tokens."""
        return len(self._tokenizer.encode(text))

    def start_of(self, text: str, tokens: int) -> str:
        offsets = self._tokenizer.encode(text[:LONGEST_TEXT], add_special_tokens=False).offsets
        return text[: offsets[tokens - 1][1]] if len(offsets) > tokens else text

    def end_of(self, text: str, tokens: int) -> str:
        """It starts with a whole word if it can, since a part of one would be tokenised otherwise."""
        text = text[-LONGEST_TEXT:]
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        words, first = encoding.word_ids, len(encoding) - max(tokens, 1)
        if first <= 0:
            return text
        first = next((token for token in range(first, len(words)) if words[token] != words[token - 1]), first)
        return text[encoding.offsets[first][0] :]

    def entities(
        self, text: str, probs: NDArray[np.float32], labels: dict[int, str], special: bool, side: str
    ) -> list[dict[str, Any]]:
        """As transformers' pipeline groups them with aggregation_strategy="simple".

        `probs` has a row for each token that the model read, after the text was cut at `side`.
        """
        skipped = max(0, len(text) - LONGEST_TEXT) if side == "left" else 0
        encoding = self._tokenizer.encode(text[skipped:][:LONGEST_TEXT], add_special_tokens=special)
        added, offsets = encoding.special_tokens_mask, encoding.offsets
        own = [token for token, is_added in enumerate(added) if not is_added]
        cut = len(added) - len(probs)
        groups: list[tuple[str, list[int], list[float]]] = []
        for row in own[: max(0, len(own) - cut)]:
            label = labels[int(probs[row].argmax())]
            tag = label[2:] if label.startswith(("B-", "I-")) else label
            if not groups or groups[-1][0] != tag or label.startswith("B-"):
                groups.append((tag, [], []))
            groups[-1][1].extend(skipped + offset for offset in offsets[row + cut if side == "left" else row])
            groups[-1][2].append(float(probs[row].max()))
        return [
            {
                "label": tag,
                "text": text[start:end],
                "start": start,
                "end": end,
                "score": sum(scores) / len(scores),
            }
            for tag, (start, *_, end), scores in groups
            if tag != "O"
        ]
