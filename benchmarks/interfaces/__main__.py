"""Every command and interface on a small input and a large one, beside the script that a user would write.

    python -m benchmarks.interfaces
    python -m benchmarks.interfaces --only embedding --scale 10

Stokehold's stack is up. A command is timed from its start to its exit, and so is its script, which must load
its model. A call in Python is timed against the model's own library, already loaded. Each round has new
inputs, and it fails unless both sides give the same answers. `benchmarks.bulk.short_job` has no stack up.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.interfaces.cases import GROUPS, Case
from benchmarks.support.common import Report

_seeds = itertools.count(1)


def measure(case: Case, size: int, rounds: int) -> tuple[float, float]:
    """The median seconds of Stokehold and of the script."""
    ours, theirs = [], []
    for _ in range(rounds):
        inputs, answers = case.inputs(size, next(_seeds)), []
        for side, seconds in ((case.ours, ours), (case.plain, theirs)):
            began = time.perf_counter()
            answers.append(side(inputs))
            seconds.append(time.perf_counter() - began)
        if not are_same(*map(np.asarray, answers)):
            raise SystemExit(f"{case.name}: the answers differ: {answers!s:.1000}")
    return statistics.median(ours), statistics.median(theirs)


def are_same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape:
        return False
    return np.allclose(ours, theirs, atol=0.005) if ours.dtype.kind == "f" else np.array_equal(ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--scale", type=float, default=1, help="of the large inputs, which suit a small CPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    report = Report(args.output)
    for group in args.only:
        with tempfile.TemporaryDirectory(prefix="stokehold-interfaces-") as folder, ExitStack() as running:
            for case in GROUPS[group](Path(folder), running):
                if case.warms_up:
                    measure(case, 1, rounds=1)
                for size in dict.fromkeys([1, max(1, round(case.large * args.scale))]):
                    ours, theirs = measure(case, size, args.rounds)
                    figures = {"Stokehold": ours, "script": theirs, "pace": theirs / ours}
                    report.add(f"{case.name}, {size}", {name: round(n, 3) for name, n in figures.items()})


if __name__ == "__main__":
    main()
