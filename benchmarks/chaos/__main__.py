"""A seeded chaos run. It exits with 1 if the checker finds a violation.

`--mode hosts` runs on three network namespaces, and needs root and nftables.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import get_args

import numpy as np
import uvloop

from benchmarks.chaos.checker import Job, check
from benchmarks.chaos.fleet import Mode
from benchmarks.chaos.network import Network
from benchmarks.chaos.run import Evidence, Plan, run
from benchmarks.support.common import Report


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for setting in fields(Plan):
        kind = {"choices": get_args(Mode)} if setting.name == "mode" else {"type": setting.type}
        parser.add_argument(f"--{setting.name.replace('_', '-')}", default=setting.default, help=" ", **kind)
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and Redis's data")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    arguments = vars(parser.parse_args())
    keep, report = arguments.pop("keep"), Report(arguments.pop("output"))

    started = time.monotonic()
    plan = Plan(**arguments)
    with tempfile.TemporaryDirectory(prefix="stokehold-chaos-") as folder, ExitStack() as made:
        network = made.enter_context(Network()) if plan.mode == "hosts" else None
        if network:
            os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"
            made.enter_context(network.office.entered())
        evidence = uvloop.run(run(plan, (keep or Path(folder)).resolve(), network))
    operator = evidence.operator
    faults = evidence.faults + (operator.changes if operator else [])
    found = check(evidence.jobs, faults, evidence.lasting_keys, evidence.processes)
    if operator:
        found |= {"untouched model restarted": operator.restarted, "change not applied": operator.not_applied}
        if missing := operator.pending:
            found["change not applied"].append(f"{missing} were still open at the end")

    report.add("plan", arguments)
    report.add("seconds", round(time.monotonic() - started))
    _describe(evidence, report)
    report.add("violations", {kind: len(culprits) for kind, culprits in found.items()})
    jobs = {job.id: job for job in evidence.jobs}
    for kind, culprits in found.items():
        for culprit in culprits[:3]:
            print(f"{kind}: {jobs.get(culprit, culprit)!r:.1500}", file=sys.stderr)
    return int(any(found.values()))


def _describe(evidence: Evidence, report: Report) -> None:
    jobs = evidence.jobs
    report.add("jobs", len(jobs))
    report.add("jobs streamed", sum(bool(job.streams) for job in jobs))
    report.add("jobs that follow others in a chain or chord", sum(bool(job.follows) for job in jobs))
    report.add("calls refused while Redis was away", evidence.refusals)
    report.add("faults", len(evidence.faults))
    report.add("faults by kind", dict(sorted(Counter(fault.kind for fault in evidence.faults).items())))
    report.add("faults that no packet or submit met", evidence.missed)
    report.add(
        "results dropped after they were read",
        sum(job.outcomes[-1].state == "dropped" for job in jobs if job.outcomes),
    )
    if operator := evidence.operator:
        changes = Counter(change.kind for change in operator.changes)
        report.add("applies", changes.total())
        report.add("applies by kind", dict(sorted(changes.items())))
        report.add("applies that a fault interrupted, and that were made again", operator.interrupted)
        report.add("untouched workers watched through an apply", operator.watched)
    report.add("outcomes", dict(Counter(map(_ending, jobs)).most_common()))
    report.add("reruns", sum(max(0, (job.attempts or 0) - 1) for job in jobs))
    report.add("stream resets", sum(job.streams[0].count(None) for job in jobs if job.streams))
    report.add("seconds from a fault until every job then open had ended (median, most)", _recovery(evidence))


def _ending(job: Job) -> str:
    state = job.outcomes[0].state if job.ended_at else "lost"
    return "taken for a killer" if state == "engine_killer" and not job.is_killer else state


def _recovery(evidence: Evidence) -> dict[str, tuple[float, float]]:
    """Faults overlap, so each figure includes the others that struck meanwhile."""
    lives = [(job.accepted_at, job.ended_at) for job in evidence.jobs if job.ended_at and not job.is_killer]
    accepted, ended = np.array(lives).reshape(-1, 2).T
    waits: dict[str, list[float]] = {}
    for fault in evidence.faults:
        wait = float(ended[accepted <= fault.start].max(initial=fault.start) - fault.start)
        for kind in ("any", fault.kind):
            waits.setdefault(kind, []).append(wait)
    return {
        kind: (round(statistics.median(waits[kind]), 1), round(max(waits[kind]), 1)) for kind in sorted(waits)
    }


if __name__ == "__main__":
    sys.exit(main())
