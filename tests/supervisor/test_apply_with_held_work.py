"""What an operator has drained or paused stays so through `apply`."""

from concurrent.futures import ThreadPoolExecutor

from stokehold.background import blocking
from stokehold_core.store import Store
from tests.supervisor.live import apply
from tests.supervisor.processes import workers
from tests.support import PATIENCE, eventually, fake_model


def pause(supervisor, name, paused=True):
    async def ask():
        async with Store(supervisor.redis_url) as store:
            await store.set_paused(name, paused)

    blocking(ask)


def test_a_drained_workers_successor_is_drained_and_no_other(supervise):
    supervisor = supervise(chat=fake_model(replicas=2))
    pause(supervisor, workers(supervisor, "chat")[0].name)
    _, steps = apply(supervisor, chat=fake_model({"revision": "two"}, replicas=2))
    assert sum("is drained, as the worker that it replaces was" in step for step in steps) == 1
    eventually(lambda: sorted(worker.state for worker in workers(supervisor, "chat")) == ["paused", "ready"])


def test_so_it_is_on_a_full_gpu_where_the_old_worker_stops_first(supervise, client, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a")
    supervisor = supervise(chat=fake_model(gpus=[0]))
    pause(supervisor, workers(supervisor, "chat")[0].name)
    job = client.generate("chat", "hi")
    _, steps = apply(supervisor, chat=fake_model({"revision": "two"}, gpus=[0]))
    assert steps[0].endswith("has stopped")
    [successor] = eventually(lambda: [one for one in workers(supervisor, "chat") if one.state == "paused"])
    assert job.status().state == "queued"
    pause(supervisor, successor.name, False)
    assert job.result(PATIENCE).revision == "two"


def test_apply_says_why_a_paused_models_removal_waits(supervise, client):
    supervisor = supervise(chat=fake_model(), other=fake_model())
    pause(supervisor, "chat")
    job = client.generate("chat", "hi")
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(apply, supervisor, other=fake_model())
        eventually(lambda: "but it is paused" in supervisor.log())
        pause(supervisor, "chat", False)
        _, steps = removal.result(PATIENCE)
    assert steps[0].endswith(
        "has 1 to answer before it stops, but it is paused: `stokehold resume chat`, or cancel them"
    )
    assert job.result(PATIENCE).text
