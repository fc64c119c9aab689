"""Builds a generation's result from its deltas, so that a stream and its result cannot disagree."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.results import Choice, Logprob, Usage
from stokehold_worker.engine.interface import Delta, Generation

_INFINITY = 9999.0  # as OpenAI writes it


@dataclass(slots=True)
class _PartialChoice:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: dict[int, dict[str, Any]] = field(default_factory=dict)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    hit_max_tokens: bool = False


class Answer:
    def __init__(self, params: GenerateParams, on_delta: Callable[[Delta], None] | None) -> None:
        self._choices = [_PartialChoice() for _ in range(params.n or 1)]
        self._only_echoes = params.max_tokens == 0
        self._with_ids = bool(params.return_token_ids)
        self._tokens_as_ids = bool(params.return_tokens_as_token_ids)
        self._on_delta = on_delta
        self._first: Any = None
        self._completion_tokens = 0
        self._prompt_fields: dict[str, Any] = {}  # fields of the first choice
        self.echo = ""
        self.prompt_text: str | None = None
        self.alternatives: int | None = None  # logprobs beside each chosen token's
        self.prompt_alternatives: int | None = None

    def record(self, output: Any, *, with_text: bool) -> None:
        """Takes one of the engine's outputs. Without `with_text`, a parser adds the text later."""
        if self._first is None:
            self._begin(output)
        for piece in output.outputs:
            if self._only_echoes and piece.finish_reason in ("length", "stop"):
                self.add({"index": piece.index, "finish_reason": "length"})
                continue
            self._completion_tokens += len(piece.token_ids)
            delta: Delta = {"index": piece.index}
            if piece.logprobs:
                delta["logprobs"] = self._logprobs(piece.token_ids, piece.logprobs, self.alternatives)
            if self._with_ids:
                delta["token_ids"] = list(piece.token_ids)
            if with_text and piece.text:
                delta["text"] = piece.text
            if piece.finish_reason:
                check_finish(piece)
                self._choices[piece.index].hit_max_tokens = piece.finish_reason == "length"
                if with_text:
                    delta["finish_reason"] = piece.finish_reason
                    if piece.stop_reason is not None:
                        delta["stop_reason"] = piece.stop_reason
            if len(delta) > 1:
                self.add(delta)

    def _begin(self, output: Any) -> None:
        self._first = output
        if self._with_ids:
            self._prompt_fields["prompt_token_ids"] = list(output.prompt_token_ids)
        if self.prompt_text:
            self._prompt_fields["prompt_text"] = self.prompt_text
        if self._prompt_fields:
            self.add({"index": 0} | self._prompt_fields)
        if self.echo:
            for index in range(len(self._choices)):
                self.add({"index": index, "text": self.echo})

    def add_parsed(self, choice: dict[str, Any]) -> None:
        """Takes a choice of a chat response, or of one of its chunks."""
        message = choice.get("delta") or choice.get("message") or {}
        calls = [{"index": index} | call for index, call in enumerate(message.get("tool_calls") or ())]
        delta = {"text": message.get("content"), "reasoning": message.get("reasoning"), "tool_calls": calls}
        delta |= {key: choice.get(key) for key in ("finish_reason", "stop_reason")}
        if delta["finish_reason"] and self._choices[choice["index"]].hit_max_tokens:
            delta["finish_reason"] = "length"  # vLLM says "tool_calls" even of a call that is cut short
        if delta := {key: value for key, value in delta.items() if value or value == 0}:
            self.add({"index": choice["index"]} | delta)

    def add(self, delta: Delta) -> None:
        partial = self._choices[delta["index"]]
        if "text" in delta:
            partial.text.append(delta["text"])
        is_only_text = len(delta) == 2 and "text" in delta  # with its index: nearly every delta
        if not is_only_text:
            _add_rest(partial, delta)
        if self._on_delta:
            self._on_delta(delta)

    def result(self, truncated: bool, decode: Callable[[list[int]], str]) -> Generation:
        first = self._first
        choices = [
            Choice(
                index=index,
                text="".join(partial.text),
                finish_reason=partial.finish_reason,
                stop_reason=partial.stop_reason,
                reasoning="".join(partial.reasoning) or None,
                tool_calls=list(partial.tool_calls.values()) or None,
                logprobs=None if self.alternatives is None else _records(partial.logprobs),
                token_ids=partial.token_ids if self._with_ids else None,
                **(self._prompt_fields if index == 0 else {}),
            )
            for index, partial in enumerate(self._choices)
        ]
        usage = Usage(
            prompt_tokens=len(first.prompt_token_ids),
            completion_tokens=self._completion_tokens,
            cached_tokens=first.num_cached_tokens or 0,
        )
        return Generation(choices, usage, self._prompt_logprobs(decode), truncated)

    def _prompt_logprobs(self, decode: Callable[[list[int]], str]) -> list[Logprob] | None:
        if self.prompt_alternatives is None:
            return None
        ids, steps = self._first.prompt_token_ids, self._first.prompt_logprobs
        first = f"token_id:{ids[0]}" if self._tokens_as_ids else decode(ids[:1])
        rest = self._logprobs(ids[1:], steps[1:], self.prompt_alternatives)
        return [Logprob(token=first, logprob=None), *_records(rest)]

    def _logprobs(
        self, ids: Sequence[int], steps: Sequence[Mapping[int, Any]], alternatives: int | None
    ) -> list[dict[str, Any]]:
        """Each token with its likeliest alternatives, best first, as strict JSON values."""
        entries = []
        for chosen, step in zip(ids, steps, strict=True):
            ranked = sorted(step.items(), key=lambda item: -item[1].logprob)[: alternatives or 0]
            top = [self._entry(*item) for item in ranked]
            entries.append(self._entry(chosen, step[chosen]) | {"top": top})
        return entries

    def _entry(self, token_id: int, found: Any) -> dict[str, Any]:
        as_id = self._tokens_as_ids or found.decoded_token is None
        value = None if math.isnan(found.logprob) else min(max(found.logprob, -_INFINITY), _INFINITY)
        return {"token": f"token_id:{token_id}" if as_id else found.decoded_token, "logprob": value}


def check_finish(piece: Any) -> None:
    if piece.finish_reason in ("error", "abort"):
        raise RuntimeError("vLLM gave up on this request; the worker's log has the cause")


def _add_rest(partial: _PartialChoice, delta: Delta) -> None:
    partial.logprobs += delta.get("logprobs", ())
    partial.token_ids += delta.get("token_ids", ())
    partial.reasoning.append(delta.get("reasoning", ""))
    partial.finish_reason = delta.get("finish_reason", partial.finish_reason)
    partial.stop_reason = delta.get("stop_reason", partial.stop_reason)
    for piece in delta.get("tool_calls", ()):
        empty = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
        call = partial.tool_calls.setdefault(piece["index"], empty)
        call["id"] = call["id"] or piece.get("id")
        for key in ("name", "arguments"):
            call["function"][key] += (piece.get("function") or {}).get(key) or ""


def _records(entries: list[dict[str, Any]]) -> list[Logprob]:
    return [Logprob.model_validate(entry) for entry in entries]
