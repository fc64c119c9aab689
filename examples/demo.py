"""Starts a stack, runs a generate, an embed and a pool job, prints the answers, and stops."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stokehold import Client

FLEET = Path(__file__).with_name("fleet.toml")
QUESTION = "What do bees make?"
DOCUMENTS = ["Trains run on rails.", "Bees make honey.", "Paris is in France."]


def generate(client: Client) -> None:
    prompt = "What is the capital of France?"
    print(f"\ngenerate: {prompt}\n  ", end="")
    job = client.generate(
        "chat", [{"role": "user", "content": prompt}], max_tokens=40, temperature=0, stream=True
    )
    for event in job.stream():
        print(event.text, end="", flush=True)
    print()


def embed(client: Client) -> None:
    vectors = client.embed("mini", [QUESTION, *DOCUMENTS]).result().vectors
    print(f"\nembed: {len(vectors)} vectors of {vectors.shape[1]} numbers. Likeness to {QUESTION!r}:")
    for document, likeness in zip(DOCUMENTS, vectors[1:] @ vectors[0], strict=True):
        print(f"  {likeness:6.3f}  {document}")


def pool(client: Client) -> None:
    ranked = client.pool("rank", {"query": QUESTION, "documents": DOCUMENTS}, task="rerank").result().data
    print(f"\npool: the best answers to {QUESTION!r}, by a cross-encoder:")
    for item in ranked:
        print(f"  {item['score']:7.3f}  {DOCUMENTS[item['index']]}")


@contextmanager
def stack() -> Iterator[str]:
    """Runs `stokehold up` in a folder of its own, and gives its Redis URL."""
    with tempfile.TemporaryDirectory(prefix="stokehold-demo-") as folder:
        command = [Path(sys.executable).with_name("stokehold"), "up", FLEET, "--data-dir", folder]
        command += ["--port", "0", "--flower-port", "0"]
        environment = os.environ | {"STOKEHOLD_REDIS_URL": ""}  # its own Redis, never a real fleet's
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as up:
            try:
                if not any("is ready" in line for line in up.stdout):
                    sys.exit(up.wait())
                yield Path(folder, "redis-url").read_text()
            finally:
                up.terminate()
                up.wait()


if __name__ == "__main__":
    with stack() as redis_url, Client(redis_url) as client:
        generate(client)
        embed(client)
        pool(client)
    print("\nTo keep a stack running: stokehold up examples/fleet.toml")
