"""A run of three steps, each with a fake engine of its own: kills, an update, its pace and its memory."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.bulk import steps_job as job
from benchmarks.bulk.watched_run import watched
from benchmarks.support.common import Report, running_fleet
from benchmarks.support.local_ray import ray_environment
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.answers import saved_in
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold_gateway.local import LocalGateway

# Rows a second, as on an H200: answers of 100 tokens at 0.6B, labels at 4B, and texts of 100 tokens.
WRITER_PACE, JUDGE_PACE, ENCODER_PACE = 440, 800, 17_000
SLOTS, PACED_ROWS, ROUNDS = 256, 8000, 3


def on_disk(folder: Path) -> set[job.Call]:
    """The answers that a killed runner has left: in its output, and saved beside that."""
    found = set[job.Call]()
    for part in folder.glob("out/*.parquet"):
        found |= {(step, id) for id in pq.read_table(part)["id"].to_pylist() for step in job.STEPS}
    for checkpoint in folder.glob("out.run/answers/*/checkpoint"):
        origin = Origin.model_validate_json(checkpoint.read_bytes())
        for step in job.STEPS:
            saved = saved_in(Location.at(checkpoint.parent), origin, step)
            found |= {(step, row - 1) for table in saved for row in table["row"].to_pylist()}
    return found


def kills_and_update(folder: Path, options: argparse.Namespace, report: Report) -> bool:
    log, rows, snapshots = job.EngineLog(folder / "requests"), options.rows, []
    job.write_questions(folder / "in.parquet", rows)
    with running_fleet(job.fake_models(request_log=str(log.path))) as fleet:
        url = fleet.redis_url
        line = job.command(url, folder)
        job.run_with_kills(line, url, log, rows, lambda: snapshots.append((len(log.calls), on_disk(folder))))
        faults = job.faults_in(folder / "out", rows, log)
        asked_again = set().union(*(saved.intersection(log.calls[at:]) for at, saved in snapshots))
        faults["saved answers asked for again"] = len(asked_again)
        report.add("Stokehold", faults | {"calls repeated": len(log.calls) - job.needed_calls(rows)})

        before, calls = pq.read_table(folder / "out").sort_by("id"), len(log.calls)
        edited = job.STEPS | {"vector": job.STEPS["vector"] | {"template": "passage: {answer}"}}
        subprocess.run([*job.command(url, folder, edited), "--update"], check=True, stdout=subprocess.DEVNULL)
        log.read_on()
    sent, after = Counter(step for step, _ in log.calls[calls:]), pq.read_table(folder / "out").sort_by("id")
    report.add("rows sent after an edit to the last step", {step: sent[step] for step in job.STEPS})
    has_same_answers = before.select(["answer", "verdict"]) == after.select(["answer", "verdict"])
    is_updated = has_same_answers and before["vector"] != after["vector"] and sent == {"vector": rows // 2}
    return is_updated and all(saved for _, saved in snapshots) and not any(faults.values())


def ray_data(folder: Path, options: argparse.Namespace, report: Report) -> bool:
    log, rows = job.EngineLog(folder / "requests"), options.rows
    job.write_questions(folder / "in.parquet", rows)
    with (
        running_fleet(job.fake_models(request_log=str(log.path))) as fleet,
        LocalGateway(fleet.redis_url, {"models": {}}, folder) as gateway,
    ):
        line = [
            sys.executable,
            "-m",
            "benchmarks.bulk.steps_in_ray",
            gateway.wait_until_ready().url,
            str(folder),
        ]
        job.run_with_kills(line, fleet.redis_url, log, rows, env=ray_environment(folder, options.ray))
    faults = job.faults_in(folder / "out", rows, log)
    report.add("Ray Data", faults | {"calls repeated": len(log.calls) - job.needed_calls(rows)})
    return not faults["rows wrong"]  # or else it did not do the same job


def pace(folder: Path, options: argparse.Namespace, report: Report) -> bool:
    models = job.fake_models()
    for name, rate in (("writer", WRITER_PACE), ("judge", JUDGE_PACE)):
        models[name] |= {"slots": SLOTS, "engine": {"request_seconds": SLOTS / rate}}
    models["encoder"] |= {"engine": {"texts_per_second": ENCODER_PACE}}
    contenders = {"the slowest step": {"answer": job.STEPS["answer"]}, "three steps": job.STEPS}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    job.write_questions(folder / "in.parquet", PACED_ROWS)
    answers = []
    with running_fleet(models) as fleet:
        for name, steps in [*contenders.items()] * ROUNDS:
            summary = json.loads(
                subprocess.check_output([*job.command(fleet.redis_url, folder, steps), "--overwrite"])
            )
            rates[name].append(summary["ok"] / summary["seconds"])
            answers.append(pq.read_table(folder / "out").sort_by("id")["answer"])
    alone, together = map(statistics.median, rates.values())
    report.add("rows/s", {name: [round(rate) for rate in each] for name, each in rates.items()})
    report.add("three steps / the slowest step", together / alone)
    return all(each == answers[0] and len(each) == PACED_ROWS and not each.null_count for each in answers)


def memory(folder: Path, options: argparse.Namespace, report: Report) -> bool:
    peaks, are_whole = [], []
    with running_fleet(job.fake_models()) as fleet:
        for rows in (options.rows // 10, options.rows):
            job.write_questions(folder / "in.parquet", rows)
            summary, cost = watched([*job.command(fleet.redis_url, folder), "--overwrite"])
            report.add(f"runner MB at {rows} rows", cost.peak_megabytes)
            peaks.append(cost.peak_megabytes)
            are_whole.append(summary["ok"] == rows)
    report.add("runner MB, large / small", peaks[1] / peaks[0])
    return all(are_whole)


CASES: dict[str, Any] = {"kills": kills_and_update, "pace": pace, "memory": memory, "ray": ray_data}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["kills", "pace", "memory"])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--ray", type=Path, help="the folder that Ray is installed in, if it is apart")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    report = Report(options.output)
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            if not CASES[case](Path(folder), options, report):
                sys.exit(f"{case}: the output, or what was sent, is not what it should be.")


if __name__ == "__main__":
    main()
