"""Turns a prompt into token ids that are known to fit the model."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import orjson

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import Params
from stokehold_core.jobs.requests import Conversation, Prompt

T = TypeVar("T")

_INLINE_CHARACTERS = 2_000  # less than this is tokenised in about the time that a thread takes to wake
_COUNTED_CHARACTERS = 1_000_000  # a text that cannot fit is still counted for its error, up to this size


class Fitted(NamedTuple):
    ids: list[int]
    truncated: bool


class Tokens:
    def __init__(self, llm: Any) -> None:
        config = llm.model_config
        self.limit: int = config.max_model_len
        self.tokenizer = llm.renderer.tokenizer
        self.vocabulary: int = config.get_vocab_size()
        self.lower_case: bool = (config.encoder_config or {}).get("do_lower_case", False)
        threads = config.renderer_num_workers  # vLLM has copied the tokenizer for so many
        self._threads = ThreadPoolExecutor(threads, "tokenise")
        # Threads, ours and vLLM's, work in order of arrival, so no priority may queue much on them.
        self.slots: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(2 * threads))
        longest_token = self.tokenizer.max_chars_per_token if self.tokenizer else 0
        self._most_characters = max(_COUNTED_CHARACTERS, self.limit * longest_token)

    async def run(self, priority: int, characters: int, work: Callable[..., T], *args: Any) -> T:
        """Work on this much text, kept off the loop when it is long enough to hold up other requests."""
        if characters <= _INLINE_CHARACTERS:
            return work(*args)
        async with self.slots[priority]:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    def fit(self, prompt: Prompt, params: Params, reserved: int = 0) -> Fitted:
        """`reserved` is the room to leave for an answer."""
        keep = self.room(reserved) if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        left = (params.truncation_side or getattr(self.tokenizer, "truncation_side", None)) == "left"
        ids, truncated = (
            self._encode(prompt, params, keep, left) if isinstance(prompt, str) else (prompt, False)
        )
        if keep is not None and len(ids) > keep:
            ids, truncated = ids[-keep:] if left else ids[:keep], True
        self.check_fit(ids, reserved)
        return Fitted(ids, truncated)

    def check_fit(self, ids: list[int], reserved: int = 0) -> None:
        if len(ids) > self.room(reserved):
            raise self.too_long(f"{len(ids)} tokens", reserved)
        if not ids:
            raise InvalidRequest("the input has no tokens")
        self.check_ids(ids, "the input")

    def _encode(self, text: str, params: Params, keep: int | None, left: bool) -> Fitted:
        if self.tokenizer is None:
            raise InvalidRequest("this model has no tokenizer, so it takes no text")
        cut = len(text) > self._most_characters
        if cut:
            if keep is None:
                raise self.too_long(f"{len(text)} characters")
            text = text[-self._most_characters :] if left else text[: self._most_characters]
        if self.lower_case:
            text = text.lower()
        special = params.add_special_tokens is not False
        ids = self._ids(text, special)
        if keep is not None and len(ids) > keep:
            opening, closing = self._special_counts if special else (0, 0)  # they stay, whichever side is cut
            end, room = len(ids) - closing, max(0, keep - opening - closing)
            kept = ids[end - room : end] if left else ids[opening : opening + room]
            ids, cut = ids[:opening] + kept + ids[end:], True
        return Fitted(ids, cut)

    @cached_property
    def _special_counts(self) -> tuple[int, int]:
        """How many tokens the tokenizer puts before a text, and how many after it."""
        bare, whole = self._ids("a", special=False), self._ids("a", special=True)
        opening = whole.index(bare[0])
        return opening, len(whole) - opening - len(bare)

    def _ids(self, text: str, special: bool) -> list[int]:
        # With no length at all, the tokenizer logs a false alarm about a long text.
        ids: list[int] = self.tokenizer.encode(
            text, add_special_tokens=special, truncation=True, max_length=2**31
        )
        return ids

    def plain_ids(self, text: str) -> list[int]:
        return self._ids(text, special=False)

    def check_size(self, texts: Iterable[str]) -> None:
        """For text that vLLM tokenises. It does that whole, on one thread, however little is kept."""
        if (size := sum(map(len, texts))) > self._most_characters:
            raise InvalidRequest(
                f"the input has {size} characters, over the limit of {self._most_characters}; "
                f"the model takes {self.limit} tokens"
            )

    def room(self, reserved: int) -> int:
        if reserved >= self.limit:
            raise InvalidRequest(
                f"max_tokens is {reserved}, and the model's limit is {self.limit} with the input"
            )
        return self.limit - reserved

    def too_long(self, size: str, reserved: int = 0) -> InvalidRequest:
        return too_long(size, self.limit, reserved)

    def check_ids(self, ids: Iterable[int], where: str) -> None:
        # vLLM trusts some of these, and an index out of range on the GPU ends the engine.
        if (largest := max(ids, default=-1)) >= self.vocabulary:
            raise InvalidRequest(
                f"{where} holds token id {largest}, and the vocabulary has {self.vocabulary}"
            )

    def check_decodable(self, ids: list[int]) -> None:
        if len(ids) > self._most_characters:
            raise InvalidRequest(f"tokens has {len(ids)} items, over the limit of {self._most_characters}")
        self.check_ids(ids, "tokens")


def too_long(size: str, limit: int, reserved: int = 0) -> InvalidRequest:
    answer = f" less {reserved} for the answer" if reserved else ""
    return InvalidRequest(
        f"the input has {size}, over the model's limit of {limit} tokens{answer}; "
        "shorten it or set truncate_prompt_tokens"
    )


def chat_texts(messages: Conversation, *options: Any) -> Iterator[str]:
    """All that a chat template may write into the prompt."""
    others = list(options)
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(text, str):
                yield text
        others += [value for key, value in message.items() if key not in ("role", "content")]
    yield from (orjson.dumps(other).decode() for other in others if other)
