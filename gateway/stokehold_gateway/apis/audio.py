"""OpenAI's /v1/audio/transcriptions and translations. A form becomes a conversation with one recording.

An upload is never written to a disk here: it is the job's input, and goes with the job.
"""

import asyncio
import io
import math
from typing import Literal

import pybase64
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from stokehold.openai_format.call import Json, model_in, priority_of, usage_of
from stokehold.openai_format.events import DONE, Encoder, event
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_RECORDING_BYTES
from stokehold_core.jobs.requests import GenerateRequest
from stokehold_core.jobs.validation import Strict, validated
from stokehold_gateway.batches.upload import FORM_BYTES, OutOfRoom, Upload, boundary_of
from stokehold_gateway.context import Context, ContextDep
from stokehold_gateway.http.body import body_chunks
from stokehold_gateway.http.errors import HttpError
from stokehold_gateway.http.openapi import documented
from stokehold_gateway.http.replies import JsonResponse, with_request_id
from stokehold_gateway.routes.blocking import BlockingCall

router = APIRouter(tags=["Inference"])

# Each with the values that change nothing, and so pass.
UNSUPPORTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references", "languages"), ()),
    **dict.fromkeys(("hotwords", "keywords", "to_language", "vllm_xargs"), ()),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search"), ("false",)),
    "chunking_strategy": ("auto",),
    "length_penalty": ("1", "1.0"),
    "n": ("1",),
}
_SAMPLING = {
    "frequency_penalty", "max_completion_tokens", "min_p", "presence_penalty", "repetition_penalty", "seed",
    "stream", "temperature", "top_k", "top_p",
}  # fmt: skip


class AudioForm(Strict):
    """The fields beside `file`."""

    model: str | None = Field(None, description="Required unless the fleet has only one.")
    priority: int | Literal["high", "normal", "low", "bulk"] | None = None
    language: str | None = Field(None, description="An ISO 639-1 code. If left out, the model detects it.")
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json"] = "json"
    timestamp_granularities: Literal["segment"] | None = None
    stream: bool | None = None
    stream_include_usage: bool | None = Field(None, description="Ignored: the last event has the usage.")
    stream_continuous_usage_stats: bool | None = Field(None, description="Ignored.")
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None


def _read_form(fields: dict[str, str]) -> AudioForm:
    given = {name.removesuffix("[]"): value for name, value in fields.items() if value}
    for name, harmless in UNSUPPORTED.items():
        if name in given and (value := given.pop(name)).lower() not in harmless:
            raise InvalidRequest(f"{name}: {value!r:.100} is not supported; leave it out")
    form = validated(AudioForm, given)
    if form.timestamp_granularities and form.response_format != "verbose_json":
        raise InvalidRequest("timestamp_granularities needs the response_format verbose_json")
    return form


def _build(form: AudioForm, encoded_file: str, *, translate: bool, lora: str | None) -> GenerateRequest:
    parts: list[Json] = [{"type": "audio_url", "audio_url": {"url": f"data:audio/*;base64,{encoded_file}"}}]
    if form.prompt:
        parts.append({"type": "text", "text": form.prompt})
    transcription = {
        "language": form.language,
        "timestamps": form.response_format == "verbose_json",
        "translate": translate,
    }
    params = form.model_dump(include=_SAMPLING) | {"transcription": transcription, "lora": lora}
    return GenerateRequest.parse([{"role": "user", "content": parts}], params)


def _render(form: AudioForm, result: Json) -> Json:
    transcript = result["transcript"]
    reply = {"text": result["text"], "finish_reason": result["choices"][0]["finish_reason"]}
    if transcript["duration"] is not None:
        reply["usage"] = {"type": "duration", "seconds": math.ceil(transcript["duration"])}
    return reply | transcript if form.response_format == "verbose_json" else reply


def _description() -> Json:
    form = AudioForm.model_json_schema()
    form["properties"]["file"] = {"type": "string", "format": "binary"}
    description = documented(example_reply={"text": " Hello.", "finish_reason": "stop"}, events=True)
    description["responses"]["200"]["content"]["text/plain"] = {}
    content = {"multipart/form-data": {"schema": form | {"required": ["file"]}}}
    return description | {"requestBody": {"required": True, "content": content}}


@router.post("/v1/audio/transcriptions", openapi_extra=_description())
async def transcribe(context: ContextDep) -> Response:
    """Write a recording down, in its own language."""
    return await _answer(context, translate=False)


@router.post("/v1/audio/translations", openapi_extra=_description())
async def translate(context: ContextDep) -> Response:
    """Write a recording down in English."""
    return await _answer(context, translate=True)


async def _answer(context: Context, *, translate: bool) -> Response:
    request, gateway = context.request, context.gateway
    await context.spend()
    fields, file = await _receive(request, min(MAX_RECORDING_BYTES, gateway.fleet.gateway.max_body_bytes))
    form = _read_form(fields)
    name = model_in({"model": form.model}, gateway.only_model)
    model = await gateway.session.model(gateway.adapters.get(name, name))
    job = _build(form, file, translate=translate, lora=name if name in gateway.adapters else None)
    call = BlockingCall(context, model.name, [job], context.job_options(priority=priority_of(form.priority)))
    if form.stream:
        return call.stream(_TranscriptEvents())
    _, [result] = await call.results()
    if form.response_format == "text":
        return with_request_id(request.scope, PlainTextResponse(result["text"]))
    return JsonResponse(_render(form, result))


async def _receive(request: Request, limit: int) -> tuple[dict[str, str], str]:
    """The form's fields, and its file as base64."""
    boundary, file = boundary_of(request.headers.get("content-type")), io.BytesIO()
    upload = Upload(file, limit)
    try:
        await upload.receive(body_chunks(request, limit + FORM_BYTES), boundary)
    except OutOfRoom:
        raise HttpError(413, f"the file is over the limit of {limit} bytes", "body_too_large") from None
    if not upload.size:
        raise InvalidRequest("file is required, and must not be empty")
    return upload.fields, await asyncio.to_thread(pybase64.b64encode_as_string, file.getvalue())


class _TranscriptEvents(Encoder):
    """OpenAI's events. Each also has the `choices` that clients of `vllm serve` read."""

    def deltas(self, deltas: list[Json]) -> bytes:
        texts = [delta["text"] for delta in deltas if delta.get("text")]
        return b"".join(
            event({"type": "transcript.text.delta", "delta": text, "choices": [{"delta": {"content": text}}]})
            for text in texts
        )

    def result(self, result: Json) -> bytes:
        usage = usage_of(result)
        usage |= {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
        choice = {"delta": {"content": ""}, "finish_reason": result["choices"][0]["finish_reason"]}
        done = {"type": "transcript.text.done", "text": result["text"], "choices": [choice]}
        return event(done | {"usage": usage | {"type": "tokens"}}) + DONE
