"""Single chats over HTTP that share one long system message: the gateway against `vllm serve`.

Both engines are on the GPU at once, so `--engine` must give each its share. All chats are in flight at once.
"""

import argparse
import itertools
import json
import random
import statistics
from pathlib import Path
from typing import Any

from benchmarks.gateway.load import reply_tokens
from benchmarks.gateway.servers import running_gateway, running_vllm_serve
from benchmarks.support.chat_requests import ending_at_a_stop, single_token_words
from benchmarks.support.common import Report, running_fleet

NAME = "model"
_SYSTEM_TOKENS, _OWN_TOKENS = 2000, 100
_ANSWER_TOKENS, _WARM_UP_TOKENS = (150, 250), (20, 20)


def chats(model: str, count: int, seed: int, lengths: tuple[int, int]) -> list[dict[str, Any]]:
    """New words for each seed, and always the same lengths."""
    words, length = random.Random(seed), random.Random(0).randint

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": "".join(words.choices(single_token_words(model), k=tokens))}

    system, ending = message("system", _SYSTEM_TOKENS), ending_at_a_stop(model, lengths[1])
    common = ending | {
        "model": NAME,
        "logit_bias": {str(id): bias for id, bias in ending["logit_bias"].items()},
    }
    return [
        common | {"messages": [system, message("user", _OWN_TOKENS)], "min_tokens": length(*lengths) - 1}
        for _ in range(count)
    ]


def compare(report: Report, model: str, gateway: str, serve: str, count: int, rounds: int) -> None:
    urls, seeds, route = {"gateway": gateway, "vllm serve": serve}, itertools.count(), "/v1/chat/completions"
    rates: dict[str, list[int]] = {name: [] for name in urls}
    written = set()
    for url in urls.values():
        reply_tokens(url, route, chats(model, 48, next(seeds), _WARM_UP_TOKENS))
    for number in range(rounds):
        for name in list(urls)[:: -1 if number % 2 else 1]:
            rate = reply_tokens(urls[name], route, chats(model, count, next(seeds), _ANSWER_TOKENS))
            written.add(rate.count)
            rates[name].append(round(rate.per_second))
            report.add(f"{name}, tokens/s", rates[name])
    assert len(written) == 1, f"the servers wrote different numbers of tokens: {written}"
    ours, theirs = map(statistics.median, rates.values())
    report.add("gateway / vllm serve, of the medians", ours / theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a model id or folder")
    add("--engine", type=json.loads, default={}, help="engine arguments for both, as JSON")
    add("--chats", type=int, default=768)
    add("--rounds", type=int, default=3)
    add("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    with (
        running_vllm_serve(args.model, args.engine, name=NAME, wait=False) as server,
        running_fleet({NAME: {"model": args.model, "engine": args.engine}}) as fleet,
        running_gateway(fleet) as gateway,
    ):
        server.wait_until_ready()
        compare(Report(args.output), args.model, gateway.url, server.url, args.chats, args.rounds)


if __name__ == "__main__":
    main()
