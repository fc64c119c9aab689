"""The gateway against `vllm serve`, under the same HTTP load and engine arguments.

python -m benchmarks.gateway --chat-model MODEL --embed-model MODEL
python -m benchmarks.gateway --cpu-cost    # no model: the gateway's own CPU, on the fake engine
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import Report, chat_lengths, running_fleet
from benchmarks.gateway_load import Rate, chat_tokens, embedding_requests, first_token_seconds
from benchmarks.gateway_servers import running_gateway, running_vllm_serve

NAME = "model"
_WORDS = "the of and to in is that for it with as was on be by at this have from or one had not but".split()  # noqa: SIM905


def text_of(words: int, draw: random.Random) -> str:
    """About a token for each word."""
    return " ".join(draw.choices(_WORDS, k=words))


def chat_work(count: int, seed: int, longest: int) -> list[tuple[str, int]]:
    draw = random.Random(seed)
    return [(text_of(prompt, draw), answer) for prompt, answer in chat_lengths(count, seed, longest)]


def short_texts(count: int) -> list[str]:
    draw = random.Random(0)
    return [text_of(draw.randint(8, 24), draw) for _ in range(count)]


def compare_chat(options: argparse.Namespace, report: Report) -> None:
    """One after the other, since each engine takes the whole card."""

    def measure(server: str, url: str) -> tuple[float, float]:
        chat_tokens(url, NAME, chat_work(min(256, options.requests), seed=0, longest=16))
        first_token = first_token_seconds(url, NAME, short_texts(min(60, options.requests)))
        report.add(f"first token, ms: {server}", 1000 * first_token)
        rate = chat_tokens(url, NAME, chat_work(options.requests, seed=1, longest=options.longest))
        return _added(report, f"chat tokens/s: {server}", rate), first_token

    with running_vllm_serve(options.chat_model, options.engine, name=NAME) as server:
        their_rate, their_wait = measure("vllm serve", server.url)
    with (
        running_fleet({NAME: {"model": options.chat_model, "engine": options.engine}}) as fleet,
        running_gateway(fleet, processes=options.processes) as gateway,
    ):
        our_rate, our_wait = measure("gateway", gateway.url)
    report.add("chat tokens/s: gateway / vllm serve", our_rate / their_rate)
    report.add("first token, ms: gateway - vllm serve", 1000 * (our_wait - their_wait))


def compare_embeddings(options: argparse.Namespace, report: Report) -> None:
    """Both engines load at once, and share the card. One is idle while the other is measured."""
    engine, texts = {"gpu_memory_utilization": 0.2} | options.engine, short_texts(4096)
    model = {"model": options.embed_model, "engine": engine} | options.settings

    def measure(server: str, url: str) -> float:
        rate = embedding_requests(url, NAME, texts, seconds=options.seconds, concurrency=options.concurrency)
        return _added(report, f"embedding requests/s: {server}", rate)

    with (
        running_vllm_serve(options.embed_model, engine, name=NAME, wait=False) as server,
        running_fleet({NAME: model}, wait=False) as fleet,
        running_gateway(fleet) as single,
        running_gateway(fleet, processes=options.processes) as several,
    ):
        fleet.wait_until_ready()
        theirs = measure("vllm serve", server.wait_until_ready().url)
        for label, gateway in (("gateway", single), (f"gateway of {options.processes} processes", several)):
            report.add(f"embedding requests/s: {label} / vllm serve", measure(label, gateway.url) / theirs)


def measure_cpu_cost(options: argparse.Namespace, report: Report) -> None:
    model = {
        "model": "fake",
        "backend": "fake",
        "gpus": [],
        "engine": {"token_seconds": 0.05, "dimensions": 384},
    }
    with running_fleet({NAME: model}) as fleet, running_gateway(fleet) as gateway:
        process = psutil.Process(gateway.process.pid)

        def microseconds_each(load: Callable[[], Rate], share: float = 1) -> float:
            before = sum(process.cpu_times()[:2])
            count = load().count
            return 1e6 * (sum(process.cpu_times()[:2]) - before) * share / count

        chats, texts, seconds = [("one two", 200)] * 128, short_texts(256), options.seconds
        token = microseconds_each(lambda: chat_tokens(gateway.url, NAME, chats, processes=1))
        report.add("gateway CPU for a streamed token, microseconds", token)
        request = microseconds_each(
            lambda: embedding_requests(gateway.url, NAME, texts, seconds=seconds, processes=1),
            share=seconds / (seconds + 1),  # the warm-up's requests are not counted
        )
        report.add("gateway CPU for an embedding request, microseconds", request)


def _added(report: Report, name: str, rate: Rate) -> float:
    report.add(name, rate.per_second)
    report.add(f"{name} (busiest load process, cores)", rate.load_cpu)
    return rate.per_second


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    nothing: dict[str, Any] = {}
    parser.add_argument("--chat-model", help="a model id or folder")
    parser.add_argument("--embed-model", help="a model id or folder")
    parser.add_argument("--cpu-cost", action="store_true")
    parser.add_argument(
        "--engine", type=json.loads, default=nothing, help="engine arguments for both, as JSON"
    )
    parser.add_argument(
        "--settings", type=json.loads, default=nothing, help="more of the embed model's table"
    )
    parser.add_argument("--processes", type=int, default=4, help="of the gateway")
    parser.add_argument("--requests", type=int, default=2048, help="chats, all in flight")
    parser.add_argument("--longest", type=int, default=1024, help="tokens of a prompt or an answer")
    parser.add_argument("--concurrency", type=int, default=512, help="embedding requests in flight")
    parser.add_argument("--seconds", type=float, default=5, help="of embedding requests")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    parts = {
        compare_embeddings: options.embed_model,
        compare_chat: options.chat_model,
        measure_cpu_cost: options.cpu_cost,
    }
    if not any(parts.values()):
        parser.error("give --chat-model, --embed-model or --cpu-cost")
    report = Report(options.output)
    for part, wanted in parts.items():
        if wanted:
            part(options, report)


if __name__ == "__main__":
    main()
