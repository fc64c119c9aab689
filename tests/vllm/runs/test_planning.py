import json
import random
import signal

import pytest

from tests.bulk.command import command
from tests.bulk.files import parquet, records
from tests.support import eventually
from tests.vllm.conftest import PATIENCE

pytestmark = pytest.mark.vllm

CITIES = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
QUESTIONS = ("\nThe capital of {country} is", "\nThe people of {country} speak")
BLOCK = 128  # tokens, which the CPU engine caches together


def document(seed):
    return " ".join(random.Random(seed).choices(["red", "green", "blue", "stone", "river"], k=BLOCK + 2))


def test_several_questions_compute_their_document_once(chat, tmp_path):
    rows = [{"text": document(country), "country": country} for country in list(CITIES)[:2]]
    ask = {"capital": "{text}" + QUESTIONS[0], "language": "{text}" + QUESTIONS[1]}
    options = {"model": chat.name, "chat": False, "temperature": 0, "max_tokens": 1}
    summary = chat.client.run(rows, tmp_path / "out", ask=ask, **options)
    assert summary.cached_tokens == len(rows) * BLOCK
    for row, answered in zip(rows, records(tmp_path / "out"), strict=True):
        for name, template in ask.items():
            assert answered[name] == chat.generate(template.format(**row), temperature=0, max_tokens=1).text
        assert answered["capital"] != answered["language"]


@pytest.mark.slow
def test_grouped_ungrouped_and_killed_runs_give_the_same_rows(chat, tmp_path):
    """Each run has its own salt, so none of them reads another's cache."""
    subjects = [(document(seed), country) for seed, country in enumerate([*CITIES] * 3)]
    for file, question in enumerate(QUESTIONS):
        prompts = [text + question.format(country=country) for text, country in subjects]
        parquet(tmp_path / "in" / f"{file}.parquet", id=range(len(prompts)), prompt=prompts)

    def run(name, *more):
        words = [tmp_path / "in", "-o", tmp_path / f"{name}.jsonl", "--model", chat.name, "--keep", "id"]
        words += ["-p", "temperature=0", "-p", "max_tokens=3", "-p", f"cache_salt={name}", "--batch-size", 2]
        return command(chat.redis_url, *words, "--no-chat", "--json", *more)

    def to_the_end(name, *more):
        with run(name, *more) as process:
            return json.load(process.stdout), records(tmp_path / f"{name}.jsonl")

    _, ungrouped = to_the_end("ungrouped", "--group-window", 0)
    summary, grouped = to_the_end("grouped")
    assert summary["cached_tokens"] == len(subjects) * BLOCK
    output = tmp_path / "killed.jsonl"
    with run("killed") as process:
        eventually(lambda: output.exists() and output.read_bytes().count(b"\n"), PATIENCE)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    summary, killed = to_the_end("killed")
    assert 0 < summary["resumed"] < summary["ok"] == 2 * len(subjects)
    assert grouped == ungrouped == killed
    assert len({row["text"] for row in grouped}) >= 2 * len(CITIES)
