"""Supervisors with no fleet file, and two that give one name to different models."""

import json
import signal
from contextlib import ExitStack

import pytest

from stokehold.background import blocking
from stokehold.local import Supervisor, survey, write_fleet
from stokehold_core.connection import connect
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import KEY_VARIABLE, FleetFile
from stokehold_core.settings.model import ModelSettings
from stokehold_core.settings.webhooks import SECRET_VARIABLE
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes, ProcessStatus
from stokehold_worker.supervisor.changing.joining import FleetKey, wait_for_offer
from stokehold_worker.supervisor.changing.names import identities
from tests.supervisor.live import apply, apply_file, processes
from tests.support import PATIENCE, eventually, fake_model

KEY = "k" * 32


@pytest.fixture
def start(redis_server, tmp_path_factory):
    """start(*arguments, **variables) runs `stokehold worker`."""
    with ExitStack() as running:

        def start(*arguments, **env):
            env["STOKEHOLD_REDIS_URL"] = redis_server.url
            supervisor = Supervisor(list(map(str, arguments)), env, tmp_path_factory.mktemp("machine"))
            return running.enter_context(supervisor)

        yield start


@pytest.fixture
def keyed(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


def revisions(redis_url, model="m"):
    return [worker.engine and worker.engine.revision for worker in survey(redis_url)[model].workers]


def at(revision, **settings):
    return fake_model({"revision": revision}, **settings)


def offer(redis_url, *sealed):
    """As anyone with the Redis URL could."""
    status = ProcessStatus(
        name="x", kind="supervisor", source="f", version="1", serves={}, challenge="", answers={}
    )

    async def check_in():
        async with Store(redis_url) as store:
            await Processes(store).check_in(status.model_copy(update={"offers": list(sealed)}))

    blocking(check_in)


def test_a_machine_with_no_file_joins_and_apply_reaches_it(keyed, start, redis_server, client, tmp_path):
    fleet = {"models": {"m": at("old", gpus="all", env={"HF_TOKEN": "hf_private"})}}
    fleet["webhooks"] = {"allow": ["http://127.0.0.1:1/"]}
    file = write_fleet(fleet, tmp_path / "fleet.json")
    joiner = start(CUDA_VISIBLE_DEVICES="0,1")  # first, so it must wait
    start(file, CUDA_VISIBLE_DEVICES="5", **{SECRET_VARIABLE: "whsec_" + "A" * 44}).wait_until_ready()
    assert [worker.gpus for worker in joiner.wait_until_ready().workers] == [["0"], ["1"]]

    with connect(redis_server.url) as redis:
        assert json.loads(redis.hget("stokehold:models", "m"))["allow_webhooks"] == ["http://127.0.0.1:1/"]
    on_disk = b"".join(file.read_bytes() for file in redis_server.folder.rglob("*.aof"))
    assert b"has_joined" in on_disk and b"hf_private" not in on_disk and KEY.encode() not in on_disk

    fleet["models"]["m"]["engine"]["revision"] = "new"
    plan, _ = apply_file(redis_server.url, write_fleet(fleet, file))
    assert "replace 2 replicas of m, one at a time" in plan
    assert revisions(redis_server.url) == ["new"] * 3
    assert client.generate("m", "hi").result(PATIENCE).text == " hi"


@pytest.mark.slow
def test_a_machine_that_missed_a_change_catches_up_and_never_goes_back(keyed, start, supervise, redis_server):
    first = supervise(m=at("old"))
    joiner = start().wait_until_ready()
    [old_offer] = [sealed for status in processes(redis_server.url).values() for sealed in status.offers]

    first.stop()
    second = supervise(m=at("new") | {"model": "another"})  # the one that joined is no reason to refuse it
    eventually(lambda: revisions(redis_server.url) == ["new", "new"])

    second.stop()
    proposed = FleetFile(source="f", version="proposed", fleet=Fleet(models={"m": at("proposed")}))
    [status] = processes(redis_server.url).values()

    def has_looked_often():
        offer(redis_server.url, old_offer, FleetKey().seal(proposed, is_applied=False), "not sealed")
        return processes(redis_server.url)[status.name].check_ins > status.check_ins + 16

    eventually(has_looked_often)
    assert revisions(redis_server.url) == ["new"] and joiner.log().count("is applied") == 1


def test_a_wrong_or_short_key_is_named(keyed, redis_server, monkeypatch):
    offer(
        redis_server.url, FleetKey().seal(FleetFile(source="f", version="1", fleet=Fleet()), is_applied=True)
    )

    async def join():
        async with Store(redis_server.url) as store:
            return await wait_for_offer(store)

    assert blocking(join).version == "1"
    for key, problem in (("x" * 32, "is not the key of the fleet"), ("x", "must have at least 32")):
        monkeypatch.setenv(KEY_VARIABLE, key)
        with pytest.raises(InvalidRequest, match=f"{KEY_VARIABLE} {problem}"):
            blocking(join)


def test_another_model_under_a_name_in_use_is_refused_unless_it_is_a_roll(
    start, supervise, redis_server, tmp_path
):
    supervise(m=fake_model())
    file = write_fleet({"models": {"m": fake_model(model="another")}}, tmp_path / "fleet.json")
    refused = start(file)
    assert refused.process.wait(PATIENCE) == 2
    assert "serves fake under this name, and not another" in refused.last_words()
    status = survey(redis_server.url)["m"]
    assert (status.source, len(status.workers)) == ("fake", 1)

    start(file, "--roll").wait_until_ready()
    start(file).wait_until_ready()  # the roll is under way


@pytest.mark.slow
def test_apply_adds_no_other_model_under_a_name_in_use_and_a_dead_holder_is_no_obstacle(supervise):
    holder, other = supervise(m=fake_model()), supervise(n=fake_model())
    with pytest.raises(InvalidRequest, match="serves fake under this name"):
        apply(other, n=fake_model(), m=fake_model(model="another"))
    holder.process.send_signal(signal.SIGKILL)
    assert supervise(m=fake_model(model="another")).workers


def test_copies_of_a_folder_are_one_model_and_revisions_on_the_hub_are_not(tmp_path):
    def same(one, other):
        first, second = (identities(ModelSettings(name="m", **table)) for table in (one, other))
        return not set(first).isdisjoint(second)

    for name, weights in (("a", "1"), ("b", "1"), ("c", "2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(weights)
    a, b, c = ({"model": str(tmp_path / name)} for name in "abc")
    assert same(a, b) and not same(a, c)
    main, v2 = ({"model": "org/name", "engine": {"revision": revision}} for revision in ("main", "v2"))
    assert same({"model": "org/name"}, main) and not same(main, v2)
