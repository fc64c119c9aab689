"""Models that take turns, on the fake engine. It fails any request that reaches it asleep."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.supervisor.processes import is_gone, running, worker_process, worker_when, workers
from tests.support import PATIENCE, eventually, fake_model, runs


@pytest.fixture
def run_log(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def member(run_log):
    def member(engine=None, **settings):
        engine = {"run_log": run_log, "token_seconds": 0.01, "switch_seconds": 0.05} | (engine or {})
        return fake_model(engine, share="card", retry_seconds=0.05, **settings)

    return member


def states(supervisor):
    return [worker.state for model in "ab" for worker in workers(supervisor, model)]


def switches(supervisor):
    return [json.loads(line) for line in supervisor.log().splitlines() if "switch_seconds" in line]


def turns(run_log, **jobs):
    """The models in the order in which they computed. Fails if two ever did so together."""
    model_of = {job.id: model for model, own in jobs.items() for job in own}
    ends = {run.request: run.time for run in runs(run_log, event="end")}
    spans = [
        (run.time, ends.get(run.request, run.time), model)
        for run in runs(run_log)
        for job_id, model in model_of.items()
        if run.request.startswith(job_id)
    ]
    for one, other in itertools.combinations(sorted(spans), 2):
        assert one[2] == other[2] or one[1] <= other[0], "two models computed at once"
    return [model for model, _ in itertools.groupby(model for *_, model in sorted(spans))]


def test_running_work_ends_before_the_gpu_goes_to_the_model_with_work(supervise, client, member, run_log):
    supervisor = supervise(a=member(), b=member(max_wait_seconds=0.1, replicas=2))
    eventually(lambda: states(supervisor) == ["ready", "asleep", "asleep"])
    first = running(client.generate("a", "long", max_tokens=150))
    second = client.generate("b", "short")
    assert second.result(PATIENCE).text == " short"
    assert first.status().state == "succeeded"
    assert first.status().attempts == 1
    assert turns(run_log, a=[first], b=[second]) == ["a", "b"]
    eventually(lambda: states(supervisor) == ["asleep", "ready", "ready"])
    [switch] = eventually(lambda: switches(supervisor))
    assert switch["switch_seconds"] >= 0.1
    assert [worker.restarts for model in "ab" for worker in workers(supervisor, model)] == [0, 0, 0]


def test_a_bulk_job_gets_its_turn_in_the_middle_of_an_urgent_backlog(supervise, client, member):
    supervise(a=member(slots=1), b=member(max_wait_seconds=1))
    backlog = [client.generate("a", "urgent", max_tokens=50, priority="high") for _ in range(200)]
    assert client.generate("b", "patient", priority="bulk").result(PATIENCE).text == " patient"
    waiting = next(job for job in backlog if job.status().state == "queued")
    waiting.result(PATIENCE)
    assert backlog[-1].status().state == "queued"


def test_an_engine_that_cannot_sleep_is_stopped_before_the_next_starts(supervise, client, member):
    sleepless = member({"switch_seconds": None})
    supervisor = supervise(a=sleepless, b=sleepless)
    previous = worker_process(supervisor, "a")
    for model in "ba":
        job = client.generate(model, "my turn")
        current = worker_process(supervisor, model, other_than=previous)
        assert is_gone(previous)
        assert job.result(PATIENCE).text == " my turn"
        previous = current
    stopped = worker_when(supervisor, "b", lambda worker: worker.state == "asleep")
    assert (stopped.restarts, stopped.start_failure) == (0, None)


@pytest.mark.parametrize("victim", "ab")
@pytest.mark.slow
def test_a_crash_during_a_switch_loses_nothing(supervise, client, member, run_log, victim):
    supervisor = supervise(a=member({"switch_seconds": 0.5}), b=member({"switch_seconds": 0.5}))
    process = worker_process(supervisor, victim)
    process.suspend()  # the switch will get as far as this one, and no further
    jobs = {"b": [client.generate("b", "word", max_tokens=20) for _ in range(5)]}
    if victim == "b":
        eventually(lambda: states(supervisor) == ["asleep", "asleep"])
    jobs["a"] = [client.generate("a", "word", max_tokens=20) for _ in range(5)]
    assert runs(run_log) == []
    process.kill()
    for job in jobs["a"] + jobs["b"]:
        assert job.result(PATIENCE).usage.completion_tokens == 20
    assert sorted(turns(run_log, **jobs)) == ["a", "b"]
    eventually(lambda: sorted(states(supervisor)) == ["asleep", "ready"])


def test_an_engine_that_hangs_on_its_way_to_sleep_is_killed(supervise, client, member, tmp_path):
    supervisor = supervise(a=member({"fault_folder": tmp_path}, lease_seconds=1, hang_seconds=1), b=member())
    hung = worker_process(supervisor, "a")
    (tmp_path / f"hang-{hung.pid}").touch()
    assert client.generate("b", "my turn").result(PATIENCE).text == " my turn"
    assert is_gone(hung)


def test_a_model_that_cannot_start_does_not_keep_the_gpu(supervise, client, member):
    supervisor = supervise(wait=False, a=member({"nonsense": 1}), b=member())
    worker_when(supervisor, "a", lambda worker: worker.state == "failed")
    stranded = client.generate("a", "never", priority="high")
    assert client.generate("b", "my turn").result(PATIENCE).text == " my turn"
    assert stranded.status().state == "queued"


def test_the_benchmark_serves_both_models_across_switches(tmp_path):
    engine = json.dumps({"token_seconds": 0.02, "switch_seconds": 0.1})
    options = ["--model=fake", "--backend=fake", f"--engine={engine}", "--clients=8", "--longest=20"]
    command = [sys.executable, "-m", "benchmarks.sharing", *options, f"--output={tmp_path / 'figures'}"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    figures = json.loads((tmp_path / "figures").read_text())
    assert figures["output_tokens"] == 8 * 2 * 20
    assert figures["switches"] >= 2
    assert figures["median_switch_seconds"] >= 0.2
