"""A running fleet changes, on the fake engine. An answer's `revision` tells which engine gave it."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from stokehold import InvalidRequest, JobFailed, QueueFull, StokeholdError
from stokehold.background import blocking
from stokehold.local import survey, write_fleet
from stokehold_core.settings.fleet_file import file_digest, proof
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes, ReloadRequest
from tests.supervisor.live import apply, hang_up, processes
from tests.supervisor.processes import is_gone, running, worker_process, worker_when, workers
from tests.support import PATIENCE, eventually, fake_model

GATED = {"wait_on": "wait"}


def model(revision="one", engine=None, **settings):
    return fake_model({"revision": revision} | (engine or {}), **{"retry_seconds": 0.05} | settings)


def revision_of(client, name, **params):
    return client.generate(name, "hi", **params).result(PATIENCE).revision


def order_of(steps):
    return [(step.partition(".")[0], step.rpartition(" ")[2]) for step in steps if "@" in step]


def test_only_what_differs_changes_and_each_new_replica_starts_before_an_old_one_stops(supervise, client):
    supervisor = supervise(chat=model(replicas=2), other=model())
    untouched = worker_process(supervisor, "other")
    plan, steps = apply(
        supervisor, chat=model("two", replicas=2), other=model(aliases=["x"]), new=model("new")
    )
    assert plan == [
        '~ models.chat.engine.revision: "one" -> "two"',
        '~ models.other.aliases: [] -> ["x"]',
        "+ models.new",
        "replace 2 replicas of chat, one at a time",
        "add 1 replica of new",
    ]
    roll = [("chat", "starting"), ("chat", "ready"), ("chat", "stopped")]
    assert order_of(steps) == [*roll, *roll, ("new", "starting"), ("new", "ready")]
    assert [revision_of(client, name) for name in ("chat", "x", "new")] == ["two", "one", "new"]
    assert not is_gone(untouched)
    eventually(lambda: [worker.state for worker in workers(supervisor, "chat")] == ["ready", "ready"])


def test_a_revision_that_cannot_start_leaves_the_old_one_serving_and_its_alias_in_place(supervise, client):
    supervisor = supervise(chat=model(aliases=["prod"]))
    old = worker_process(supervisor, "chat")
    with pytest.raises(StokeholdError, match=r"chat cannot start.*did you mean 'dimensions'"):
        apply(supervisor, chat=model("two", {"dimenshuns": 4}))
    with pytest.raises(StokeholdError, match="next cannot start"):
        apply(supervisor, next=model("two", {"dimenshuns": 4}, aliases=["prod"]))
    assert revision_of(client, "prod") == "one"
    assert not is_gone(old)
    assert list(survey(supervisor.redis_url)) == ["chat"]


@pytest.mark.slow
def test_on_a_full_gpu_the_old_revision_stops_first_and_comes_back(supervise, client, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a")
    supervisor = supervise(chat=model(gpus=[0]))
    old = worker_process(supervisor, "chat")
    faults = [tmp_path / f"fail-start-{number}" for number in range(4)]
    for fault in faults:
        fault.touch()
    new = model("two", {"fault_folder": tmp_path}, gpus=[0])
    with pytest.raises(StokeholdError, match="told to fail its start"):
        apply(supervisor, chat=new)
    assert is_gone(old)
    assert revision_of(client, "chat") == "one"

    _, steps = apply(supervisor, chat=new)  # its first try meets the last fault
    assert [state for _, state in order_of(steps)] == ["stopped", "starting", "ready"]
    assert revision_of(client, "chat") == "two"


def test_a_removed_model_takes_no_new_job_and_answers_those_that_it_has(supervise, client, tmp_path):
    (gate := tmp_path / "gate").touch()
    supervisor = supervise(old=model(engine=GATED | {"fault_folder": tmp_path}, slots=1), kept=model())
    jobs = [client.generate("old", "wait") for _ in range(5)]
    hang_up(supervisor, kept=model())
    eventually(lambda: "takes no new jobs, and has 5" in supervisor.log())
    with pytest.raises(QueueFull, match="is being removed"):
        client.generate("old", "too late")
    gate.unlink()
    assert [job.result(PATIENCE).text for job in jobs] == [" wait"] * 5
    eventually(lambda: list(survey(supervisor.redis_url)) == ["kept"])


def test_adapters_change_under_a_running_job(supervise, client, tmp_path):
    (gate := tmp_path / "gate").touch()
    engine = GATED | {"fault_folder": tmp_path}
    supervisor = supervise(chat=model(engine=engine, loras={"a": "org/a"}))
    job = running(client.generate("chat", "wait", lora="a"))
    with pytest.raises(StokeholdError, match="/no/such/adapter does not exist"):
        apply(supervisor, chat=model(engine=engine, loras={"b": "/no/such/adapter"}))
    assert revision_of(client, "chat", lora="a")

    plan, _ = apply(supervisor, chat=model(engine=engine, loras={"b": "org/b"}))
    assert plan[-1] == "change the adapters of chat, with no restart"
    assert revision_of(client, "chat", lora="b")
    with pytest.raises((InvalidRequest, JobFailed), match="unknown lora 'a'"):
        revision_of(client, "chat", lora="a")
    gate.unlink()
    job.result(PATIENCE)
    assert job.status().attempts == 1


def test_a_bad_file_changes_nothing_and_only_its_holder_can_have_a_file_applied(supervise, client):
    supervisor = supervise(chat=model())
    for text, cause in (("{", "not valid JSON"), ("{}", "has no model")):
        supervisor.fleet_file.write_text(text)
        supervisor.process.send_signal(signal.SIGHUP)
        eventually(lambda cause=cause: cause in supervisor.log())
    with pytest.raises(InvalidRequest, match="there is no GPU 99"):
        apply(supervisor, chat=model(gpus=[99]))

    # The operator has edited the file and looked at the plan. Someone with the Redis URL has seen that.
    file = write_fleet({"models": {"chat": model("edited")}}, supervisor.fleet_file)
    [name] = processes(supervisor.redis_url)

    def ask(id, make_proof):
        async def send(challenge):
            request = ReloadRequest(id=id, action="apply", challenge=challenge, proof=make_proof(challenge))
            async with Store(supervisor.redis_url) as store:
                await Processes(store).ask(name, request)

        def answer():
            status = processes(supervisor.redis_url)[name]
            if id not in status.answers:
                blocking(send, status.challenge)
            return id in status.answers and status.answers[id].state != "working" and status.answers[id]

        return eventually(answer).state

    digest = file_digest(str(file))
    assert ask("replayed", lambda challenge: proof(digest, "plan", challenge)) == "other file"
    assert ask("stale", lambda _: proof(digest, "apply", "an earlier challenge")) == "other file"
    assert ask("settings", lambda _: json.dumps({"models": {"x": model()}})) == "other file"
    assert revision_of(client, "chat") == "one"
    assert ask("operator", lambda challenge: proof(digest, "apply", challenge)) == "done"
    assert revision_of(client, "chat") == "edited"


@pytest.mark.slow
def test_a_later_change_takes_the_place_of_one_that_hangs_and_sigterm_ends_another(supervise, client):
    supervisor = supervise(chat=model())
    endless = model("two", {"start_seconds": 1000})
    with ThreadPoolExecutor() as pool:
        first = pool.submit(apply, supervisor, chat=endless)
        loading = worker_process(supervisor, "chat", replica=1)
        apply(supervisor, chat=model("three"))
        assert "a later change took its place" in str(first.exception())
    assert is_gone(loading)
    assert revision_of(client, "chat") == "three"

    hang_up(supervisor, chat=endless)
    worker_when(supervisor, "chat", lambda worker: worker.state == "starting")
    supervisor.process.terminate()
    assert supervisor.process.wait(PATIENCE) == 0
    assert (workers(supervisor, "chat"), processes(supervisor.redis_url)) == ([], {})


@pytest.mark.slow
def test_a_share_gains_loses_and_rolls_models_while_the_others_stay_loaded(supervise, client):
    def member(*arguments, **settings):
        return model(*arguments, share="card", **settings)

    supervisor = supervise(a=member(), b=member(loras={"x": "org/x"}))
    untouched = worker_process(supervisor, "b")
    apply(supervisor, a=member("two"), b=member(loras={"y": "org/y"}), c=member("new"))
    assert [revision_of(client, name) for name in "ac"] == ["two", "new"]
    with pytest.raises(StokeholdError, match="a cannot start"):
        apply(supervisor, a=member("three", {"nonsense": 1}), b=member(loras={"y": "org/y"}))
    assert revision_of(client, "a") == "two"
    apply(supervisor, b=member(loras={"y": "org/y"}))
    assert revision_of(client, "b", lora="y") == "one"
    assert not is_gone(untouched)
    assert list(survey(supervisor.redis_url)) == ["b"]


@pytest.mark.slow
def test_supervisors_of_one_file_change_in_turn_and_one_with_a_stale_copy_stops_them_all(supervise, client):
    first, second = (supervise(chat=model(), old=model()) for _ in range(2))
    apart = supervise(other=model())
    eventually(lambda: len(processes(apart.redis_url)) == 3)
    with pytest.raises(InvalidRequest, match=f"reads {second.fleet_file}, which differs"):
        apply(first, chat=model("two"))
    assert revision_of(client, "chat") == "one"
    _, steps = apply(second, chat=model("two"))
    assert [state for name, state in order_of(steps) if name == "chat"] == [
        "starting",
        "ready",
        "stopped",
    ] * 2
    assert [step for step in steps if step.startswith("old is")] == [
        "old is left to other supervisors",
        "old is removed",
    ]
    assert revision_of(client, "other") == "one"


@pytest.mark.parametrize("settings", [{}, pytest.param({"share": "card"}, marks=pytest.mark.slow)])
def test_a_model_that_was_given_up_is_tried_again(supervise, client, tmp_path, settings):
    late = model(imports=["written_later"], env={"PYTHONPATH": tmp_path}, **settings)
    supervisor = supervise(wait=False, late=late, idle=model(idle_seconds=1))
    worker_when(supervisor, "late", lambda worker: worker.state == "failed")
    idle = model("two", idle_seconds=1)
    with pytest.raises(StokeholdError, match=r"the file is applied, but .*late cannot start.*written_later"):
        apply(supervisor, late=late, idle=idle)
    assert revision_of(client, "idle") == "two"
    (tmp_path / "written_later.py").touch()
    plan, steps = apply(supervisor, late=late, idle=idle)
    assert plan == ["try again to start late, which has failed"]
    assert order_of(steps) == [("late", "starting"), ("late", "ready")]
    assert revision_of(client, "late") == "one"
