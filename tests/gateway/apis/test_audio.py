"""Uploads and reply formats, on the fake engine. tests/vllm/generating/test_audio.py has real speech."""

import base64
import os

import openai
import pytest

from tests.gateway.support import events_of
from tests.support import eventually

FILE = ("a.wav", b"sound")


def keys_holding(stack, recording):
    encoded = base64.b64encode(recording)
    found = []
    for key in stack.redis.scan_iter():
        if stack.redis.type(key) == b"string" and encoded in (stack.redis.get(key) or b""):
            found.append(key)
    return found


def test_an_upload_goes_when_its_job_ends_and_expires_if_the_engine_failed(http, stack):
    def send(prompt):
        recording = os.urandom(9000)
        form = {"data": {"model": "chat", "prompt": prompt}, "files": {"file": recording}}
        reply = http.post("/v1/audio/transcriptions", headers={"Idempotency-Key": f"audio {prompt}"}, **form)
        return reply.status_code, recording

    status, answered = send("fine")
    assert (status, keys_holding(stack, answered)) == (200, [])
    status, failed = send("FAIL")
    [kept_for_a_replay] = eventually(lambda: keys_holding(stack, failed))
    assert status == 500 and 0 < stack.redis.ttl(kept_for_a_replay) <= 86_400
    assert not [path for path in stack.folder.rglob("*") if path.is_file() and failed in path.read_bytes()]


def test_a_stream_serves_the_clients_of_openai_and_of_vllm(http):
    form = {"data": {"model": "chat", "stream": "true"}, "files": {"file": FILE}}
    with http.stream("POST", "/v1/audio/transcriptions", **form) as reply:
        *deltas, done, end = (event.data for event in events_of(reply))
    assert "".join(delta["delta"] for delta in deltas) == done["text"] == " (a recording)"
    assert "".join(event["choices"][0]["delta"]["content"] for event in (*deltas, done)) == done["text"]
    assert end == "[DONE]"


def test_a_transcript_that_was_cut_short_says_so(sdk):
    cut = sdk.audio.transcriptions.create(model="chat", file=FILE, extra_body={"max_completion_tokens": 1})
    assert cut.finish_reason == "length"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"file": ("a.wav", b"")}, "must not be empty"),
        ({"response_format": "srt"}, "response_format"),
        (
            {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]},
            "granularities",
        ),
        ({"timestamp_granularities": ["segment"]}, "needs the response_format verbose_json"),
        ({"include": ["logprobs"]}, "include"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_what_cannot_be_given_is_refused(sdk, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        sdk.audio.transcriptions.create(**{"model": "chat", "file": FILE} | fields)


def test_a_file_past_the_limit_is_refused(sdk):
    with pytest.raises(openai.APIStatusError, match="the file is over the limit of 100000 bytes") as refusal:
        sdk.audio.transcriptions.create(model="chat", file=("a.wav", bytes(100_001)))
    assert refusal.value.status_code == 413
