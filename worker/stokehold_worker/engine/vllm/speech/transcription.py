"""A generate job that writes a recording down. vLLM's handler decodes it and prompts the model."""

import io
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import numpy as np
from fastapi import UploadFile
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams, Transcription
from stokehold_core.jobs.requests import Conversation, GenerateRequest
from stokehold_core.jobs.results import Choice, Transcript, Usage
from stokehold_worker.engine.interface import Context, Delta, Generation
from stokehold_worker.engine.vllm.call import Call, accepted
from stokehold_worker.engine.vllm.generating.answer import check_finish
from stokehold_worker.engine.vllm.serving import Serving
from stokehold_worker.engine.vllm.speech.recordings import is_recording, parts_of, read_recording
from stokehold_worker.engine.vllm.speech.timestamps import Timeline
from stokehold_worker.engine.vllm.speech.whisper_rules import FIRST_TIMESTAMP, logits_processors

_SAMPLING = (
    "frequency_penalty", "min_p", "presence_penalty", "repetition_penalty", "seed", "temperature",
    "top_k", "top_p",
)  # fmt: skip
_PARAMS = (*_SAMPLING, "cache_salt", "extra", "lora", "max_tokens", "stream", "transcription")
_WHISPER_OPENING = 4  # tokens, which name the language and the task
_INPUT = "a transcription's input is a conversation with one recording, and at most some text to guide it"


async def transcribe(
    serving: Serving, request: GenerateRequest, context: Context, on_delta: Callable[[Delta], None] | None
) -> Generation:
    if "transcription" not in serving.tasks:
        raise InvalidRequest(f"model {serving.model.name!r} cannot transcribe")
    for name in request.params.given():
        if name not in _PARAMS:
            raise InvalidRequest(f"{name} does not apply to a transcription")
    if not request.is_chat:
        raise InvalidRequest(_INPUT)
    call = _TranscribeCall(serving, request.params, context)
    try:
        with call.refusals():
            return await call.run(request.input, on_delta)
    except BaseException:
        await call.abort()
        raise


