"""The bodies of Triton's generate extension, as its vLLM back end reads and writes them."""

from typing import Any

import orjson
from pydantic import ConfigDict, Field

from stokehold.openai_format.call import Json, check_depth, object_in
from stokehold.openai_format.events import Encoder, event
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import GenerateRequest
from stokehold_core.jobs.validation import Strict, validated

MODEL_VERSION = "1"


class TritonInputs(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text_input": "What is a stokehold?"}]})

    text_input: str = Field(min_length=1)
    id: str | None = None
    stream: bool | None = None
    sampling_parameters: str | Json | None = Field(None, description="JSON. It wins over `parameters`.")
    exclude_input_in_output: bool | None = Field(None, description="By default, true only when streaming.")
    return_finish_reason: bool | None = None
    return_logprobs: bool | None = None
    return_cumulative_logprob: bool | None = None
    return_num_input_tokens: bool | None = None
    return_num_output_tokens: bool | None = None


class _Sampling(GenerateParams):
    synonyms = GenerateParams.synonyms | {"lora_name": "lora"}


class TritonCall(Encoder):
    """One request, and the encoder of its replies."""

    def __init__(self, model: str, body: Json) -> None:
        check_depth(body)
        given = object_in(body, "parameters") | body
        given.pop("parameters", None)
        if given.pop("image", None) is not None:
            raise InvalidRequest("image: images go in a conversation, to /v1/chat/completions")
        named = {key: given.pop(key) for key in TritonInputs.model_fields if key in given}
        self._inputs = inputs = validated(TritonInputs, named)
        switches = {"stream": inputs.stream, "exclude_input_in_output": inputs.exclude_input_in_output}
        params = _Sampling.join(given | switches, inputs.sampling_parameters)
        self.streams = bool(params.stream)
        if self.streams and params.echoes:
            raise InvalidRequest("exclude_input_in_output cannot be false when stream is true")
        implied: Json = {}
        if params.echo is None and params.exclude_input_in_output is None:
            implied["exclude_input_in_output"] = self.streams
        # Usage is for the whole job, so logprobs are what counts the tokens of one event or one choice.
        counts = inputs.return_num_output_tokens and (self.streams or (params.n or 1) > 1)
        if params.logprob_count is None and (
            counts or inputs.return_logprobs or inputs.return_cumulative_logprob
        ):
            implied["logprobs"] = 0
        self.request = GenerateRequest.parse(inputs.text_input, params, implied)
        self._envelope = {"model_name": model, "model_version": MODEL_VERSION}
        if inputs.id is not None:
            self._envelope["id"] = inputs.id
        self._characters_sent, self._tokens_sent = [0] * self.request.size, [0] * self.request.size
        self._cumulative = [0.0] * self.request.size

    def reply(self, result: Json) -> Json:
        """All that has not been streamed."""
        rest = [
            {
                "text": choice["text"][self._characters_sent[index] :],
                "logprobs": (choice.get("logprobs") or [])[self._tokens_sent[index] :],
                "finish_reason": choice.get("finish_reason"),
            }
            for index, choice in enumerate(result["choices"])
        ]
        reply = self._outputs(rest)
        if self._inputs.return_num_input_tokens:
            reply["num_input_tokens"] = result["usage"]["prompt_tokens"]
        if self._inputs.return_num_output_tokens and self.request.params.logprob_count is None:
            reply["num_output_tokens"] = result["usage"]["completion_tokens"]
        return reply

    def deltas(self, deltas: list[Json]) -> bytes:
        """A choice's last piece waits for the result, which has the counts that go with it."""
        choices = range(self.request.size)
        return b"".join(
            event(self._outputs([delta if index == delta["index"] else {} for index in choices]))
            for delta in deltas
            if not delta.get("finish_reason")
        )

    def result(self, result: Json) -> bytes:
        return event(self.reply(result))

    def error(self, status: int, body: Json) -> bytes:
        return event({"error": body["error"]["message"]})

    def _outputs(self, pieces: list[Json]) -> Json:
        inputs, logprobs = self._inputs, [piece.get("logprobs") or [] for piece in pieces]
        outputs: dict[str, list[Any]] = {"text_output": [piece.get("text", "") for piece in pieces]}
        for index, entries in enumerate(logprobs):
            self._characters_sent[index] += len(outputs["text_output"][index])
            self._tokens_sent[index] += len(entries)
            self._cumulative[index] += sum(entry["logprob"] or 0 for entry in entries)
        if inputs.return_finish_reason:
            outputs["finish_reason"] = [str(piece.get("finish_reason")) for piece in pieces]  # "None" so far
        if inputs.return_logprobs:
            outputs["logprobs"] = [orjson.dumps(list(map(_step, entries))).decode() for entries in logprobs]
        if inputs.return_cumulative_logprob:
            outputs["cumulative_logprob"] = self._cumulative
        if inputs.return_num_output_tokens:
            outputs["num_output_tokens"] = list(map(len, logprobs))
        # Triton writes a tensor of one element as that element.
        return self._envelope | {name: row[0] if len(row) == 1 else row for name, row in outputs.items()}


def _step(entry: Json) -> Json:
    """The chosen token, then its alternatives. Triton keys them by token id, which results do not hold."""
    ranks = {other["token"]: rank for rank, other in enumerate(entry.get("top", ()), 1)}
    step: Json = {}
    for other in (entry, *entry.get("top", ())):
        token = other["token"]
        step.setdefault(
            token, {"logprob": other["logprob"], "rank": ranks.get(token), "decoded_token": token}
        )
    return step
