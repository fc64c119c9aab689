"""A short job with no stack up, from the command to its output, against the script that a user would write.

    python -m benchmarks.bulk.short_job --model EMBEDDER
    python -m benchmarks.bulk.short_job --model GENERATOR --rows 200 --timeline

An embedder's script uses sentence-transformers, and a generator's `LLM.chat`, uncompiled, as suits a short
job. A first start finds vLLM's, Triton's and Inductor's caches empty, and a later one as the first left
them. It fails unless both sides gave the same vectors, or read and wrote as many tokens.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.embedding.data import Corpus, prepare_model
from benchmarks.support import timeline
from benchmarks.support.common import Report

ANSWER_TOKENS = 64
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")

EMBED = """
import sys, pandas, sentence_transformers
model, source, target, _ = sys.argv[1:]
frame = pandas.read_parquet(source)
vectors = sentence_transformers.SentenceTransformer(model).encode(list(frame.text), batch_size=256)
pandas.DataFrame({"embedding": list(vectors)}).to_parquet(target)
"""
GENERATE = f"""
import json, sys, pandas, vllm
model, source, target, engine = sys.argv[1:]
chats = [[{{"role": "user", "content": text}}] for text in pandas.read_parquet(source).text]
llm = vllm.LLM(model, enforce_eager=True, **json.loads(engine))
outputs = llm.chat(chats, vllm.SamplingParams(max_tokens={ANSWER_TOKENS}, ignore_eos=True))
rows = [(len(out.prompt_token_ids), len(out.outputs[0].token_ids), out.outputs[0].text) for out in outputs]
pandas.DataFrame(rows, columns=["prompt_tokens", "completion_tokens", "text"]).to_parquet(target)
"""


class Job:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.folder, model, source = folder, folder / "model", folder / "in.parquet"
        is_chat = Path(args.model, "generation_config.json").exists()
        engine = args.engine
        if is_chat:
            model = Path(args.model).absolute()
            engine = ({} if any(model.glob("*.safetensors")) else {"load_format": "dummy"}) | engine
        else:
            prepare_model(args.model, model, 2 * args.tokens)
        Corpus(model, args.tokens, 2 * args.tokens).write(source, args.rows, seed=1)
        ours: list[Any] = ["-m", "stokehold_cli", "run", source, "-o", folder / "ours", "--overwrite"]
        ours += ["-p", f"max_tokens={ANSWER_TOKENS}", "-p", "ignore_eos=true"] if is_chat else []
        if engine or args.table:
            fleet = {"models": {"model": {"model": str(model), "engine": engine} | args.table}}
            (folder / "fleet.json").write_text(json.dumps(fleet))
        ours += ["--fleet", folder / "fleet.json"] if engine or args.table else ["--model", model]
        theirs = ["-c", GENERATE if is_chat else EMBED, model, source, folder / "theirs", json.dumps(engine)]
        self.commands = {"Stokehold": ours, "script": theirs}

    def run(self, side: str, cache: str, **variables: str) -> float:
        env = os.environ | {name: str(self.folder / "caches" / cache / name) for name in _CACHES} | variables
        env |= {"STOKEHOLD_DATA_DIR": str(self.folder), "STOKEHOLD_REDIS_URL": "", "STOKEHOLD_URL": ""}
        command, began = [sys.executable, *map(str, self.commands[side])], time.perf_counter()
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            log = Path(done.stderr.rpartition("the log is ")[2].strip()[:255])
            details = log.read_text()[-5000:] if log.is_file() else ""
            raise SystemExit(f"{side} failed: {done.stderr[-2000:]}{details}")
        return time.perf_counter() - began

    def check_same_work(self) -> None:
        ours, theirs = (
            pq.read_table(self.folder / "ours").sort_by("row"),
            pq.read_table(self.folder / "theirs"),
        )
        for name in set(theirs.column_names) - {"text"}:
            mine, other = (np.array(table[name].to_pylist()) for table in (ours, theirs))
            if mine.shape != other.shape or not np.abs(mine - other).max() <= 0.005:
                raise SystemExit(f"the two sides' {name} differ")

    def print_timeline(self, side: str, cache: str, least_seconds: float) -> None:
        samples, began = self.folder / f"samples-{side}-{cache}-{time.monotonic()}", time.time()
        seconds = self.run(side, cache, **timeline.environment(samples))
        print(f"\n{side}, {seconds:.1f} s; each call's start and length", flush=True)
        print("\n".join(timeline.lines(samples, began, least_seconds)), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder, or an embedder's id; with no weights, it gets random ones")
    add("--rows", type=int, default=5000)
    add("--tokens", type=int, default=100, help="in a row, on average")
    add("--rounds", type=int, default=3)
    add("--timeline", nargs="?", type=float, const=0.2, metavar="SECONDS", help="show calls of this length")
    add("--engine", type=json.loads, default={}, help="vLLM's arguments as JSON, for both sides")
    add("--table", type=json.loads, default={}, help="more of the fleet's model table, as JSON")
    add("--output", type=Path, help="a JSON file for the figures")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    report, seconds = Report(args.output), defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="stokehold-short-") as folder:
        job = Job(args, Path(folder))
        for number in range(args.rounds):
            seconds["script"].append(round(job.run("script", "script"), 2))
            for start in ("first start", "later start"):
                seconds[start].append(round(job.run("Stokehold", str(number)), 2))
                job.check_same_work()
            report.add("seconds", dict(seconds))
        for start in ("first start", "later start") if args.rounds else ():
            pace = statistics.median(seconds["script"]) / statistics.median(seconds[start])
            report.add(f"{start}, pace", pace)
        if args.timeline:
            for side, cache in (("script", "script"), ("Stokehold", "timeline"), ("Stokehold", "timeline")):
                job.print_timeline(side, cache, args.timeline)


if __name__ == "__main__":
    main()
