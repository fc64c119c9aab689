"""Throughput and idle latency: the fleet against bare `AsyncLLM`, `vllm serve` and the usual Celery recipe.

Each contender gets the same requests and engine arguments, and is timed while the others are idle.
Each round has new requests, and a figure is the median of the rounds.
"""

import argparse
import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.gateway.load import chat_tokens, completion_tokens, first_token_seconds
from benchmarks.gateway.servers import running_gateway, running_vllm_serve
from benchmarks.generation import contenders
from benchmarks.generation.contenders import Plan
from benchmarks.support.chat_requests import chat_work
from benchmarks.support.common import Report, running_fleet
from benchmarks.support.remote import Remote

NAME = "model"
PATIENCE_SECONDS = 600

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


class Contender(NamedTuple):
    wait_until_ready: Callable[[], object]
    measure: Callable[[Plan], None]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.report = options, Report(options.output)
        self.model, self.engine = options.model, options.engine
        self.rounds: dict[str, list[float]] = defaultdict(list)  # each figure, in each round

    def plan(self, number: int) -> Plan:
        options, seed = self.options, 4 * number
        load = chat_work(self.model, options.requests, seed + 1, options.longest)
        return Plan(
            warm_up=chat_work(self.model, options.requests // 4, seed, longest=24),
            load=load,
            recipe=load[: options.recipe_requests],
            idle=chat_work(self.model, options.idle_requests, seed + 2, longest=24),
            chats=chat_work(self.model, options.chats, seed + 3, options.longest),
        )

    @contextmanager
    def bare(self) -> Iterator[Contender]:
        remote = Remote(contenders.Bare, self.model, self.engine)

        def measure(plan: Plan) -> None:
            self._add("bare", remote.send("measure", plan).wait(PATIENCE_SECONDS))

        try:
            yield Contender(lambda: remote.wait(PATIENCE_SECONDS), measure)
        finally:
            remote.kill()

    @contextmanager
    def serve(self) -> Iterator[Contender]:
        def measure(plan: Plan) -> None:
            completion_tokens(server.url, NAME, plan.warm_up)
            self._add("serve", {"tokens/s": completion_tokens(server.url, NAME, plan.load).per_second})
            if self.options.chats:
                self._chat_over_http("serve", server.url, plan)

        with running_vllm_serve(self.model, self.engine, name=NAME, wait=False) as server:
            yield Contender(server.wait_until_ready, measure)

    @contextmanager
    def fleet(self) -> Iterator[Contender]:
        def measure(plan: Plan) -> None:
            with self._cpu_profile("fleet"):
                self._add("fleet", contenders.through_fleet(fleet.redis_url, NAME, plan))
            if self.options.chats:
                with running_gateway(fleet) as gateway, self._cpu_profile("gateway"):
                    self._chat_over_http("gateway", gateway.url, plan)

        with running_fleet({NAME: {"model": self.model, "engine": self.engine}}, wait=False) as fleet:
            yield Contender(fleet.wait_until_ready, measure)

    def run(self, names: Sequence[str]) -> None:
        """Load these contenders at once, then time them in turn."""
        with ExitStack() as running:
            loading = [running.enter_context(getattr(self, name)()) for name in names]
            for contender in loading:
                contender.wait_until_ready()
            for plan in map(self.plan, range(self.options.rounds)):
                for contender in loading:
                    contender.measure(plan)

    def compare(self) -> None:
        figures = {name: statistics.median(values) for name, values in self.rounds.items()}
        for name, median in figures.items():
            self.report.add(f"{name}, median", median)
        for ours, theirs in RATIOS:
            if ours in figures and theirs in figures:
                self.report.add(f"{ours} / {theirs}", figures[ours] / figures[theirs])
        for ours, theirs in DIFFERENCES:
            if ours in figures and theirs in figures:
                self.report.add(f"{ours} - {theirs}", figures[ours] - figures[theirs])

    def _chat_over_http(self, server: str, url: str, plan: Plan) -> None:
        chat_tokens(url, NAME, plan.warm_up[:64])
        first_token = first_token_seconds(url, NAME, [prompt for prompt, _ in plan.idle[:60]])
        rate = chat_tokens(url, NAME, plan.chats)
        self._add(
            server, {"chat first token ms": first_token * 1e3, "streamed chat tokens/s": rate.per_second}
        )

    def _add(self, contender: str, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            values = self.rounds[f"{contender} {name}"]
            values.append(round(value, 2))
            self.report.add(f"{contender} {name}", values)

    @contextmanager
    def _cpu_profile(self, contender: str) -> Iterator[None]:
        """The cores that each process keeps busy. One that nears 1 may be the limit."""
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before, started = [sum(process.cpu_times()[:2]) for process in processes], time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        cores = {
            f"{process.pid} {' '.join(process.cmdline()[1:4]) or process.name():.50}": round(
                used / seconds, 2
            )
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
    add("--together", action="store_true", help="load all at once, if `engine` leaves room on the card")
    add("--rounds", type=int, default=3, help="they are interleaved only with --together")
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
    names = benchmark.options.only
    for group in [names] if benchmark.options.together else [[name] for name in names]:
        benchmark.run(group)
    benchmark.compare()


if __name__ == "__main__":
    main()
