"""The streams of /v1/chat/completions and /v1/completions."""

from collections import Counter

from stokehold.openai_format import Call, generation
from stokehold.openai_format.call import Json, object_in, usage_of
from stokehold_core.json_codec import json_line
from stokehold_gateway.http.errors import status_and_body
from stokehold_gateway.http.replies import event

_DONE = b"data: [DONE]\n\n"


class _Chunks:
    id_prefix: str
    object_name: str

    def __init__(self, call: Call, jobs: int = 1) -> None:
        self._call, self._jobs = call, jobs
        self._results: list[Json] = []

    def begin(self, job_id: str) -> bytes:
        self._envelope = generation.envelope(f"{self.id_prefix}-{job_id}", self.object_name, self._call.model)
        # There is a chunk for each token, so all that comes before its choice is encoded once.
        self._before_choice = b"data: " + json_line(self._envelope | {"choices": []}).removesuffix(b"]}")
        return b""

    def deltas(self, deltas: list[Json]) -> bytes:
        return b"".join([self._chunk(self._choice(delta)) for delta in deltas])

    def result(self, result: Json) -> bytes:
        self._results.append(result)
        if len(self._results) < self._jobs:
            return b""
        if not object_in(self._call.body, "stream_options").get("include_usage"):
            return _DONE
        return event(self._envelope | {"choices": [], "usage": usage_of(*self._results)}) + _DONE

    def error(self, error: Exception) -> bytes:
        return event(status_and_body(error)[1]) + _DONE

    def _chunk(self, choice: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._before_choice, json_line(choice))

    def _choice(self, delta: Json) -> Json:
        raise NotImplementedError


class ChatChunks(_Chunks):
    id_prefix, object_name = "chatcmpl", "chat.completion.chunk"

    def begin(self, job_id: str) -> bytes:
        super().begin(job_id)
        self._wants_prompt = any(map(self._call.body.get, ("return_token_ids", "return_prompt_text")))
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk({"index": index} | opening) for index in range(self._call.request.size))

    def deltas(self, deltas: list[Json]) -> bytes:
        chunks = super().deltas(deltas)
        if self._wants_prompt:  # chat has these fields beside the choices, not in one
            for fields in filter(None, map(generation.prompt_fields, deltas)):
                chunks = event(self._envelope | {"choices": [self._choice({"index": 0})]} | fields) + chunks
        return chunks

    def _choice(self, delta: Json) -> Json:
        piece = {"content": delta["text"]} if "text" in delta else {}
        choice = {"index": delta["index"], "delta": piece, "logprobs": None, "finish_reason": None}
        if piece and len(delta) == 4:  # its id, type, index and text: nearly every delta
            return choice
        if delta.get("reasoning"):
            piece["reasoning"] = delta["reasoning"]
        if calls := delta.get("tool_calls"):
            piece["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
        choice["logprobs"] = generation.chat_logprobs(delta.get("logprobs"))
        return choice | generation.finish_fields(delta)


class CompletionChunks(_Chunks):
    id_prefix, object_name = "cmpl", "text_completion"

    def __init__(self, call: Call, jobs: int = 1) -> None:
        super().__init__(call, jobs)
        self._lengths: Counter[int] = Counter()

    def _choice(self, delta: Json) -> Json:
        index = len(self._results) * self._call.request.size + delta["index"]  # numbered through all prompts
        text = delta.get("text", "")
        logprobs = generation.completion_logprobs(delta.get("logprobs"), self._lengths[index])
        self._lengths[index] += len(text)
        choice = {"index": index, "text": text, "logprobs": logprobs}
        return choice | generation.finish_fields(delta) | generation.prompt_fields(delta)
