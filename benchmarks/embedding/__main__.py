r"""Documents embedded or pairs scored per second, Parquet to Parquet: the fleet against vLLM's offline `LLM`.

    python -m benchmarks.embedding --model SMALL --tokens 100 --engines 8 \
        --model WIDE --tokens 100 900 --engines 3

All contenders load at once, each in its own process. They are then timed in turn, three times over.
"""

import argparse
import contextlib
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pynvml

from benchmarks.embedding.contenders import FLEET_MODEL, CrossEncoder, Fleet, Vllm
from benchmarks.embedding.data import Corpus, is_cross_encoder, prepare_model
from benchmarks.embedding.rounds import Contender, Track
from benchmarks.embedding.watch import first_gpu
from benchmarks.support.common import Report
from benchmarks.support.remote import Failed, Remote
from stokehold import Client
from stokehold_core.jobs.results import Result

OURS, ONE_ENGINE, SEVERAL_ENGINES, PEER = "Stokehold", "vLLM", "vLLM, several engines", "CrossEncoder"
_BATCH_TOKENS = 65_536
_PEER_BATCH_SIZES = (256, 1024)
_TOLERANCE = {"float32": 0.001, "float16": 0.01, "bfloat16": 0.06}  # between two outputs for one document


@dataclass
class Model:
    name: str
    folder: Path
    config: dict[str, Any]
    engine: dict[str, Any]
    fleet: Remote
    engines: list[Remote]
    peers: list[Remote]

    @property
    def remotes(self) -> list[Remote]:
        return [self.fleet, *self.engines, *self.peers]


def engine_arguments(config: dict[str, Any], limit: int, on_gpu: bool) -> dict[str, Any]:
    """For every contender alike."""
    if not on_gpu:
        return {
            "max_model_len": limit,
            "dtype": "float32",
            "enforce_eager": True,
            "gpu_memory_utilization": 0.1,
        }
    heads = config.get("num_key_value_heads", config["num_attention_heads"])
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {
        "max_model_len": limit,
        "dtype": "bfloat16" if config["model_type"].startswith("gemma") else "float16",
        "max_num_seqs": 1024,
        "max_num_batched_tokens": _BATCH_TOKENS,
        "enable_chunked_prefill": False,  # vLLM never ends an input of the full length that it has split
        "compilation_config": {"cudagraph_mode": "NONE"},  # vLLM's graphs end far below these batches
        "gpu_memory_utilization": 0.03,
        # Room for a batch and a quarter, where the model is causal. Other models take none of it.
        "kv_cache_memory_bytes": 5 * _BATCH_TOKENS * config["num_hidden_layers"] * heads * head_size,
    }


def load(args: argparse.Namespace, scratch: Path, on_gpu: bool, stack: contextlib.ExitStack) -> list[Model]:
    folders = [scratch / f"model-{index}" for index in range(len(args.model))]
    with ProcessPoolExecutor(len(folders), multiprocessing.get_context("spawn")) as processes:
        limits = list(processes.map(prepare_model, args.model, folders, map(max, args.tokens)))
    models = []
    for name, folder, limit, engines in zip(args.model, folders, limits, args.engines, strict=True):
        config = json.loads((folder / "config.json").read_text())
        engine = engine_arguments(config, limit, on_gpu) | args.engine
        fleet = Remote(Fleet, folder, engine, {"gpus": [0] if on_gpu else []} | args.settings)
        bare = [Remote(Vllm, folder, engine) for _ in range(engines)]
        peers = [Remote(CrossEncoder, folder, engine)] if engines and is_cross_encoder(config) else []
        models.append(Model(Path(name).name, folder, config, engine, fleet, bare, peers))
        for remote in models[-1].remotes:
            stack.callback(remote.kill)
    return models


