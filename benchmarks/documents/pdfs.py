"""Pages per second from PDFs to vectors: the fleet against a loop that extracts, chunks and embeds in turn.

    python -m benchmarks.documents.pdfs --model ID_OR_FOLDER

Both sides load at once, each in its own process. They are then timed in turn, on new PDFs in each round.
It fails unless both embedded the same text.
"""

import argparse
import contextlib
import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pypdfium2

from benchmarks.documents.files import pdf
from benchmarks.embedding.__main__ import engine_arguments
from benchmarks.embedding.contenders import FLEET_MODEL, Fleet, Vllm
from benchmarks.embedding.data import Corpus, prepare_model, vector_table
from benchmarks.embedding.watch import first_gpu
from benchmarks.support.common import Report
from benchmarks.support.remote import Remote

PAGES, PAGE_TOKENS, CHUNK_TOKENS = 10, 650, 250
_TIMEOUT = 600


class FleetOnPdfs(Fleet):
    def embed(self, folder: Path, target: Path) -> int:
        """Returns how many PDFs it took, which is all."""
        options = {"documents": True, "chunk_tokens": CHUNK_TOKENS, "keep": "text"}
        summary = self._client.run(folder, target, model=FLEET_MODEL, task="embed", **options)
        assert not summary.failed, summary.first_error
        return len(list(folder.iterdir()))


class Loop(Vllm):
    """The same PDF library. A batch is tokenised once, on all cores, and cut with no regard to sentences."""

    def embed(self, folder: Path, target: Path, seconds: float, batch: int) -> int:
        """Stops at the first batch's end after so many seconds. Returns how many PDFs it took."""
        target.mkdir()
        paths, done, stop = sorted(folder.iterdir()), 0, time.perf_counter() + seconds
        while done < len(paths) and (not done or time.perf_counter() < stop):
            some = paths[done : done + batch]
            pq.write_table(self._rows(some), target / f"{done:05}.parquet", compression="none")
            done += len(some)
        return done

    def _rows(self, paths: list[Path]) -> pa.Table:
        places, texts = [], []
        for path in paths:
            with contextlib.closing(pypdfium2.PdfDocument(path)) as document:
                for number, page in enumerate(document, 1):
                    places.append({"source": path.name, "page": number})
                    texts.append(page.get_textpage().get_text_range())
        tokenizer = self._tokenizer.backend_tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        rows, prompts = [], []
        for place, text, page in zip(places, texts, tokenizer.encode_batch(texts), strict=True):
            ids, offsets, is_special = page.ids, page.offsets, page.special_tokens_mask
            first, last = is_special.index(0), len(ids) - is_special[::-1].index(0)
            for start in range(first, last, CHUNK_TOKENS):
                end = min(start + CHUNK_TOKENS, last)
                prompt = ids[:first] + ids[start:end] + ids[last:]
                span = offsets[start][0], offsets[end][0] if end < last else len(text)
                rows.append(place | {"text": text[slice(*span)], "prompt_tokens": len(prompt)})
                prompts.append({"prompt_token_ids": prompt})
        outputs = self._llm.encode(prompts, pooling_task="embed", use_tqdm=False)
        vectors = vector_table(np.stack([output.outputs.data.float().numpy() for output in outputs]))
        return pa.Table.from_pylist(rows).append_column("embedding", vectors["embedding"])


def write_pdfs(corpus: Corpus, folder: Path, count: int, seed: int) -> Path:
    folder.mkdir()
    corpus.write(folder.with_suffix(".parquet"), count * PAGES, seed)
    texts = pq.read_table(folder.with_suffix(".parquet"))["text"].to_pylist()
    for index in range(count):
        (folder / f"{index:05}.pdf").write_bytes(pdf(texts[index * PAGES : (index + 1) * PAGES]))
    return folder


def timed(side: Remote, folder: Path, target: Path, **options: Any) -> dict[str, float]:
    began = time.perf_counter()
    pages = PAGES * side.send("embed", folder, target, **options).wait(_TIMEOUT)
    seconds = time.perf_counter() - began
    rows = pq.read_table(target, columns=["source", "page", "prompt_tokens"])
    assert len(rows.group_by(["source", "page"]).aggregate([])) == pages, "some pages have no vector"
    return {
        "pages per second": round(pages / seconds, 1),
        "seconds": round(seconds, 1),
        "chunks per page": round(len(rows) / pages, 2),
        "tokens per page": round(rows["prompt_tokens"].to_numpy().sum() / pages),
    }


