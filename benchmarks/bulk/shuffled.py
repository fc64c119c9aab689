"""The prompt tokens that a fleet computes for a million shuffled questions, counted with no GPU.

The run is real, from its files to its output, but a counter takes the place of Redis and the engines. It
deals the tasks to the engines in turn, and each remembers the documents that it has seen most recently.
Each task takes a quarter of a second, which is far quicker than a GPU.
"""

import argparse
import asyncio
import re
import tempfile
import time
from collections import OrderedDict
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.support.common import Report, running_fleet
from benchmarks.support.remote import Remote
from stokehold import Client
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import RowsResult, Usage

FILES = 8
QUESTION_TOKENS, TOKEN_BYTES = 24, 4
CACHED_TOKENS = 393_216  # in each engine: what 48 GiB hold of an 8B model
SLOTS = 504

_TASK_SECONDS = 0.25
_ROWS_PER_GROUP = 4096
_ANSWER = {"text": "", "choices": [{"text": ""}], "usage": {"completion_tokens": 0}}


def write_input(folder: Path, rows: int, questions: int, document_tokens: int, shuffle: bool) -> None:
    """Unshuffled, all documents come with their first question, then all with their second, and so on."""
    order = np.random.default_rng(0).permutation(rows) if shuffle else np.arange(rows)
    letters = np.random.default_rng(1).integers(ord("a"), ord("z"), 2**20, np.uint8).tobytes().decode()
    size = TOKEN_BYTES * document_tokens

    def prompt(number: int) -> str:
        question, document = divmod(number, rows // questions)
        start = document % (len(letters) - size)
        text = f"{document:09} {letters[start : start + size - 10]}"
        return text + f"{question}".ljust(TOKEN_BYTES * QUESTION_TOKENS, "?")

    folder.mkdir()
    schema = pa.schema([("id", pa.int64()), ("prompt", pa.string())])
    for file, numbers in enumerate(np.array_split(order, FILES)):
        with pq.ParquetWriter(folder / f"{file}.parquet", schema, use_dictionary=False) as writer:
            for start in range(0, len(numbers), _ROWS_PER_GROUP):
                some = numbers[start : start + _ROWS_PER_GROUP].tolist()
                writer.write_table(pa.table([some, list(map(prompt, some))], schema=schema))


class CountedRun:
    """In a process of its own, so that the peak of memory is the run's."""

    def __init__(self, engines: int, document_tokens: int) -> None:
        self._caches = cycle([OrderedDict[int, None]() for _ in range(engines)])
        self._document_tokens = document_tokens
        self._sent_at: list[float] = []

    async def _answer(self, model: str, request: RowsRequest) -> RowsResult:
        self._sent_at.append(time.monotonic())
        cache, tokens, hits = next(self._caches), self._document_tokens, 0
        for prompt in request.input:
            document = hash(prompt[: TOKEN_BYTES * tokens])
            hits += document in cache
            cache[document] = None
            cache.move_to_end(document)
            if len(cache) * tokens > CACHED_TOKENS:
                cache.popitem(last=False)
        await asyncio.sleep(_TASK_SECONDS)
        lengths = [len(prompt) // TOKEN_BYTES for prompt in request.input]
        usage = Usage(prompt_tokens=sum(lengths), cached_tokens=hits * tokens)
        return RowsResult(model=model, outputs=[_ANSWER] * len(lengths), prompt_tokens=lengths, usage=usage)

    def run(self, redis_url: str, folder: Path, group_window: int | None) -> dict[str, Any]:
        began = time.monotonic()
        with Client(redis_url) as client, patch.object(Dispatcher, "answer", self._answer):
            options = {
                "model": "m",
                "task": "generate",
                "chat": False,
                "keep": "id",
                "group_window": group_window,
            }
            summary = client.run(folder / "input", folder / "output", **options)
        [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return {
            "tokens computed": summary.prompt_tokens - summary.cached_tokens,
            "tokens in the prompts": summary.prompt_tokens,
            "peak memory, MB": int(peak) * 1024 / 1e6,
            "seconds to the first task": self._sent_at[0] - began,
            "longest pause between tasks, seconds": float(np.diff(self._sent_at).max()),
            "seconds in all": summary.seconds,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=1_000_000)
    add("--questions", type=int, default=8, help="on each document; with 1, nothing is shared")
    add("--document-tokens", type=int, default=500)
    add("--engines", type=int, default=8)
    add("--by-question", action="store_true", help="order the rows by question, and do not shuffle them")
    add("--group-window", type=int, help="as in a run, for comparison")
    add("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    report, documents = Report(args.output), args.rows // args.questions
    rows = documents * args.questions
    model = {"model": "fake", "backend": "fake", "gpus": [], "slots": SLOTS}
    with tempfile.TemporaryDirectory() as scratch, running_fleet({"m": model}) as fleet:
        folder = Path(scratch)
        write_input(folder / "input", rows, args.questions, args.document_tokens, not args.by_question)
        runner = Remote(CountedRun, args.engines, args.document_tokens)
        try:
            runner.wait(600)
            figures = runner.send("run", fleet.redis_url, folder, args.group_window).wait(3600)
        finally:
            runner.kill()
        ids = pq.read_table(folder / "output", columns=["id"])["id"].to_numpy()
        assert np.array_equal(np.sort(ids), np.arange(rows)), "a row is missing or repeated"
    for name, value in figures.items():
        report.add(name, value)
    least = documents * args.document_tokens + rows * QUESTION_TOKENS
    report.add("tokens computed / each prefix once", figures["tokens computed"] / least)


if __name__ == "__main__":
    main()
