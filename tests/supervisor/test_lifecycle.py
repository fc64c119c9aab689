import signal
import subprocess
import sys

import pytest

from stokehold.local import survey
from tests.supervisor.processes import descendants, is_gone, running, worker_process, worker_when, workers
from tests.support import PATIENCE, eventually, fake_model, runs

SLOW = {"token_seconds": 0.01}
ENDLESS = 1_000_000  # tokens


def test_the_supervisor_imports_neither_torch_nor_vllm():
    code = "import sys, stokehold_worker.supervisor.probes; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "stokehold_worker.supervisor.replica" in loaded
    assert not {"torch", "vllm"} & set(loaded)


def test_each_replica_starts_with_its_own_gpu_port_and_variables(supervise, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b,MIG-c")
    supervisor = supervise(chat=fake_model(gpus=[2, 1], replicas=2, env={"THREADS": 3}))
    first, second = (worker_process(supervisor, "chat", replica).environ() for replica in (0, 1))
    assert (first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]) == ("MIG-c", "MIG-b")
    assert first["THREADS"] == second["THREADS"] == "3"
    assert first["VLLM_PORT"] != second["VLLM_PORT"]
    assert [worker.gpus for worker in workers(supervisor, "chat")] == [["MIG-c"], ["MIG-b"]]


def test_a_start_that_fails_twice_loses_no_queued_job(supervise, register, client, tmp_path):
    for name in ("fail-start-1", "fail-start-2"):
        (tmp_path / name).touch()
    model = fake_model({"fault_folder": tmp_path}, retry_seconds=0.1)
    register(chat=model)
    job = client.generate("chat", "hello there")
    supervisor = supervise(chat=model)
    assert job.result(PATIENCE).text == " hello there"
    assert job.status().attempts == 1
    [worker] = workers(supervisor, "chat")
    assert worker.restarts == 2
    assert "told to fail its start" in worker.start_failure


def test_a_cause_that_cannot_heal_ends_the_supervisor_by_name(supervise):
    supervisor = supervise(wait=False, chat=fake_model({"dimenshuns": 4}))
    assert supervisor.process.wait(PATIENCE) == 1
    [worker] = workers(supervisor, "chat")
    assert (worker.state, worker.restarts) == ("failed", 0)
    for text in (
        worker.start_failure,
        survey(supervisor.redis_url)["chat"].last_start_failure,
        supervisor.log(),
    ):
        assert "did you mean 'dimensions'" in text


def test_one_model_that_cannot_start_leaves_the_others_running(supervise, client):
    supervisor = supervise(wait=False, bad=fake_model({"nonsense": 1}), good=fake_model())
    worker_when(supervisor, "bad", lambda worker: worker.state == "failed")
    assert client.generate("good", "still here").result(PATIENCE).text == " still here"


def test_a_start_that_never_ends_is_given_up_and_backs_off(supervise):
    model = fake_model({"start_seconds": 1000}, start_seconds=1, retry_seconds=1000)
    supervisor = supervise(wait=False, chat=model)
    worker = worker_when(supervisor, "chat", lambda worker: worker.state == "backoff")
    assert "did not start within start_seconds" in worker.detail
    assert not [process for process in descendants(supervisor) if not is_gone(process)]
    supervisor.process.terminate()
    assert supervisor.process.wait(PATIENCE) == 0


def test_a_killed_worker_hands_back_at_once_and_a_second_death_backs_off(supervise, client):
    supervisor = supervise(chat=fake_model(SLOW, lease_seconds=1000, retry_seconds=1000))
    job = running(client.generate("chat", "on and on", max_tokens=ENDLESS))
    name, first, family = job.status().worker, worker_process(supervisor, "chat"), descendants(supervisor)
    first.kill()
    eventually(lambda: job.status().attempts == 2)
    assert job.status().worker == name
    assert all(map(is_gone, family))

    worker_process(supervisor, "chat", other_than=first).kill()
    worker = worker_when(supervisor, "chat", lambda worker: worker.state == "backoff")
    assert worker.restarts == 1
    assert "signal 9" in worker.detail
    eventually(lambda: job.status().state == "queued")


