"""Which models are loaded, and which of them are awake together."""

import asyncio
from dataclasses import replace

import pytest

from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.layout.placement import place
from stokehold_worker.supervisor.replica_set import ReplicaSet
from stokehold_worker.supervisor.turns import sharing
from tests.supervisor.live import apply
from tests.supervisor.processes import descendants, is_gone, running, worker_process, worker_when, workers
from tests.support import PATIENCE, eventually, fake_model


def answers(client, model):
    return client.generate(model, "my turn").result(PATIENCE).text == " my turn"


def test_a_model_loads_on_its_first_job_and_unloads_only_when_idle(supervise, client):
    supervisor = supervise(chat=fake_model({"token_seconds": 0.01}, idle_seconds=0.3))
    assert descendants(supervisor) == []
    job = client.generate("chat", "longer than its idle time", max_tokens=100)
    loaded = worker_process(supervisor, "chat")
    job.result(PATIENCE)
    assert job.status().attempts == 1
    eventually(lambda: is_gone(loaded))
    assert answers(client, "chat")
    assert [worker.restarts for worker in workers(supervisor, "chat")] == [0]


@pytest.mark.slow
def test_idle_seconds_is_set_and_unset_on_a_running_model(supervise, client):
    supervisor = supervise(chat=fake_model())
    loaded = worker_process(supervisor, "chat")
    apply(supervisor, chat=fake_model(idle_seconds=0.2))
    eventually(lambda: is_gone(loaded))
    apply(supervisor, chat=fake_model())
    worker_when(supervisor, "chat", lambda worker: worker.state == "ready")
    assert answers(client, "chat")


@pytest.mark.slow
def test_the_least_recently_used_model_of_a_share_is_unloaded(supervise, client):
    member = fake_model(share="card", idle_seconds=1000, max_loaded=2)
    supervisor = supervise(a=member, b=member, c=member)
    assert all(answers(client, model) for model in "aba")
    first, second = (worker_process(supervisor, model) for model in "ab")
    assert answers(client, "c")
    assert (is_gone(first), is_gone(second)) == (False, True)
    assert answers(client, "b")
    assert is_gone(first)


@pytest.mark.slow
def test_models_that_fit_run_together_and_make_way_for_one_that_does_not(supervise, client, tmp_path):
    (gate := tmp_path / "gate").touch()
    small = fake_model(
        {"gpu_memory_utilization": 0.4, "wait_on": "wait", "fault_folder": tmp_path}, share="x"
    )
    supervisor = supervise(a=small, b=small, big=fake_model(share="x"))

    def states():
        return [worker.state for model in ("a", "b", "big") for worker in workers(supervisor, model)]

    for _ in range(2):
        gate.touch()
        jobs = [running(client.generate(model, "wait")) for model in "ab"]
        eventually(lambda: states() == ["ready", "ready", "asleep"])
        big = client.generate("big", "my turn")
        gate.unlink()
        assert [job.result(PATIENCE).text for job in (*jobs, big)] == [" wait", " wait", " my turn"]
        eventually(lambda: states() == ["asleep", "asleep", "ready"])


@pytest.mark.slow
def test_a_sleeper_is_unloaded_when_the_host_has_no_memory_for_the_next(
    redis_server, register, client, monkeypatch
):
    """The real scheduler and workers, in this process, on a host with room for two."""
    tables = dict.fromkeys("abc", fake_model(share="card", idle_seconds=1000))
    register(**tables)

    async def loaded_after(turns):
        async with Store(redis_server.url) as store, asyncio.TaskGroup() as tasks:
            context = Context(store)
            tasks.create_task(notify_often(context))
            placements = place(list(Fleet(models=tables).models.values()), [])
            workers = ReplicaSet([replace(one, weight_bytes=1) for one in placements], context)
            size = workers.replicas[0].host_bytes
            monkeypatch.setattr(
                sharing, "free_memory", lambda: (2 - sum(r.up for r in workers.replicas)) * size
            )
            workers.start(tasks)
            try:
                for model in turns:
                    await asyncio.to_thread(answers, client, model)
                return [replica.model.name for replica in workers.replicas if replica.up]
            finally:
                await workers.cancel()
                await asyncio.gather(*map(workers.remove, list(workers.replicas)))
                context.stopping = True

    async def notify_often(context):  # in place of the supervisor's handler of SIGCHLD
        while not context.stopping:
            context.changes.notify()
            await asyncio.sleep(0.05)

    assert asyncio.run(loaded_after("abac")) == ["a", "c"]