class _TranscribeCall(Call):
    def __init__(self, serving: Serving, params: GenerateParams, context: Context) -> None:
        super().__init__(serving, params, context)
        self.params = params
        self._request_ids: list[str] = []
        self._prompt_tokens = self._completion_tokens = 0
        self._finish_reason = "stop"
        self._guide: list[int] = []  # tokens that go before each clip's prompt
        self._zero: int | None = None  # with timestamps, the token <|0.00|>
        self._last: Any = None  # the latest clip's output

    async def run(self, conversation: Any, on_delta: Callable[[Delta], None] | None) -> Generation:
        options, handlers = self.params.transcription or Transcription(), self.serving.handlers
        if on_delta and options.timestamps:
            raise InvalidRequest("a transcription with timestamps cannot be streamed")
        recording, prompt = _recording_and_prompt(await self.serving.access.inline_media(conversation))
        tokens = self.serving.tokens
        tokens.check_size([prompt])
        audio = await read_recording(recording)
        # vLLM 0.26 misspells this token of Whisper's, so we write the prompt ourselves.
        if prompt.strip() and len(previous := tokens.plain_ids("<|startofprev|>")) == 1:
            text, prompt = f" {prompt.strip()}", ""
            self._guide = previous + await tokens.run(
                self.context.priority, len(text), tokens.plain_ids, text
            )
            tokens.check_fit(self._guide, reserved=_WHISPER_OPENING + 1)  # or the engine would end
        fields = self.params.model_dump(include=set(_SAMPLING), exclude_none=True) | {
            "file": UploadFile(io.BytesIO(audio)),
            "language": options.language,
            "max_completion_tokens": self.params.max_tokens,
            "prompt": prompt,
            "response_format": "json",
            "stream": on_delta is not None,
        }
        if options.translate:
            for name in fields.keys() - TranslationRequest.model_fields.keys():
                raise InvalidRequest(f"{name} does not apply to a translation")
            body = self.body(TranslationRequest, fields)
            handler = self.through(handlers.openai_serving_translation)
            create = handler.create_translation
        else:
            body = self.body(TranscriptionRequest, fields)
            handler = self.through(handlers.openai_serving_transcription)
            create = handler.create_transcription

        async def respond() -> Any:
            async with self.tokenizer_slot():
                return accepted(await create(audio, body, None))

        if options.timestamps:
            whole = await self._with_times(handler, audio, respond)
        elif on_delta:
            whole = await self._relay(await respond(), on_delta)
        else:
            whole = (await respond()).model_dump()
        transcript = Transcript(
            language=body.language,  # the handler writes there what it detects
            duration=whole.get("duration") or whole.get("usage", {}).get("seconds"),
            segments=whole.get("segments"),
        )
        choice = Choice(text=whole["text"], finish_reason=self._finish_reason)
        usage = Usage(prompt_tokens=self._prompt_tokens, completion_tokens=self._completion_tokens)
        return Generation([choice], usage, transcript=transcript)

    async def _with_times(
        self, handler: Any, audio: bytes, respond: Callable[[], Awaitable[Any]]
    ) -> dict[str, Any]:
        if not handler.model_cls.supports_segment_timestamp:
            raise InvalidRequest(f"model {self.serving.model.name!r} gives no timestamps")
        async with self.tokenizer_slot():
            clips, duration = await handler._decode_and_chunk_speech_async(audio)
        samples, rate = np.concatenate(clips), int(handler.asr_config.sample_rate)
        tokenizer = self.serving.tokens.tokenizer
        [self._zero] = self.serving.tokens.plain_ids("<|0.00|>")
        timeline = Timeline(duration, self._zero, tokenizer.decode)

        async def next_window(audio: bytes) -> tuple[list[Any], float]:
            return [window], len(window) / rate

        handler._decode_and_chunk_speech_async = next_window
        while not timeline.is_complete:
            window = samples[round(timeline.position * rate) :][: handler.asr_config.max_audio_clip_s * rate]
            await respond()
            steps = zip(self._last.token_ids, self._last.logprobs, strict=True)
            written = [
                (token, step[token].logprob) for token, step in steps if token != tokenizer.eos_token_id
            ]
            timeline.add(written, len(window) / rate, self.params.temperature or 0)
        text = "".join(segment["text"] for segment in timeline.segments)
        return {"text": text, "duration": duration, "segments": timeline.segments}

    async def _relay(
        self, events: AsyncGenerator[str, None], on_delta: Callable[[Delta], None]
    ) -> dict[str, Any]:
        pieces = []

        def on_choice(choice: dict[str, Any]) -> None:
            if text := choice["delta"].get("content"):
                pieces.append(text)
                on_delta({"index": 0, "text": text})

        await self.read_stream(events, on_choice)
        on_delta({"index": 0, "finish_reason": self._finish_reason})
        return {"text": "".join(pieces)}

    async def generate(
        self, prompt: Any, sampling: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        """What the handler calls for each clip, and to detect the language, in place of the engine's own."""
        detects_language = sampling.allowed_token_ids is not None
        if not detects_language:
            self._adjust(prompt.get("decoder_prompt", prompt), sampling)
        self._request_ids.append(request_id)
        outputs = self.serving.llm.generate(prompt, sampling, request_id, **self.options(options))
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not detects_language:
                        self._count(output)
                    yield output
        except Exception as error:
            self.failure = error
            if not self.params.stream or detects_language:
                raise

    def _adjust(self, prompt: Any, sampling: Any) -> None:
        if self.salt:
            prompt["cache_salt"] = self.salt
        ids = prompt["prompt_token_ids"] = self._guide + prompt["prompt_token_ids"]
        if self._zero is not None:
            # The last token is <|notimestamps|>. With no rules to make the model write a time, we write one.
            ids[-1:] = [] if logits_processors(self.serving.llm.model_config) else [self._zero]
            sampling.logprobs, sampling.extra_args = 0, {FIRST_TIMESTAMP: self._zero}

    def _count(self, output: Any) -> None:
        [piece] = output.outputs
        self._last = piece
        check_finish(piece)
        self._completion_tokens += len(piece.token_ids)
        if output.finished:
            self._prompt_tokens += len(output.prompt_token_ids)
        if piece.finish_reason == "length":
            self._finish_reason = "length"

    async def abort(self) -> None:
        if self._request_ids and not self.serving.llm.errored:
            await self.serving.llm.abort(self._request_ids)


def _recording_and_prompt(messages: Conversation) -> tuple[dict[str, Any], str]:
    parts = list(parts_of(messages))
    recordings = list(filter(is_recording, parts))
    texts: list[Any] = [
        part.get("text") if isinstance(part, dict) else part for part in parts if not is_recording(part)
    ]
    if len(recordings) != 1 or not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(_INPUT)
    return recordings[0], " ".join(texts)
