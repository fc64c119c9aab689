"""whisper-tiny writes down speech that espeak-ng makes."""

import base64
import io
import json
import re
import subprocess
import sys
from itertools import accumulate, pairwise

import openai
import pytest

from stokehold import InvalidRequest
from stokehold.local import survey
from tests.gateway.support import said
from tests.support import eventually
from tests.tools import tool
from tests.vllm.conftest import PATIENCE

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

GREETING = "Hello, how are you today?"
THANKS = "Thank you very much for listening."
SENTENCES = {  # each with a word that whisper-tiny never mishears
    "Please open the window and close the door.": "window",
    "Our teacher tells us a new story every day.": "story",
    "We are going to the market in the morning.": "market",
    "The train leaves the station in the evening.": "station",
    "He is learning to play the piano.": "piano",
    "I would like a cup of coffee with milk.": "coffee",
}


def speech(text, voice="en-us"):
    """A WAV file."""
    import soundfile

    command = [tool("espeak-ng"), "-v", voice, "-s", "160", "--stdout", text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)))
    soundfile.write(file := io.BytesIO(), samples, rate, format="WAV")
    return file.getvalue()


def joined(*recordings, pause):
    import numpy as np
    import soundfile

    sounds = [soundfile.read(io.BytesIO(recording)) for recording in recordings]
    rate = sounds[0][1]
    pieces = [piece for samples, _ in sounds for piece in (samples, np.zeros(pause * rate))]
    soundfile.write(file := io.BytesIO(), np.concatenate(pieces[:-1]), rate, format="WAV")
    return file.getvalue()


def converted(recording, container, codec):
    import av

    with av.open(io.BytesIO(recording)) as source, av.open(file := io.BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, rate=48_000)
        for frame in (*source.decode(audio=0), None):
            target.mux(stream.encode(frame))
    return file.getvalue()


def words(text):
    return re.findall(r"\w+", text.lower())


def heard(recording):
    return said([{"type": "input_audio", "input_audio": {"data": base64.b64encode(recording).decode()}}])


@pytest.fixture(scope="module")
def audio(whisper, gateway_url):
    with openai.OpenAI(
        base_url=f"{gateway_url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE
    ) as sdk:
        yield sdk.audio


@pytest.fixture(scope="module")
def transcribe(audio):
    return lambda file, **options: audio.transcriptions.create(model="whisper", file=file, **options)


