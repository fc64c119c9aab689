"""On default settings, how long a killed or frozen worker's jobs take to run elsewhere.

Then whether live workers keep their leases while the machine is overloaded, and Redis stalls now and then.
"""

import argparse
import asyncio
import math
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals
from typing import Any

import psutil

from benchmarks.chaos.fleet import family, send
from benchmarks.support.common import Report, running_fleet
from stokehold import AsyncClient, Client, Job
from stokehold.local import LocalSupervisor
from stokehold_core.store import Store
from stokehold_core.store.keys import key

_MODELS = {"chat": {"model": "fake", "backend": "fake", "gpus": [], "engine": {"token_seconds": 1}}}
_JOBS = 100
_BUSY = {
    "model": "fake",
    "backend": "fake",
    "gpus": [],
    "replicas": 4,
    "slots": 4096,
    "engine": {"dimensions": 1024},
}
_SPINNERS_PER_CORE, _STALL_SECONDS, _SECONDS_BETWEEN_STALLS = 4, 3, 20


def seconds_to_take_over(number: Signals, *, whole_host: bool) -> float:
    with running_fleet(_MODELS) as doomed, Client(doomed.redis_url) as client:
        jobs = [client.generate("chat", "long", max_tokens=2000) for _ in range(_JOBS)]
        _until_running(jobs, attempt=1)
        with LocalSupervisor(
            doomed.redis_url, {"models": _MODELS}, doomed.log_file.parent / "spare"
        ) as spare:
            spare.wait_until_ready()
            victims = family(psutil.Process(doomed.process.pid))[not whole_host :]
            start = time.monotonic()
            send(number, *victims)
            try:
                _until_running(jobs, attempt=2)
                return time.monotonic() - start
            finally:
                send(SIGCONT, *victims)
                for job in jobs:
                    job.cancel()


def _until_running(jobs: list[Job[Any]], attempt: int) -> None:
    for job in jobs:
        while job.status().attempts < attempt:
            time.sleep(0.05)


def under_load(seconds: float) -> dict[str, float]:
    with (
        running_fleet({"busy": _BUSY}, redis_settings={"maxmemory": "1gb"}) as fleet,
        ExitStack() as spinners,
    ):
        for _ in range(_SPINNERS_PER_CORE * len(os.sched_getaffinity(0))):
            spinner = spinners.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            spinners.callback(spinner.kill)
        return asyncio.run(_load(fleet.redis_url, time.monotonic() + seconds))


async def _load(url: str, end: float) -> dict[str, float]:
    async with Store(url) as store, AsyncClient(url) as client, asyncio.TaskGroup() as callers:

        async def keep_asking(*, streams: bool) -> None:
            while time.monotonic() < end:
                if streams:
                    job = await client.generate("busy", "a b", max_tokens=1000, stream=True)
                else:  # for a result of 10 MiB
                    job = await client.embed("busy", ["a"] * 2000)
                await job.result()

        for number in range(136):
            callers.create_task(keep_asking(streams=number >= 8))
        least_left, stall_at = math.inf, time.monotonic() + _SECONDS_BETWEEN_STALLS / 2
        while time.monotonic() < end:
            (now, micros), [(_, lapses)] = (
                await store.redis.time(),
                await store.redis.zrange(key("leases"), 0, 0, withscores=True),
            )
            least_left = min(least_left, lapses - now - micros / 1e6)
            if time.monotonic() > stall_at:
                await store.redis.client_pause(_STALL_SECONDS * 1000)
                stall_at += _SECONDS_BETWEEN_STALLS
            await asyncio.sleep(0.05)
        [model] = await store.survey()
    return {
        "jobs": model.totals["succeeded"],
        "taken over": model.totals["redelivered"],
        "least seconds left of any lease": round(least_left, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    parser.add_argument("--runs", type=int, default=3, help="of each fault")
    parser.add_argument("--seconds", type=float, default=60, help="of overload")
    plan = parser.parse_args()
    report = Report(plan.output)
    for number in (SIGKILL, SIGSTOP):
        for victim, whole_host in (("a worker", False), ("a worker and its supervisor", True)):
            runs = [round(seconds_to_take_over(number, whole_host=whole_host), 1) for _ in range(plan.runs)]
            figures = {"median": statistics.median(runs), "most": max(runs)}
            report.add(f"seconds from {number.name} of {victim} until its {_JOBS} jobs run again", figures)
    report.add("under load", load := under_load(plan.seconds))
    if load["taken over"] or not load["jobs"]:
        raise SystemExit("a live worker lost its jobs, or none ran")


if __name__ == "__main__":
    main()