def test_a_dead_engine_is_replaced_and_its_cause_is_logged(supervise, client, tmp_path):
    supervisor = supervise(chat=fake_model({"fault_folder": tmp_path}))
    first = worker_process(supervisor, "chat")
    (tmp_path / f"die-{first.pid}").touch()
    eventually(lambda: is_gone(first))
    assert client.generate("chat", "again").result(PATIENCE).text == " again"
    assert "told to die" in supervisor.log()


def test_a_frozen_worker_is_killed_and_replaced(supervise, client):
    supervisor = supervise(chat=fake_model(lease_seconds=1, hang_seconds=1))
    frozen = worker_process(supervisor, "chat")
    frozen.suspend()
    assert client.generate("chat", "thawed").result(PATIENCE).text == " thawed"
    assert is_gone(frozen)
    assert "frozen" in supervisor.log()


@pytest.mark.parametrize("worker_too", ["left running", "frozen", "killed"])
def test_no_descendant_outlives_a_killed_supervisor(supervise, tmp_path, worker_too):
    # The fake engine has no process of its own, so Python's start-up hook gives the worker one.
    (tmp_path / "sitecustomize.py").write_text("import subprocess; subprocess.Popen(['sleep', '300'])")
    supervisor = supervise(chat=fake_model(env={"PYTHONPATH": tmp_path}))
    worker, family = worker_process(supervisor, "chat"), descendants(supervisor)
    assert "sleep" in [process.name() for process in family]
    supervisor.process.send_signal(signal.SIGSTOP)  # so that it cannot clear up itself
    {"left running": worker.status, "frozen": worker.suspend, "killed": worker.kill}[worker_too]()
    supervisor.process.kill()
    eventually(lambda: all(map(is_gone, family)))


def test_sigterm_lets_running_jobs_end_and_a_second_signal_hands_back_the_rest(supervise, client):
    supervisor = supervise(chat=fake_model(SLOW, drain_seconds=1000, lease_seconds=1000))
    family = descendants(supervisor)
    endless = running(client.generate("chat", "on and on", max_tokens=ENDLESS))
    short = client.generate("chat", "nearly done", max_tokens=100)
    eventually(lambda: short.status().attempts)
    supervisor.process.terminate()
    worker_when(supervisor, "chat", lambda worker: worker.state == "draining")
    assert short.result(PATIENCE).usage.completion_tokens == 100
    assert endless.status().state == "running"

    supervisor.process.send_signal(signal.SIGINT)
    assert supervisor.process.wait(PATIENCE) == 0
    assert endless.status().state == "queued"
    assert all(map(is_gone, family))
    assert workers(supervisor, "chat") == []


def test_sigterm_does_not_wait_for_an_engine_to_load(supervise):
    supervisor = supervise(wait=False, chat=fake_model({"start_seconds": 1000}, drain_seconds=1000))
    worker = worker_when(supervisor, "chat", lambda worker: "GiB in memory" in (worker.detail or ""))
    assert worker.state == "starting"
    loading = worker_process(supervisor, "chat")
    supervisor.process.terminate()
    assert supervisor.process.wait(PATIENCE) == 0
    assert is_gone(loading)


def test_the_wait_for_a_start_outlasts_a_redis_that_does_not_answer(supervise, client, redis_server):
    supervisor = supervise(wait=False, chat=fake_model())
    redis_server.stop()
    assert not supervisor.is_ready()
    redis_server.start()
    supervisor.wait_until_ready(PATIENCE)
    assert client.generate("chat", "back").result(PATIENCE).text == " back"


def test_a_worker_that_dies_while_redis_is_away_restarts_and_its_neighbour_does_not(
    supervise, client, redis_server, tmp_path
):
    log = tmp_path / "runs"
    supervisor = supervise(dies=fake_model(), lives=fake_model({"run_log": log}))
    neighbour = worker_process(supervisor, "lives")
    redis_server.stop()
    eventually(lambda: "waiting for it" in supervisor.log())
    worker_process(supervisor, "dies").kill()
    eventually(lambda: "signal 9" in supervisor.log())
    redis_server.start()
    for model in ("dies", "lives"):
        assert client.generate(model, "back").result(PATIENCE).text == " back"
    assert [run.pid for run in runs(log)] == [neighbour.pid]
