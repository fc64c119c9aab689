"""A run on the sentence-transformers back end, beside that library's own loop, from Parquet to Parquet.

    python -m benchmarks.embedding.library --model sentence-transformers/all-mpnet-base-v2 --documents 1000

Both sides are warm, take turns on the same device, and must give the same answers to every document.
A folder with no weights gets random ones.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import sentence_transformers
import torch
from transformers import AutoConfig, AutoTokenizer, pipeline

from benchmarks.embedding.data import SHARED_ROWS, Corpus, is_cross_encoder, prepare_model, vector_table
from benchmarks.support.common import Report, running_fleet, wait_until_warm
from stokehold import Client

_COLUMNS = {"embed": "embedding", "classify": "probs", "score": "score"}


def own_loop(model: Any, task: str, batch_size: int, source: Path, target: Path) -> None:
    rows = pq.read_table(source).to_pydict()
    if task == "embed":
        outputs = model.encode(rows["text"], batch_size=batch_size, convert_to_tensor=True)
    elif task == "score":
        outputs = model.predict(
            list(zip(*rows.values(), strict=True)), batch_size=batch_size, convert_to_tensor=True
        )
    else:  # transformers' pipeline does not sort by length, so that is done for it
        order = np.argsort([len(text) for text in rows["text"]])
        ranked = model(
            [rows["text"][row] for row in order], batch_size=batch_size, top_k=None, truncation=True
        )
        by_label = [{one["label"]: one["score"] for one in labels} for labels in ranked]
        labels = [label for _, label in sorted(model.model.config.id2label.items())]
        outputs = torch.tensor([[by_label[row][label] for label in labels] for row in np.argsort(order)])
    target.mkdir()
    table = vector_table(outputs.float().cpu().numpy().reshape(len(outputs), -1))
    pq.write_table(table.rename_columns([_COLUMNS[task]]), target / "00000.parquet")


def answers(folder: Path, task: str) -> np.ndarray:
    table = pq.read_table(sorted(folder.glob("*.parquet")))
    table = table.sort_by("row") if "row" in table.column_names else table
    return np.array(table[_COLUMNS[task]].to_pylist(), np.float32).reshape(len(table), -1)


def measure(sides: dict[str, Callable[[Path, Path], Any]], corpus: Corpus, task: str, options: Any) -> None:
    report, work = Report(options.json), options.work
    rates: dict[str, list[float]] = {name: [] for name in sides}
    worst = 0.0
    for seed, documents in enumerate(
        [SHARED_ROWS, *[options.documents] * options.rounds]
    ):  # the first warms up
        corpus.write(source := work / f"{seed}.parquet", documents, seed)
        for name, run in sides.items():
            began = time.perf_counter()
            run(source, work / f"{name}-{seed}")
            rates[name] += [documents / (time.perf_counter() - began)] if seed else []
        ours, *others = (answers(work / f"{name}-{seed}", task) for name in sides)
        for theirs in others:
            assert len(ours) == len(theirs) == documents
            lengths = np.maximum(np.linalg.norm(theirs, axis=1), 1)
            worst = max(worst, float((np.linalg.norm(ours - theirs, axis=1) / lengths).max()))
        if not worst <= (1e-3 if options.dtype == "float32" else 0.06):
            raise SystemExit(f"the two sides' answers differ by {worst:.2g} of their length")
    report.add("device", torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    report.add("mean tokens", corpus.mean_tokens)
    report.add("largest difference", f"{worst:.1e}")
    medians = {name: statistics.median(found) for name, found in rates.items()}
    for name, found in rates.items():
        report.add(f"{name}, documents/s", medians[name])
        report.add(f"{name}, each round", [round(rate, 1) for rate in found])
    report.add("ratio to the best loop", medians.pop("stokehold") / max(medians.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", required=True, help="an embedder, reranker or classifier: its id or folder"
    )
    parser.add_argument("--documents", type=int, default=1000, help=f"in each round; at least {SHARED_ROWS}")
    parser.add_argument("--tokens", type=int, default=100, help="in a document, on average")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[32], help="of the loop; the best counts"
    )
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to keep the figures")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="stokehold-benchmark-") as work:
        options.work, folder = Path(work), Path(work, "model")
        limit = prepare_model(options.model, folder, 2 * options.tokens)
        if not (folder / "tokenizer.json").exists():
            AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
        config, precision = AutoConfig.from_pretrained(folder), {"dtype": options.dtype}
        if not is_cross_encoder(config.to_dict()):
            task, model = (
                "embed",
                sentence_transformers.SentenceTransformer(str(folder), model_kwargs=precision),
            )
        elif config.num_labels == 1:
            task, model = "score", sentence_transformers.CrossEncoder(str(folder), model_kwargs=precision)
        else:
            task, model = "classify", pipeline("text-classification", str(folder), **precision)
        table = {"model": str(folder), "backend": "sentence-transformers", "engine": precision}
        with (
            running_fleet({"model": table}, wait=False) as supervisor,
            Client(supervisor.redis_url) as client,
        ):
            wait_until_warm(supervisor)
            run = partial(client.run, model="model", task=task, params={"truncate_prompt_tokens": -1})
            loops = {f"loop of {size}": partial(own_loop, model, task, size) for size in options.batch_sizes}
            corpus = Corpus(folder, options.tokens, limit, pairs=task == "score")
            measure({"stokehold": run} | loops, corpus, task, options)


if __name__ == "__main__":
    main()
