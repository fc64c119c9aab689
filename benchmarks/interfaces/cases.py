"""Each group starts one model on both sides, and gives the cases that use it."""

import io
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from celery import group

from benchmarks.bulk.short_job import EMBED
from benchmarks.support.common import running_fleet
from stokehold import Client, embed_signature
from stokehold_core.celery.app import make_app
from stokehold_gateway.local import LocalGateway

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
LISTENER = "openai/whisper-tiny"
VIEWER = "HuggingFaceTB/SmolVLM-256M-Instruct"

_ANSWER_TOKENS = 12
_PEOPLE = ("The teacher", "My brother", "Our doctor", "The old man", "A young woman", "The driver")
_DEEDS = ("opened the window", "bought some coffee", "played the piano", "read a long story", "lost the keys")
_TIMES = ("in the morning", "last night", "after the meeting", "on the train", "before dinner")


class Case(NamedTuple):
    name: str
    large: int  # inputs; the small size is one
    inputs: Callable[[int, int], Any]  # from their number and a seed
    ours: Callable[[Any], Any]
    plain: Callable[[Any], Any]
    warms_up: bool = True


def sentences(count: int, seed: int) -> list[str]:
    choose = random.Random(seed).choice
    return [f"{choose(_PEOPLE)} {choose(_DEEDS)} {choose(_TIMES)}." for _ in range(count)]


def texts(count: int, seed: int) -> list[str]:
    """No two begin alike, so no cache helps. They have one to three sentences."""
    return [f"{seed}{n}: {' '.join(sentences(1 + n % 3, seed * count + n))}" for n in range(count)]


def python(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def command(*arguments: object) -> str:
    return python("-m", "stokehold_cli", *arguments)


def start(running: ExitStack, model: str, **table: Any) -> tuple[Client, str]:
    url = running.enter_context(running_fleet({"m": {"model": model} | table})).redis_url
    return running.enter_context(Client(url)), url


def answers_in(output: Path, column: str) -> list[Any]:
    rows = pd.read_parquet(output).sort_values(["source", "row"])
    if errors := rows["error"].dropna().tolist():
        raise SystemExit(f"rows failed: {errors[0]}")
    return rows[column].tolist()


def commands(folder: Path, running: ExitStack) -> Iterator[Case]:
    script = "import argparse; argparse.ArgumentParser().parse_args()"
    yield Case(
        "--help",
        1,
        lambda *_: None,
        lambda _: "usage" in command("--help").lower(),
        lambda _: "usage" in python("-c", script, "--help"),
    )
    _, url = start(running, "fake", backend="fake", gpus=[])
    command("pause", "m", "--redis-url", url)
    app, queued = make_app(url), []

    def fill_queue(count: int, _: int) -> None:
        while len(queued) < count:
            queued.append(app.send_task("stokehold.embed", kwargs={"input": "a"}, queue="stokehold.m").id)

    script = "import redis, sys; print(redis.from_url(sys.argv[1]).llen('stokehold.m'))"
    yield Case(
        "status",
        2500,
        fill_queue,
        lambda _: json.loads(command("status", "--json", "--redis-url", url))["models"][0]["waiting"],
        lambda _: int(python("-c", script, url)),
    )


def embedding(folder: Path, running: ExitStack) -> Iterator[Case]:
    from openai import OpenAI
    from sentence_transformers import SentenceTransformer

    client, url = start(running, EMBEDDER)
    gateway = running.enter_context(LocalGateway(url, {"models": {}}, folder)).wait_until_ready()
    openai, app = OpenAI(base_url=f"{gateway.url}/v1", api_key="none"), make_app(url)
    app.set_current()
    source, ours, theirs = folder / "in.parquet", folder / "ours", folder / "theirs"

    def single_jobs(texts: list[str]) -> Any:
        return [job.result().vectors[0] for job in [client.embed("m", text) for text in texts]]

    def mapped(texts: list[str]) -> Any:
        return client.map(pd.DataFrame({"text": texts}), model="m", progress=False)["embedding"].tolist()

    def signatures(texts: list[str]) -> Any:
        # Celery polls for a group's results, by default twice a second.
        results = group([embed_signature("m", text) for text in texts]).delay().get(interval=0.005)
        return [result["vectors"][0] for result in results]

    def over_http(texts: list[str]) -> Any:
        return [item.embedding for item in openai.embeddings.create(model="m", input=texts).data]

    def batch_api(texts: list[str]) -> Any:
        route = {"method": "POST", "url": "/v1/embeddings"}
        lines = [route | {"custom_id": text, "body": {"model": "m", "input": text}} for text in texts]
        file = openai.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        batch = openai.batches.create(
            input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
        )
        while (batch := openai.batches.retrieve(batch.id)).status not in ("completed", "failed"):
            time.sleep(0.005)
        answered = map(json.loads, openai.files.content(batch.output_file_id).text.splitlines())
        vectors = {line["custom_id"]: line["response"]["body"]["data"][0]["embedding"] for line in answered}
        return [vectors[text] for text in texts]

    encode = SentenceTransformer(EMBEDDER).encode
    for name, call in {
        "client.embed, a job for each": single_jobs,
        "client.map": mapped,
        "Celery signatures": signatures,
        "/v1/embeddings": over_http,
        "Batch API": batch_api,
    }.items():
        yield Case(name, 200, texts, call, encode)

    def written(count: int, seed: int) -> list[str]:
        pd.DataFrame({"text": texts(count, seed)}).to_parquet(source)
        return texts(count, seed)

    def script(_: object) -> Any:
        python("-c", EMBED, EMBEDDER, source, theirs, "")
        return pd.read_parquet(theirs)["embedding"].tolist()

    def run(_: object) -> Any:
        command("run", source, "-o", ours, "--model", "m", "--overwrite", "--redis-url", url)
        return answers_in(ours, "embedding")

    def embed(texts: list[str]) -> Any:
        return json.loads(command("embed", "m", *texts, "--json", "--redis-url", url))["vectors"]

    yield Case("stokehold run", 200, written, run, script, warms_up=False)
    yield Case("stokehold embed", 1, written, embed, script, warms_up=False)


def generation(folder: Path, running: ExitStack) -> Iterator[Case]:
    from transformers import pipeline

    client, _ = start(running, GENERATOR, engine={"max_model_len": 512})
    write = pipeline("text-generation", GENERATOR, dtype="float32", return_full_text=False)
    write.tokenizer.padding_side = "left"

    def chats(count: int, seed: int) -> Any:
        return [[{"role": "user", "content": f"{text} Why?"}] for text in texts(count, seed)]

    def single_jobs(chats: Any) -> Any:
        jobs = [client.generate("m", chat, max_tokens=_ANSWER_TOKENS, temperature=0) for chat in chats]
        return [job.result().text.strip() for job in jobs]

    def plain(chats: Any) -> Any:
        answers = write(chats, batch_size=16, max_new_tokens=_ANSWER_TOKENS, do_sample=False)
        return [answer["generated_text"].strip() for [answer] in answers]

    yield Case("client.generate, a job for each", 16, chats, single_jobs, plain)


def _files(
    folder: Path, make: Callable[[int, int], Iterator[bytes]], suffix: str
) -> Callable[[int, int], Path]:
    def write(count: int, seed: int) -> Path:
        (files := folder / str(seed)).mkdir()
        for number, content in enumerate(make(count, seed)):
            (files / f"{number:05}{suffix}").write_bytes(content)
        return files

    return write


def audio(folder: Path, running: ExitStack) -> Iterator[Case]:
    import soundfile
    from scipy.signal import resample_poly
    from transformers import pipeline

    client, _ = start(running, LISTENER, engine={"max_num_seqs": 8})
    listen = pipeline("automatic-speech-recognition", LISTENER, dtype="float32")

    def speech(count: int, seed: int) -> Iterator[bytes]:
        for sentence in sentences(count, seed):
            spoken = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "160", "--stdout", sentence])
            samples, rate = soundfile.read(io.BytesIO(spoken))
            soundfile.write(file := io.BytesIO(), resample_poly(samples, 16_000, rate), 16_000, format="WAV")
            yield file.getvalue()

    def run(files: Path) -> Any:
        client.run(files, folder / "out", model="m", audio=True, temperature=0, overwrite=True)
        return [text.strip() for text in answers_in(folder / "out", "text")]

    def plain(files: Path) -> Any:
        sounds = [soundfile.read(file, dtype="float32")[0] for file in sorted(files.iterdir())]
        return [
            heard["text"].strip() for heard in listen(sounds, batch_size=8, generate_kwargs={"num_beams": 1})
        ]

    yield Case("client.run, audio", 8, _files(folder, speech, ".wav"), run, plain)


