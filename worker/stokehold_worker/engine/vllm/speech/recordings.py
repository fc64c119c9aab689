"""The recordings in a conversation."""

import asyncio
import io
import wave
from collections.abc import Iterator
from typing import Any

import pybase64

from stokehold_core.extras import missing
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import Conversation
from stokehold_worker.engine.vllm.serving import Serving

# FFmpeg also reads playlists, and would open the files and URLs that one names.
_CONTAINERS = "aac,aiff,flac,matroska,mov,mp3,mpeg,ogg,wav"
_NOT_AUDIO = "the recording is not a readable AAC, AIFF, FLAC, M4A, MP3, MP4, MPEG, Ogg, WAV or WebM file"


def parts_of(messages: Conversation) -> Iterator[Any]:
    """Each message's parts. A plain text is one."""
    for message in messages:
        content = message.get("content") or []
        yield from content if isinstance(content, list) else [content]


def is_recording(part: Any) -> bool:
    return isinstance(part, dict) and ("audio_url" in part or "input_audio" in part)


def silence() -> Conversation:
    """A second of it."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000))
    part = {"type": "input_audio", "input_audio": {"data": pybase64.b64encode_as_string(file.getvalue())}}
    return [{"role": "user", "content": [part]}]


async def check_recordings(serving: Serving, messages: Conversation) -> None:
    if serving.llm.model_config.is_multimodal_model:
        for part in filter(is_recording, parts_of(messages)):
            await read_recording(part)


async def read_recording(part: dict[str, Any]) -> bytes:
    """The audio file in a part whose URL, if it has one, is inlined already."""
    if hint := missing("audio"):
        raise InvalidRequest(f"this worker cannot read audio: {hint}")
    return await asyncio.to_thread(_read, part)


def _read(part: dict[str, Any]) -> bytes:
    import av

    if "audio_url" in part and "input_audio" in part:
        raise InvalidRequest("a part holds either audio_url or input_audio")
    try:
        if url := part.get("audio_url"):
            encoded = (url["url"] if isinstance(url, dict) else url).partition(";base64,")[2]
        else:
            encoded = part["input_audio"]["data"]
        file = pybase64.b64decode(encoded, validate=True)
    except (KeyError, TypeError, ValueError):
        raise InvalidRequest("a recording must be base64, in a data: URL or in input_audio.data") from None
    try:
        with av.open(io.BytesIO(file), "r", container_options={"format_whitelist": _CONTAINERS}) as container:
            has_sound = bool(container.streams.audio) and next(container.decode(audio=0), None)
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequest(_NOT_AUDIO) from None
    if not has_sound:  # a model would make words up
        raise InvalidRequest("the recording has no sound")
    return file
