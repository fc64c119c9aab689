"""What the fake engine writes for a generate request."""

import itertools
import json
import zlib
from collections.abc import Iterator
from typing import Any

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import GenerateRequest
from stokehold_core.jobs.results import Choice, Labelled, Logprob, Transcript
from stokehold_worker.engine.fake.options import FakeOptions, ScriptedCall
from stokehold_worker.engine.interface import Delta

_MAX_LOGPROBS = 20  # vLLM's default


class Answer:
    """A scripted reply, or else the prompt's words, so that an answer shows which job it belongs to."""

    def __init__(
        self, request: GenerateRequest, prompt: str, words: list[str], options: FakeOptions, request_id: str
    ) -> None:
        self._params = params = request.params
        if max(params.logprob_count or 0, params.prompt_logprobs or 0) > _MAX_LOGPROBS:
            raise InvalidRequest(f"the number of logprobs is greater than max allowed: {_MAX_LOGPROBS}")
        self._words, self._echo = words, prompt if params.echoes else ""
        self._tokens: list[str] = []
        self._tool_calls: list[dict[str, Any]] = []
        self._stop_reason: str | None = None

        reply = self._scripted_reply(prompt, options)
        self.labelled = _choose(params.labels, reply or prompt) if params.labels else None
        if self.labelled:
            self._tokens = [str(self.labelled.label)]
        elif isinstance(reply, list):
            self._tool_calls = [_tool_call(call, f"{request_id}-{n}") for n, call in enumerate(reply)]
        elif reply is not None:
            self._tokens = _tokens_of(reply.split(" "))[: params.max_tokens]
        else:
            count = len(words) if params.max_tokens is None else params.max_tokens
            signature = f"~{zlib.crc32(request_id.encode()):x}" if options.sign_answers else ""
            self._tokens = [f" {word}{signature}" for word in itertools.islice(itertools.cycle(words), count)]
        if params.stop and not self.labelled:
            self._cut_at_the_first(params.stop)

    @property
    def length(self) -> int:
        """In tokens, of which a tool call is two: its name and its arguments."""
        return len(self._tokens) + 2 * len(self._tool_calls)

    def deltas(self) -> Iterator[Delta]:
        """One choice's pieces, without their index or the end."""
        if self._echo:
            yield {"text": self._echo}
        count = self._params.logprob_count
        for token in self._tokens:
            if count is None:
                yield {"text": token}
            else:
                yield {"text": token, "logprobs": [_logprob(token, count).model_dump()]}
        for index, call in enumerate(self._tool_calls):
            function = call["function"]
            yield {"tool_calls": [call | {"index": index, "function": {"name": function["name"]}}]}
            yield {"tool_calls": [{"index": index, "function": {"arguments": function["arguments"]}}]}

    def ending(self) -> Delta:
        if self.labelled:
            return {"finish_reason": "stop"} | self.labelled.model_dump()
        if self._stop_reason:
            return {"finish_reason": "stop", "stop_reason": self._stop_reason}
        if self._tool_calls:
            tool_was_named = isinstance(self._params.tool_choice, dict)
            return {"finish_reason": "stop" if tool_was_named else "tool_calls"}
        return {"finish_reason": "length" if len(self._tokens) == self._params.max_tokens else "stop"}

    def choice(self, index: int) -> Choice:
        count = self._params.logprob_count
        return Choice(
            index=index,
            text=self._echo + "".join(self._tokens),
            tool_calls=self._tool_calls or None,
            logprobs=None if count is None else [_logprob(token, count) for token in self._tokens],
            **self.ending(),
        )

    def prompt_logprobs(self) -> list[Logprob] | None:
        if (count := self._params.prompt_logprob_count) is None:
            return None
        first, *rest = _tokens_of(self._words)
        return [Logprob(token=first, logprob=None), *(_logprob(token, count) for token in rest)]

    def transcript(self) -> Transcript | None:
        """Each word takes a second to say."""
        if not (options := self._params.transcription):
            return None
        seconds = float(len(self._tokens))
        whole = {"id": 0, "start": 0.0, "end": seconds, "text": "".join(self._tokens)}
        segments = [whole] if options.timestamps else None
        return Transcript(language=options.language or "en", duration=seconds, segments=segments)

    def _scripted_reply(self, prompt: str, options: FakeOptions) -> str | list[ScriptedCall] | None:
        may_call_tools = bool(self._params.tools) and self._params.tool_choice != "none"
        for phrase, reply in options.replies.items():
            if phrase in prompt and (may_call_tools or isinstance(reply, str)):
                return reply
        return None

    def _cut_at_the_first(self, stop_strings: list[str]) -> None:
        text = "".join(self._tokens)
        found = [stop for stop in stop_strings if stop in text]
        if not found:
            return
        self._stop_reason = min(found, key=text.index)
        characters_left = text.index(self._stop_reason)
        if self._params.include_stop_str_in_output:
            characters_left += len(self._stop_reason)
        kept = []
        for token in self._tokens:
            if characters_left <= 0:
                break
            kept.append(token[:characters_left])
            characters_left -= len(token)
        self._tokens = kept


def _choose(labels: list[str], said: object) -> Labelled:
    """The longest label in the reply holds 0.9 of the probability, and all of them share a further 0.01."""
    weights = dict.fromkeys(labels, 0.01 / len(labels))
    if named := [label for label in labels if label in str(said)]:
        weights[max(named, key=len)] += 0.9
    coverage = sum(weights.values())
    probs = {label: weight / coverage for label, weight in weights.items()}
    return Labelled(label=max(probs, key=probs.__getitem__), probs=probs, coverage=coverage)


def _tokens_of(words: list[str]) -> list[str]:
    return [words[0], *(f" {word}" for word in words[1:])]


def _tool_call(call: ScriptedCall, unique: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{unique}", "type": "function", "function": function}


def _logprob(token: str, alternatives: int) -> Logprob:
    """The chosen token is always the likeliest."""
    top = [Logprob(token=token + "'" * rank, logprob=-1 - rank) for rank in range(alternatives)]
    return Logprob(token=token, logprob=-1, top=top)
