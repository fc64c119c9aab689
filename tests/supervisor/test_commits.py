"""A fleet stays on one commit of a hub model, whatever restarts, until `apply` moves it."""

import pytest

from stokehold import StokeholdError
from stokehold_core.connection import connect
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.pooling.pipeline import read_pipeline
from stokehold_worker.engine.vllm.source import Source
from stokehold_worker.supervisor.changing.commits import at_commit, branch_of
from tests.supervisor.hub import MODEL, Hub
from tests.supervisor.live import apply
from tests.supervisor.processes import worker_process, worker_when, workers
from tests.supervisor.test_speedups import model as stand_in
from tests.support import PATIENCE, eventually

CHAT = stand_in() | {"model": MODEL, "backend": "vllm"}


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub
        hub.shutdown()


@pytest.fixture
def new_machine(supervise, hub, monkeypatch, tmp_path_factory):
    """Starts a supervisor that has downloaded nothing."""

    def start():
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        return supervise(chat=CHAT)

    return start


def revisions(supervisor):
    return [worker.engine and worker.engine.revision for worker in workers(supervisor, "chat")]


def test_a_new_commit_reaches_no_worker_until_apply_and_then_every_later_one(hub, new_machine, client):
    old = hub.push()
    first = new_machine()
    new = hub.push()
    worker_process(first, "chat").kill()
    worker_when(first, "chat", lambda worker: worker.restarts and worker.state == "ready")
    with new_machine() as second:
        assert revisions(second) == [old, old]
        assert f"chat stays at the fleet's commit {old}" in second.log()

    with pytest.raises(StokeholdError, match="gone back"):
        apply(first, chat=CHAT, bad=CHAT | {"imports": ["no_such_module"]})
    assert client.generate("chat", "hi").result(PATIENCE).revision == old

    plan, _ = apply(first, chat=CHAT)
    move = f"move {MODEL}@main from commit {old[:12]} to {new[:12]}"
    assert plan == [move, "replace 1 replica of chat, one at a time"]
    assert apply(first, chat=CHAT)[0] == []
    hub.push()
    third = new_machine()
    eventually(lambda: revisions(third) == [new, new])


def test_redis_cannot_make_a_worker_load_a_commit_that_the_branch_never_had(hub, new_machine, redis_server):
    newest = hub.push()
    with connect(redis_server.url) as redis:
        redis.set(f"stokehold:commit:{MODEL}@main", "f" * 40)
    assert revisions(new_machine()) == [newest]


@pytest.mark.parametrize(
    ("table", "branch"),
    [
        ({"model": MODEL, "engine": {"revision": "v2"}}, f"{MODEL}@v2"),
        ({"model": f"{MODEL}:Q4_K_M"}, f"{MODEL}@main"),
        ({"model": MODEL, "engine": {"revision": "a" * 40}}, ""),
        ({"model": MODEL, "env": {"HF_HUB_OFFLINE": "1"}}, ""),
        ({"model": MODEL, "env": {"HF_HUB_OFFLINE": "0"}}, f"{MODEL}@main"),
        ({"model": "/models/chat"}, ""),
        ({"model": "s3://models/chat"}, ""),
    ],
)
def test_only_a_branch_or_tag_on_the_hub_is_held(table, branch):
    assert branch_of(ModelSettings(name="m", **table)) == branch


def test_another_repositorys_tokenizer_is_not_looked_for_at_the_models_commit():
    model = ModelSettings(name="m", model=MODEL, engine={"tokenizer": "acme/tokenizer"})
    assert at_commit(model, "a" * 40).engine["tokenizer_revision"] == "main"


def test_a_file_that_a_mirror_answers_with_a_plain_404_is_missing_and_no_outage(hub, monkeypatch, tmp_path):
    hub.push()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model = ModelSettings(name="m", model=MODEL, env={"HF_ENDPOINT": hub.url})
    assert not read_pipeline(model, Source()).modules
