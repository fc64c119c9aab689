"""On default settings, how long a killed or frozen worker's jobs take to run elsewhere."""

import argparse
import time
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals

import psutil

from benchmarks.chaos.fleet import family, send
from benchmarks.common import Report, running_fleet
from stokehold import Client
from stokehold.local import LocalSupervisor

_MODELS = {"chat": {"model": "fake", "backend": "fake", "gpus": [], "engine": {"token_seconds": 0.1}}}
_JOBS = 100


def seconds_to_take_over(number: Signals, *, whole_host: bool) -> float:
    with running_fleet(_MODELS) as doomed, Client(doomed.redis_url) as client:
        jobs = [client.generate("chat", "long", max_tokens=2000, stream=True) for _ in range(_JOBS)]
        streams = [job.stream(timeout=120) for job in jobs]
        for events in streams:
            next(events)
        with LocalSupervisor(
            doomed.redis_url, {"models": _MODELS}, doomed.log_file.parent / "spare"
        ) as spare:
            spare.wait_until_ready()
            victims = family(psutil.Process(doomed.process.pid))[not whole_host :]
            start = time.monotonic()
            send(number, *victims)
            try:
                for events in streams:
                    next(event for event in events if event.type == "reset")
                return time.monotonic() - start
            finally:
                send(SIGCONT, *victims)
                for job in jobs:
                    job.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    report = Report(parser.parse_args().output)
    for number in (SIGKILL, SIGSTOP):
        for victim, whole_host in (("a worker", False), ("a worker and its supervisor", True)):
            seconds = seconds_to_take_over(number, whole_host=whole_host)
            report.add(f"seconds from {number.name} of {victim} until its {_JOBS} streams go on", seconds)


if __name__ == "__main__":
    main()
