"""From the command to the first answer, once the caches are warm, against `vllm serve`.

Both get the same engine arguments and one new cache folder, which a first start of each fills.
The later starts alternate between them.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.gateway.servers import running_vllm_serve
from benchmarks.support.common import Report, running_fleet, wait_until_warm
from stokehold import Client

PATIENCE_SECONDS = 600


def stokehold(args: argparse.Namespace) -> float:
    began = time.perf_counter()
    table = {"model": args.model, "engine": args.engine, "env": args.env, "drain_seconds": 0}
    with running_fleet({"chat": table}, wait=False) as fleet, Client(fleet.redis_url) as client:
        wait_until_warm(fleet)
        client.generate("chat", "Hi", max_tokens=1).result(PATIENCE_SECONDS)
        return time.perf_counter() - began


def vllm_serve(args: argparse.Namespace) -> float:
    began = time.perf_counter()
    with running_vllm_serve(args.model, args.engine, name="chat") as server:
        body = {"model": "chat", "prompt": "Hi", "max_tokens": 1}
        answer = httpx.post(
            f"{server.url}/v1/completions", json=body, timeout=PATIENCE_SECONDS, trust_env=False
        )
        answer.raise_for_status()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a model id or folder")
    parser.add_argument("--engine", type=json.loads, default={}, help="engine arguments, as JSON")
    parser.add_argument(
        "--env", type=json.loads, default={}, help="variables for Stokehold's worker, as JSON"
    )
    parser.add_argument("--rounds", type=int, default=3, help="starts of each, after the first")
    parser.add_argument("--caches", help="a cache folder that both have filled; it spares the first starts")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    args.model = os.path.abspath(args.model) if os.path.exists(args.model) else args.model
    report = Report(args.output)
    seconds: dict[str, list[float]] = {"stokehold": [], "vllm_serve": []}
    with tempfile.TemporaryDirectory(prefix="stokehold-benchmark-") as caches:
        os.environ["VLLM_CACHE_ROOT"] = args.caches or caches
        for round in range(bool(args.caches), args.rounds + 1):
            for start in (vllm_serve, stokehold):
                seconds[start.__name__].append(taken := start(args))
                report.add(f"{start.__name__}: seconds of start {round + 1}", taken)
    ours, theirs = (statistics.median(taken[-args.rounds :]) for taken in seconds.values())
    report.add("later starts, stokehold against vllm_serve", ours / theirs)


if __name__ == "__main__":
    main()