def tuned_contenders(model: Model, track: Track) -> dict[str, Contender]:
    client = Client(model.fleet.send("redis_url").wait(60))

    def probe() -> Result:
        if track.corpus.pairs:
            return client.pool(FLEET_MODEL, {"query": "How long?", "documents": ["It waits."]}).result(60)
        return client.embed(FLEET_MODEL, "How long does a query wait?").result(60)

    def best(candidates: list[Contender]) -> Contender:
        return max(map(track.try_out, candidates), key=lambda contender: contender.rate)

    contenders = {OURS: track.try_out(Contender([model.fleet], probe=probe), seconds=3)}
    if model.engines:
        one = contenders[ONE_ENGINE] = track.try_out(Contender(model.engines[:1]))
    if (most := len(model.engines)) > 1:
        counts = sorted({most, max(2, most * 2 // 3)}, reverse=True)
        track.run(Contender(model.engines), 0)  # an engine's first run is slow
        contenders[SEVERAL_ENGINES] = best(
            [Contender(model.engines[:n], rate=n * one.rate / 2) for n in counts]
        )
    if model.peers:
        contenders[PEER] = best([Contender(model.peers, {"batch_size": size}) for size in _PEER_BATCH_SIZES])
    return contenders


def measure(model: Model, track: Track, args: argparse.Namespace) -> dict[str, Any]:
    contenders = tuned_contenders(model, track)
    for _ in range(args.rounds):
        for contender in contenders.values():
            track.time(contender, args.seconds)
    figures = {name: contender.summary() for name, contender in contenders.items()}
    ours = contenders.pop(OURS).runs[0].outputs
    for name, contender in contenders.items():
        figures[name]["our_ratio"] = round(figures[OURS]["per_second"] / figures[name]["per_second"], 2)
        distances = np.linalg.norm(ours - contender.runs[0].outputs, axis=1)
        figures[name]["distance"] = round(float(np.max(distances)), 5)
        figures[name]["agrees"] = figures[name]["distance"] <= _TOLERANCE[model.engine["dtype"]]
    others = np.linalg.norm(ours - np.roll(ours, 1, axis=0), axis=1)
    figures[OURS]["distance_to_another_document"] = round(float(np.median(others)), 5)
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model",
        action="append",
        required=True,
        help="an id or folder; with no weights, it gets random ones",
    )
    add("--tokens", action="append", nargs="+", type=int, help="mean document lengths, once for each --model")
    add("--engines", action="append", type=int, help="the most vLLM engines to try, once for each --model")
    add("--seconds", type=float, default=10, help="the least that a timed run lasts")
    add("--rounds", type=int, default=3)
    add(
        "--engine", type=json.loads, default={}, help="more of vLLM's arguments as JSON, for it and the fleet"
    )
    add("--settings", type=json.loads, default={}, help="more of the fleet's model table, as JSON")
    add("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    args.tokens = args.tokens or [[100]] * len(args.model)
    args.engines = args.engines or [1] * len(args.model)
    if not len(args.model) == len(args.tokens) == len(args.engines):
        parser.error("give --tokens and --engines once for each --model, or not at all")
    return args


def main() -> bool:
    args, gpu, began = parse_arguments(), first_gpu(), time.monotonic()
    report = Report(args.output)
    report.add("device", "the CPU" if gpu is None else pynvml.nvmlDeviceGetName(gpu))
    succeeded = True
    with (
        tempfile.TemporaryDirectory(prefix="stokehold-embedding-") as scratch,
        contextlib.ExitStack() as stack,
    ):
        models = load(args, Path(scratch), gpu is not None, stack)
        for model in models:
            for remote in model.remotes:
                try:
                    remote.wait(600)
                except Failed as error:
                    report.add(f"{model.name} did not load", str(error))
        report.add("seconds to load", time.monotonic() - began)
        for model, lengths in zip(models, args.tokens, strict=True):
            try:
                report.add(f"{model.name}: the worker's log", model.fleet.send("notes").wait(60))
                for tokens in lengths:
                    limit, pairs = model.engine["max_model_len"], is_cross_encoder(model.config)
                    corpus = Corpus(model.folder, tokens, limit, pairs=pairs)
                    figures = measure(model, Track(corpus, Path(scratch, "runs"), gpu), args)
                    report.add(f"{model.name}, {corpus.mean_tokens:.0f} tokens", figures)
                    succeeded &= all(contender.get("agrees", True) for contender in figures.values())
            except Failed as error:
                report.add(f"{model.name} failed", str(error))
                succeeded = False
    report.add("seconds in all", time.monotonic() - began)
    return succeeded


if __name__ == "__main__":
    sys.exit(0 if main() else "A contender failed, or its outputs differ.")
