"""Audio files in a run, on the fake engine. tests/vllm/generating/test_audio.py has real speech."""

import base64

import pytest

from stokehold import InvalidRequest
from stokehold_core.jobs.limits import MAX_RECORDING_BYTES
from tests.bulk.reading import open_input, rows_of

GENERATE = {"task": "generate"}


def test_each_recording_is_a_row_and_one_that_cannot_be_sent_fails_alone(tmp_path):
    files = {"a.wav": b"sound", "b.mp3": b"", "c.flac": bytes(MAX_RECORDING_BYTES + 1), "d.png": b"image"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    input = open_input(tmp_path, audio=True, template="Names: Ada.", **GENERATE)
    whole, empty, large = rows_of(input)
    recording, prompt = whole["input"][0]["content"]
    assert base64.b64decode(recording["audio_url"]["url"].partition(",")[2]) == b"sound"
    assert prompt["text"] == "Names: Ada."
    assert (empty["error"], large["error"]) == ("it is empty", "it is over the limit of 25 MiB: split it")
    assert input.left_out == {"d.png": "it is read with --images"}


def test_an_update_sends_only_the_recording_that_changed(fleet, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in ("a", "b"):
        (folder / f"{name}.wav").write_text(name)
    assert fleet.client.run(folder, tmp_path / "out", model="m", audio=True).ok == 2
    (folder / "b.wav").write_text("another")
    before = fleet.engine_calls()
    fleet.client.run(folder, tmp_path / "out", model="m", audio=True, update=True)
    assert fleet.engine_calls() == before + 1


def test_a_recording_cannot_be_embedded(fleet, tmp_path):
    (tmp_path / "a.wav").write_text("a")
    with pytest.raises(InvalidRequest, match="audio needs task generate"):
        fleet.client.run(tmp_path / "a.wav", tmp_path / "out", model="m", task="embed")
