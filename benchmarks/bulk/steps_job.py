"""A job of three steps on fake engines, and a way to kill whatever runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stokehold.local import survey

KILLS = 5
VERDICT = "{question}\n\n{answer}\n\nIs this answer right?"
STEPS: dict[str, dict[str, Any]] = {
    "answer": {"model": "writer", "task": "generate", "template": "{question}"},
    "verdict": {"model": "judge", "task": "generate", "template": VERDICT, "labels": ["yes", "no"]},
    "vector": {"model": "encoder", "task": "embed", "template": "{answer}", "when": "verdict = 'yes'"},
}

Call = tuple[str, int]  # a step, and the number of the question that it was asked about


def fake_models(**engine: Any) -> dict[str, dict[str, Any]]:
    """The writer repeats the question, signed anew each time. The judge picks the label that it finds."""
    model = {"model": "fake", "backend": "fake", "gpus": [], "drain_seconds": 0}
    return {step["model"]: model | {"engine": {"sign_answers": True, **engine}} for step in STEPS.values()}


def write_questions(path: Path, rows: int) -> None:
    """The judge accepts the odd ones."""
    questions = [f"q{number} {'yes' if number % 2 else 'no'}" for number in range(rows)]
    pq.write_table(pa.table({"id": range(rows), "question": questions}), path, row_group_size=1000)


def needed_calls(rows: int) -> int:
    return 2 * rows + rows // 2


def command(redis_url: str, folder: Path, steps: Mapping[str, Any] = STEPS) -> list[str]:
    """From the folder's `in.parquet` to its `out`."""
    tables = (
        f"[steps.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in step.items())
        for name, step in steps.items()
    )
    (folder / "steps.toml").write_text("\n".join(tables))
    files = [folder / "in.parquet", "-o", folder / "out", "--steps", folder / "steps.toml"]
    options = ["--keep", "id", "--json", "--redis-url", redis_url]
    return [sys.executable, "-m", "stokehold_cli", "run", *map(str, files), *options]


class EngineLog:
    """What has reached the engines, by their own account."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path, self._offset = path, 0
        self.calls: list[Call] = []
        self.embedded: set[str] = set()

    def read_on(self) -> int:
        """Returns the number of calls so far."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in filter(lambda line: line.endswith(b"\n"), file.readlines()):
                self._offset += len(line)
                self.calls += self._calls_in(json.loads(line))
        return len(self.calls)

    def _calls_in(self, request: dict[str, Any]) -> Iterator[Call]:
        [step] = (name for name, step in STEPS.items() if step["model"] == request["model"])
        if step == "vector":
            self.embedded.update(request["input"])
        for text in request["input"] if step == "vector" else [str(request["input"])]:
            yield step, int(re.findall(r"q(\d+)", text)[0])


def run_with_kills(
    line: Sequence[str],
    redis_url: str,
    log: EngineLog,
    rows: int,
    after_each_kill: Callable[[], None] = lambda: None,
    env: Mapping[str, str] | None = None,
) -> None:
    """Kills the runner and its children after each sixth of the calls that the job needs."""
    for kill in range(1, KILLS + 1):
        with subprocess.Popen(line, env=env, start_new_session=True, stdout=subprocess.DEVNULL) as runner:
            try:
                while log.read_on() < kill * needed_calls(rows) // (KILLS + 1):
                    assert runner.poll() is None, "the runner ended before it could be killed"
                    time.sleep(0.05)
            finally:
                os.killpg(runner.pid, signal.SIGKILL)
        while any(model.waiting or model.running for model in survey(redis_url).values()):
            time.sleep(0.1)  # for the dead runner's tasks, which must not be counted as the next one's
        log.read_on()
        after_each_kill()
    subprocess.run(line, env=env, check=True, stdout=subprocess.DEVNULL)
    log.read_on()


def faults_in(output: Path, rows: int, log: EngineLog) -> dict[str, int]:
    table = pq.read_table(output, columns=["id", "answer", "verdict", "vector"])
    copies, wrong = Counter(table["id"].to_pylist()), 0
    for row in table.to_pylist():
        is_accepted = bool(row["id"] % 2)
        has_its_answer = (row["answer"] or "").split("~")[0].strip() == f"q{row['id']}"
        has_its_vector = bool(row["vector"]) and row["answer"] in log.embedded
        wrong += not (has_its_answer and (row["verdict"] == "yes") == has_its_vector == is_accepted)
    return {
        "rows lost": sum(number not in copies for number in range(rows)),
        "rows doubled": copies.total() - len(copies),
        "rows wrong": wrong,
    }
