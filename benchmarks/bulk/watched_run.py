"""Runs `stokehold run` to embed with the fake engine, and measures its process."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow.parquet as pq

SLOTS = 16_384  # as a small encoder has on a GPU


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float  # resident, sampled 20 times a second


def fake_encoder(dimensions: int) -> dict[str, Any]:
    return {
        "model": "fake",
        "backend": "fake",
        "gpus": [],
        "slots": SLOTS,
        "engine": {"dimensions": dimensions},
    }


def watched_run(redis_url: str, source: Path, output: Path, rows: int, *options: str) -> Cost:
    command = [sys.executable, "-m", "stokehold_cli", "run", source, "-o", output, "--json", "--keep", "id"]
    command += ["--model", "m", "--task", "embed", "--redis-url", redis_url, *options]
    summary, cost = watched(command)
    assert summary["ok"] == rows
    assert sum(pq.read_metadata(part).num_rows for part in output.glob("*.parquet")) == rows
    return cost


def watched(command: list[Any]) -> tuple[dict[str, Any], Cost]:
    """Gives the summary that the command prints."""
    started, runner = time.monotonic(), psutil.Popen(command, stdout=subprocess.PIPE)
    peak = cpu_seconds = 0
    while runner.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak, times = max(peak, runner.memory_info().rss), runner.cpu_times()
            cpu_seconds = times.user + times.system
        time.sleep(0.05)
    seconds = time.monotonic() - started
    return json.load(runner.stdout), Cost(seconds, cpu_seconds, peak / 1e6)
