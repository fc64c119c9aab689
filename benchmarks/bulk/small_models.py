"""A small generator from file to file: `run` with `replicas = "auto"` against `LLM.generate`.

Neither is given any setting but `--engine`, so both compile and each takes the whole GPU. They therefore run
one after the other. Each is timed three times, on prompts that it has not seen.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bulk.contenders import NAME, Bare, Fleet, write_work
from benchmarks.embedding.rounds import Contender, Run, Timer
from benchmarks.embedding.watch import Watch, first_gpu
from benchmarks.support.chat_requests import chat_work, ending_at_a_stop
from benchmarks.support.common import Report, chat_lengths
from benchmarks.support.remote import Remote
from stokehold.local import survey

_ROUNDS = 3
_TIMEOUT = 600
_QWEN3_06B = {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


class AutoFleet(Fleet):
    """The table that `stokehold run --model ID` makes, with every replica warm."""

    def __init__(self, model: str, engine: dict[str, Any]) -> None:
        super().__init__({"model": model, "replicas": "auto", "engine": engine})

    def describe(self) -> dict[str, Any]:
        workers = survey(self.redis_url())[NAME].workers
        deaths = [worker.last_death.cause for worker in workers if worker.last_death]
        return {"engines": len(workers), "chosen": workers[0].auto_replicas, "deaths": deaths}


@dataclass
class Generating(Timer):
    """A run's size and rate count generated tokens."""

    model: str
    folder: Path
    longest: int
    seed: int = 0

    def run(self, contender: Contender, documents: int) -> Run:
        [remote], self.seed = contender.remotes, self.seed + 1
        usual_answer = np.mean([answer for _, answer in chat_lengths(10_000, 0, self.longest)])
        work = chat_work(self.model, 1 + int(documents / usual_answer), self.seed, self.longest)
        source = write_work(work, self.folder / "prompts.parquet")
        watch = Watch([remote], first_gpu(), None)
        params = ending_at_a_stop(self.model, self.longest)
        done = remote.send("run", source, params).wait(_TIMEOUT, watch.sample)
        print(f"{len(work)} rows took {done.seconds:.2f} s", flush=True)
        assert done.answer_tokens >= sum(answer for _, answer in work), "an answer was cut short"
        figures = {"rows": len(work), **watch.figures(done.seconds)}
        return Run(done.answer_tokens, done.seconds, np.empty(0, np.float32), figures)


def measure(
    make: Callable[..., Any], timer: Generating, engine: dict[str, Any], options: argparse.Namespace
) -> dict[str, Any]:
    began, remote = time.monotonic(), Remote(make, timer.model, engine)
    try:
        remote.wait(_TIMEOUT)
        figures = {"start_seconds": round(time.monotonic() - began)}
        contender = Contender([remote])
        engines = remote.send("describe").wait(_TIMEOUT).get("engines", 1)
        contender.rate = timer.run(contender, engines * options.warm_up_tokens).rate
        for _ in range(_ROUNDS):
            timer.time(contender, options.seconds)
        figures |= remote.send("describe").wait(_TIMEOUT)
        remote.send("close").wait(_TIMEOUT)
        return contender.summary() | figures
    finally:
        remote.kill()


def write_qwen3_shape(tokenizer_of: str, folder: Path) -> str:
    from transformers import AutoConfig, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("qwen3", vocab_size=len(tokenizer), **_QWEN3_06B).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a model id or folder")
    add("--qwen3-shape", action="store_true", help="Qwen3-0.6B's layers, random, with the model's tokenizer")
    add("--engine", type=json.loads, default={}, help="engine arguments for both, as JSON")
    add("--seconds", type=float, default=60, help="the least that a run lasts; far more than one answer")
    add("--warm-up-tokens", type=int, default=100_000, help="for each engine")
    add("--longest", type=int, default=1024, help="tokens of a prompt or an answer")
    add("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    os.environ.setdefault("VLLM_PLUGINS", "")
    report = Report(options.output)
    with tempfile.TemporaryDirectory() as scratch:
        model, engine = options.model, options.engine
        if options.qwen3_shape:
            model = write_qwen3_shape(model, Path(scratch, "model"))
            engine = engine | {"load_format": "dummy"}
        for name, make in (("LLM.generate", Bare), ("run", AutoFleet)):
            report.add(
                name, measure(make, Generating(model, Path(scratch), options.longest), engine, options)
            )
    bare, fleet = report.figures["LLM.generate"], report.figures["run"]
    report.add("run / LLM.generate, medians of tokens/s", fleet["per_second"] / bare["per_second"])
    extremes = min(fleet["rates"]) / max(bare["rates"]), max(fleet["rates"]) / min(bare["rates"])
    report.add("its range", [round(ratio, 2) for ratio in extremes])


if __name__ == "__main__":
    main()