def work_by_page(target: Path) -> dict[tuple[str, int], tuple[int, int]]:
    """The letters and digits, and the tokens, that have a vector."""
    rows = pq.read_table(target, filters=pc.field("embedding").is_valid())
    letters = pc.count_substring_regex(rows["text"], r"[\pL\pN]")
    sums = rows.append_column("letters", letters).group_by(["source", "page"])
    pages = sums.aggregate([("letters", "sum"), ("prompt_tokens", "sum")]).to_pylist()
    return {
        (page["source"], page["page"]): (page["letters_sum"], page["prompt_tokens_sum"]) for page in pages
    }


def check_same_work(ours: Path, theirs: Path) -> None:
    """On the pages that the loop reached. Other cuts give a few more or fewer tokens."""
    fleet, loop = work_by_page(ours), work_by_page(theirs)
    for page, (letters, tokens) in loop.items():
        if fleet[page][0] != letters or not math.isclose(fleet[page][1], tokens, rel_tol=0.05):
            raise SystemExit(
                f"{page}: Stokehold embedded {fleet[page]} letters and tokens, the loop {loop[page]}"
            )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="an id or folder; with no weights, it gets random ones")
    add("--pdfs", type=int, default=1500, help=f"in a round, of {PAGES} pages each")
    add("--seconds", type=float, default=6, help="after which the loop may stop, and skip the other PDFs")
    add("--batch", type=int, default=64, help="PDFs that the loop embeds in one call")
    add("--rounds", type=int, default=3)
    add("--engine", type=json.loads, default={}, help="more of vLLM's arguments as JSON, for both sides")
    add("--settings", type=json.loads, default={}, help="more of the fleet's model table, as JSON")
    add("--output", type=Path, help="a JSON file for the figures")
    return parser.parse_args()


def measure(args: argparse.Namespace, scratch: Path, stack: contextlib.ExitStack, report: Report) -> None:
    model, on_gpu = scratch / "model", first_gpu() is not None
    limit = prepare_model(args.model, model, CHUNK_TOKENS)
    engine = engine_arguments(json.loads((model / "config.json").read_text()), limit, on_gpu) | args.engine
    fleet = Remote(FleetOnPdfs, model, engine, {"gpus": [0] if on_gpu else []} | args.settings)
    stack.callback(fleet.kill)
    loop = Remote(Loop, model, engine)
    stack.callback(loop.kill)
    corpus = Corpus(model, PAGE_TOKENS, 1000)
    counts = [min(args.pdfs, args.batch), *[args.pdfs] * args.rounds]
    folders = [write_pdfs(corpus, scratch / f"in-{n}", count, n + 1) for n, count in enumerate(counts)]
    sides = {"Stokehold": (fleet, {}), "loop": (loop, {"seconds": args.seconds, "batch": args.batch})}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for side in (fleet, loop):
        side.wait(_TIMEOUT)
    for number, folder in enumerate(folders):
        for name, (side, options) in sides.items():
            figures = timed(side, folder, scratch / f"{name}-{number}", **options)
            report.add(f"{name}, round {number}" if number else f"{name}, warming up", figures)
            rates[name].append(figures["pages per second"])
        check_same_work(*(scratch / f"{name}-{number}" for name in sides))
    ours, theirs = (statistics.median(rates[name][1:]) for name in sides)
    report.add("median pages per second", {"Stokehold": ours, "loop": theirs})
    report.add("Stokehold / loop", ours / theirs)


def main() -> None:
    args, began = parse_arguments(), time.monotonic()
    report = Report(args.output)
    with tempfile.TemporaryDirectory(prefix="stokehold-pdfs-") as scratch, contextlib.ExitStack() as stack:
        measure(args, Path(scratch), stack, report)
    report.add("seconds in all", time.monotonic() - began)


if __name__ == "__main__":
    main()
