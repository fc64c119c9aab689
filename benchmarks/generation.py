"""Throughput and idle latency: the fleet against bare `AsyncLLM`, `vllm serve` and the usual Celery recipe.

Each contender gets the same requests and engine arguments, and the whole device, one after another.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks import generation_contenders as contenders
from benchmarks.chat_requests import chat_work
from benchmarks.common import Report, running_fleet
from benchmarks.gateway_load import chat_tokens, completion_tokens, first_token_seconds
from benchmarks.gateway_servers import running_gateway, running_vllm_serve
from benchmarks.generation_contenders import Plan
from stokehold.local import LocalSupervisor

NAME = "model"

# A figure of ours, and the baseline that it is set against.
RATIOS = [
    ("fleet tokens/s", "bare tokens/s"),
    ("fleet tokens/s", "serve tokens/s"),
    ("fleet tokens/s", "bare recipe tokens/s"),
    ("gateway streamed chat tokens/s", "serve streamed chat tokens/s"),
]
DIFFERENCES = [
    ("fleet result ms", "bare result ms"),
    ("fleet first token ms", "bare first token ms"),
    ("gateway chat first token ms", "serve chat first token ms"),
]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.report = options, Report(options.output)
        self.model, self.engine = options.model, options.engine
        load = chat_work(self.model, options.requests, 1, options.longest)
        self.plan = Plan(
            warm_up=chat_work(self.model, options.requests // 4, 0, longest=24),
            load=load,
            recipe=load[: options.recipe_requests],
            idle=chat_work(self.model, options.idle_requests, 2, longest=24),
        )
        self.chats = chat_work(self.model, options.chats, 3, options.longest)

    def bare(self) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            self._add("bare", process.submit(contenders.bare, self.model, self.engine, self.plan).result())

    def serve(self) -> None:
        with running_vllm_serve(self.model, self.engine, name=NAME) as server:
            completion_tokens(server.url, NAME, self.plan.warm_up)
            self.report.add("serve tokens/s", completion_tokens(server.url, NAME, self.plan.load).per_second)
            self._chat_over_http("serve", server.url)

    def fleet(self) -> None:
        with running_fleet({NAME: {"model": self.model, "engine": self.engine}}) as fleet:
            self.on_fleet(fleet)

    def on_fleet(self, fleet: LocalSupervisor) -> None:
        with self._cpu_profile():
            self._add("fleet", contenders.through_fleet(fleet.redis_url, NAME, self.plan))
        if self.chats:
            with running_gateway(fleet) as gateway, self._cpu_profile("gateway"):
                self._chat_over_http("gateway", gateway.url)

    def compare(self) -> None:
        figures = self.report.figures
        for ours, theirs in RATIOS:
            if ours in figures and theirs in figures:
                self.report.add(f"{ours} / {theirs}", figures[ours] / figures[theirs])
        for ours, theirs in DIFFERENCES:
            if ours in figures and theirs in figures:
                self.report.add(f"{ours} - {theirs}", figures[ours] - figures[theirs])

    def _chat_over_http(self, server: str, url: str) -> None:
        if self.chats:
            chat_tokens(url, NAME, self.plan.warm_up[:64])
            first_token = first_token_seconds(url, NAME, [prompt for prompt, _ in self.plan.idle[:60]])
            rate = chat_tokens(url, NAME, self.chats)
            self._add(
                server, {"chat first token ms": first_token * 1e3, "streamed chat tokens/s": rate.per_second}
            )

    def _add(self, contender: str, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.report.add(f"{contender} {name}", value)

    @contextmanager
    def _cpu_profile(self, contender: str = "fleet") -> Iterator[None]:
        """The cores that each process keeps busy. One that nears 1 may be the limit."""
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before, started = [sum(process.cpu_times()[:2]) for process in processes], time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        cores = {
            f"{process.name()} {' '.join(process.cmdline()[1:4])[:50]}": round(used / seconds, 2)
            for process, earlier in zip(processes, before, strict=True)
            if process.is_running() and (used := sum(process.cpu_times()[:2]) - earlier) > 0.01 * seconds
        }
        self.report.add(f"{contender} cores", cores)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a model id or folder")
    add("--engine", type=json.loads, default={}, help="engine arguments for all, as JSON")
    add("--only", nargs="+", choices=["bare", "serve", "fleet"], default=["bare", "serve", "fleet"])
    add("--requests", type=int, default=2048)
    add("--recipe-requests", type=int, default=192, help="the first so many; the recipe is too slow for all")
    add("--idle-requests", type=int, default=300)
    add("--chats", type=int, default=0, help="also stream so many chats from the gateway and `vllm serve`")
    add("--longest", type=int, default=1024, help="tokens of a prompt or an answer")
    add("--output", type=Path, help="a JSON file for the figures")
    return parser.parse_args()


def main() -> None:
    os.environ.setdefault("VLLM_PLUGINS", "")
    benchmark = Benchmark(parse_arguments())
    for contender in benchmark.options.only:
        getattr(benchmark, contender)()
    benchmark.compare()


if __name__ == "__main__":
    main()