def images(folder: Path, running: ExitStack) -> Iterator[Case]:
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    question = "What colours are in this picture?"
    one_tile = {"do_image_splitting": False}  # at its usual 17, a small CPU takes a minute for an image
    network = AutoModelForImageTextToText.from_pretrained(VIEWER, dtype="float32")
    processor = AutoProcessor.from_pretrained(VIEWER)
    engine = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    client, _ = start(running, VIEWER, engine=engine | {"mm_processor_kwargs": one_tile})

    def pictures(count: int, seed: int) -> Iterator[bytes]:
        for colours in np.random.default_rng(seed).integers(0, 256, (count, 2, 2, 3), np.uint8):
            Image.fromarray(colours).resize((1024, 1024)).save(file := io.BytesIO(), "PNG")
            yield file.getvalue()

    def run(files: Path) -> Any:
        options = {"template": question, "temperature": 0, "max_tokens": _ANSWER_TOKENS, "overwrite": True}
        client.run(files, folder / "out", model="m", images=True, **options)
        answers, lengths = (answers_in(folder / "out", name) for name in ("text", "prompt_tokens"))
        return [[answer.strip() for answer in answers], lengths]

    def plain(files: Path) -> Any:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        seen = [[Image.open(file)] for file in sorted(files.iterdir())]
        prompts = [processor.apply_chat_template(chat, add_generation_prompt=True)] * len(seen)
        inputs = processor(text=prompts, images=seen, return_tensors="pt", **one_tile)
        length = inputs.input_ids.shape[1]
        written = network.generate(**inputs, max_new_tokens=_ANSWER_TOKENS, do_sample=False)[:, length:]
        answers = processor.batch_decode(written, skip_special_tokens=True)
        return [[answer.strip() for answer in answers], [length] * len(seen)]

    yield Case("client.run, images", 4, _files(folder, pictures, ".png"), run, plain)


GROUPS = {each.__name__: each for each in (commands, embedding, generation, audio, images)}