def test_the_words_are_right_as_json_as_text_streamed_and_from_the_library(transcribe, whisper):
    recording = speech(GREETING)
    whole = transcribe(recording)
    assert words(whole.text) == words(GREETING)
    assert 1 <= whole.usage.seconds <= 4
    assert transcribe(recording, response_format="text") == whole.text
    *deltas, done = transcribe(recording, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == whole.text
    result = whisper.generate(heard(recording))
    assert (result.text, result.transcript.language) == (whole.text, "en")
    assert done.usage.output_tokens == result.usage.completion_tokens > len(words(GREETING))


@pytest.mark.parametrize(
    ("container", "codec"), [("mp3", "mp3"), ("flac", "flac"), ("mp4", "aac"), ("webm", "libopus")]
)
def test_compressed_files_give_the_same_words(transcribe, container, codec):
    recording = converted(speech(GREETING), container, codec)
    assert words(transcribe(recording, language="en").text) == words(GREETING)


def test_a_recording_longer_than_one_clip_comes_whole_with_its_times(transcribe):
    recording = joined(speech(GREETING), speech(THANKS), pause=28)
    timed = transcribe(recording, language="en", response_format="verbose_json")
    assert words(timed.text) == words(f"{GREETING} {THANKS}")
    assert timed.segments[0].start < 1 and 29 < timed.segments[-1].start < timed.duration < 36


def test_unbroken_speech_loses_no_words_between_clips_and_its_times_do_not_drift(transcribe):
    import soundfile

    sentences = list(SENTENCES) * 8
    recordings = list(map(speech, sentences))
    starts = accumulate((soundfile.info(io.BytesIO(one)).duration for one in recordings), initial=0)
    timed = transcribe(joined(*recordings, pause=0), language="en", response_format="verbose_json")
    assert timed.duration > 100
    found = [(word, one) for one in timed.segments for word in words(one.text) if word in SENTENCES.values()]
    assert [word for word, _ in found] == list(SENTENCES.values()) * 8
    for (_, segment), (start, end) in zip(found, pairwise(starts), strict=True):
        assert segment.start - 1 < start and end < segment.end + 1
    assert len(timed.segments) > 10
    assert len(words(timed.text)) == pytest.approx(len(words(" ".join(sentences))), rel=0.02)


def test_the_language_is_detected_or_obeyed_and_a_translation_is_english(transcribe, audio):
    recording = speech("Muchas gracias, buenos días.", voice="es")
    detected = transcribe(recording, response_format="verbose_json")
    assert detected.language == "es" and "gracias" in words(detected.text)
    assert (
        transcribe(recording, language="ru", extra_body={"max_completion_tokens": 20}).text != detected.text
    )
    assert "thank" in audio.translations.create(model="whisper", file=recording).text.lower()


@pytest.mark.parametrize("format", ["json", "verbose_json"])
def test_a_prompt_guides_the_spelling(transcribe, format):
    recording = speech("Hello Catherine, how are you today?")
    assert "Catherine" in transcribe(recording, response_format=format).text
    guided = transcribe(recording, prompt="Kathryn and John", response_format=format)
    assert words(guided.text) == words("Hello Kathryn, how are you today?")


def test_max_tokens_cuts_the_text(whisper):
    plain, cut = (whisper.generate(heard(speech(GREETING)), max_tokens=most) for most in (None, 2))
    assert (cut.choices[0].finish_reason, plain.choices[0].finish_reason) == ("length", "stop")


def test_bad_input_fails_alone(transcribe, whisper):
    recording = speech(GREETING)
    for file, options, cause in [
        (b"not a sound", {}, "not a readable"),
        (recording[:44], {}, "no sound"),
        (joined(recording, recording, pause=600), {}, "limit"),
        (recording, {"language": "klingon"}, "klingon"),
        (recording, {"prompt": "word " * 500}, "448"),
        (recording, {"prompt": "word " * 500, "stream": True}, "448"),
        (recording, {"response_format": "verbose_json", "stream": True}, "cannot be streamed"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause) as refusal:
            transcribe(converted(file, "flac", "flac") if len(file) > 10**7 else file, **options)
        assert refusal.value.status_code == 400
    for input, params, cause in [
        ("Hi", {}, "one recording"),
        (heard(recording), {"n": 2}, "n does not apply"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            whisper.generate(input, params)
    assert words(transcribe(recording).text) == words(GREETING)


def test_a_playlist_is_not_a_recording(transcribe, site):
    (site.unlisted / "speech.wav").write_bytes(speech(GREETING))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{site.origin}/listed-not/speech.wav\n"
    for file in (playlist, "ffconcat version 1.0\nfile speech.wav\n"):
        with pytest.raises(openai.BadRequestError, match="not a readable"):
            transcribe(file.encode())
    assert "/listed-not/speech.wav" not in site.requested


def test_a_cancelled_recording_leaves_the_engine(whisper):
    recording = converted(joined(*[speech(GREETING)] * 20, pause=26), "flac", "flac")
    job = whisper.client.generate("whisper", heard(recording), stream=True)
    next(job.stream(timeout=PATIENCE))
    job.cancel()
    eventually(lambda: survey(whisper.redis_url)["whisper"].running == 0)
    assert words(whisper.generate(heard(speech(THANKS))).text) == words(THANKS)


def test_a_run_transcribes_a_folder_and_a_bad_file_fails_alone(whisper, tmp_path):
    (folder := tmp_path / "calls").mkdir()
    (folder / "a.wav").write_bytes(speech(GREETING))
    (folder / "b.ogg").write_bytes(b"not a sound")
    (folder / "c.mp3").write_bytes(converted(speech(THANKS), "mp3", "mp3"))
    options = ["--model", "whisper", "--audio", "--param", 'transcription={"timestamps": true}']
    command = ["run", folder, "-o", tmp_path / "out.jsonl", *options, "--redis-url", whisper.redis_url]
    ran = subprocess.run([sys.executable, "-m", "stokehold_cli", *command], capture_output=True, text=True)
    assert (tmp_path / "out.jsonl").exists(), ran.stderr
    rows = {row["source"]: row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    assert [words(rows[name]["text"]) for name in ("a.wav", "c.mp3")] == [words(GREETING), words(THANKS)]
    transcript = rows["a.wav"]["transcript"]
    assert (transcript["language"], transcript["segments"][0]["text"]) == ("en", rows["a.wav"]["text"])
    assert "not a readable" in rows["b.ogg"]["error"]
