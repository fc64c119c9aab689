"""`stokehold run`, `client.run` and `client.map` with no running stack that has the model."""

import asyncio
import gc
import json
import signal
import sys
import tempfile
from pathlib import Path

import pandas as pd
import psutil
import pytest

from stokehold import AsyncClient, Client, InvalidRequest, StokeholdError, Unavailable, UnknownModel
from stokehold.bulk.served import _TASK_OF_KINDS
from stokehold.temporary import TemporaryStack
from stokehold_core.processes.launcher import free_port
from tests.cli.commands import survivors, write_fleet
from tests.support import eventually, fake_model, runs


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKEHOLD_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    Path("in.txt").write_text("a cat\na dog\nthis one waits\n")
    engine = {"wait_on": "waits", "fault_folder": str(tmp_path), "run_log": str(tmp_path / "runs")}
    write_fleet(Path("fleet.json"), m=fake_model(engine, drain_seconds=600))


@pytest.fixture
def started():
    """started() gives the live processes that this test has started."""
    earlier = set(psutil.Process().children(recursive=True))
    return lambda: survivors(set(psutil.Process().children(recursive=True)) - earlier)


@pytest.fixture
def _nothing_may_start(monkeypatch):
    monkeypatch.setattr(TemporaryStack, "_start", lambda _: pytest.fail("a stack was started"))


RUN = ("run", "in.txt", "--fleet", "fleet.json", "--task", "generate", "--batch-size", "1")
EMBED = {"fleet": "fleet.json", "task": "embed"}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


@pytest.mark.slow
def test_two_commands_at_once_each_start_a_stack_and_leave_nothing_behind(launch):
    Path("gate").touch()
    commands = [launch(*RUN, "-o", name) for name in ("one.jsonl", "two.jsonl")]
    commands[0].until(lambda: len({run.pid for run in runs(Path("runs"))}) == 2)
    processes = [process for command in commands for process in command.family()]
    Path("gate").unlink()
    for command, name in zip(commands, ("one.jsonl", "two.jsonl"), strict=True):
        assert command.wait() == 0, command.output()
        assert "starting m here, since no stack is running" in command.output()
        assert "m (CPU) ready" in command.output()
        assert [row["error"] for row in lines(name)] == [None] * 3
    assert not survivors(processes)
    assert not list(Path("temp").iterdir()) and not Path("data").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_a_signal_stops_every_process_and_the_same_command_resumes(launch, number):
    Path("gate").touch()
    command = launch(*RUN, "-o", "out.jsonl")
    command.until(lambda: len(lines("out.jsonl")) == 2)
    processes = command.family()
    command.process.send_signal(number)
    assert command.wait() == (130 if number == signal.SIGINT else -9)
    if number == signal.SIGINT:
        assert not survivors(processes)
    eventually(lambda: not survivors(processes))
    Path("gate").unlink()
    again = launch(*RUN, "-o", "out.jsonl")
    assert again.wait() == 0 and "3 ok + 0 failed (2 resumed" in again.output()


def test_ctrl_c_while_the_model_loads_stops_every_process(launch):
    write_fleet(Path("fleet.json"), m=fake_model({"start_seconds": 600}))
    command = launch(*RUN, "-o", "out").until_it_says("m (CPU) starting")
    processes = command.family()
    command.process.send_signal(signal.SIGINT)
    assert command.wait() == 130
    assert not survivors(processes) and not Path("out").exists()


def test_a_redis_that_dies_while_the_model_loads_is_named(launch):
    write_fleet(Path("fleet.json"), m=fake_model({"start_seconds": 600}))
    command = launch(*RUN, "-o", "out").until_it_says("m (CPU) starting")
    [redis] = [process for process in command.family() if process.name().endswith("-server")]
    redis.kill()
    assert command.wait() == 1
    assert "the embedded Redis ended" in command.output()


@pytest.mark.slow
def test_a_run_whose_redis_dies_says_so_and_does_not_wait_for_ever(launch):
    Path("gate").touch()
    command = launch(*RUN, "-o", "out.jsonl")
    command.until(lambda: len(lines("out.jsonl")) == 2)
    processes = command.family()
    [redis] = [process for process in processes if process.name().endswith("-server")]
    redis.kill()
    assert command.wait() == 1
    assert "the embedded Redis ended" in command.output()
    assert not survivors(processes)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (fake_model({"dimension": 3}), "model m cannot start: engine: unknown key 'dimension'"),
        (fake_model(gpus=[99]), "there is no GPU 99"),
        (fake_model({"fault_folder": "./"}, retry_seconds=2), "was told to fail its start"),
    ],
)
def test_a_failed_start_gives_its_cause_and_keeps_its_log(stokehold, started, model, cause):
    for number in range(5):
        Path(f"fail-start-{number}").touch()
    write_fleet(Path("fleet.json"), m=model)
    ran = stokehold(*RUN, "-o", "out")
    assert ran.code == 1 and cause in ran.err.partition("stokehold: ")[2]
    assert cause.split(": ")[-1] in Path(ran.err.split("the log is ")[-1].strip()).read_text()
    assert not started()


@pytest.mark.usefixtures("_nothing_may_start")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.csv -o out", "missing.csv"),
        ("in.txt -o out.xlsx", "out.xlsx"),
        ("in.txt -o out --keep idd", "unknown column 'idd'"),
        ("in.txt -o out --keep idd -p normalize=false", "unknown column 'idd'"),
        ("in.txt -o out -p max_token=3", "did you mean 'max_tokens'"),
        ("in.txt -o out --schema missing.json", "missing.json"),
        ("in.txt -o fleet.json.d", "holds data that no run wrote"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(stokehold, words, cause):
    Path("fleet.json.d").mkdir()
    Path("fleet.json.d/mine.parquet").touch()
    ran = stokehold("run", *words.split(), "--model", "some/model")
    assert ran.code == 2 and cause in ran.err
    assert not Path("out").exists()


@pytest.mark.usefixtures("_nothing_may_start")
def test_a_refused_run_leaves_no_process_with_an_open_client(started):
    with Client() as client:
        with pytest.raises(InvalidRequest, match="missing"):
            client.run("missing.csv", "out", **EMBED)
        assert not started() and not list(Path("temp").iterdir())


@pytest.mark.usefixtures("_nothing_may_start")
def test_a_wrong_table_or_a_model_that_the_fleet_file_lacks_is_refused_before_a_start():
    with pytest.raises(InvalidRequest, match="no column is called"):
        Client().map(pd.DataFrame({"body": ["a"]}), model="some/model")
    with pytest.raises(UnknownModel, match="the fleet file has: m"):
        Client().run(["a"], "out", model="n", **EMBED)


@pytest.mark.usefixtures("_nothing_may_start")
@pytest.mark.parametrize("way", ["option", "variable"])
def test_a_named_redis_that_is_down_is_an_error(stokehold, monkeypatch, way):
    url = f"redis://127.0.0.1:{free_port()}"
    monkeypatch.setenv("STOKEHOLD_REDIS_URL", url if way == "variable" else "")
    ran = stokehold(*RUN, "-o", "out", *(["--redis-url", url] if way == "option" else []))
    assert ran.code == 4 and "Redis is unavailable" in ran.err


def test_with_no_stack_a_name_that_is_no_model_keeps_its_exit_code(stokehold):
    ran = stokehold("run", "in.txt", "-o", "out", "--model", "mini")
    assert ran.code == 4 and "stokehold up" in ran.err and "mini is not downloaded" in ran.err


@pytest.mark.usefixtures("_nothing_may_start")
def test_a_running_stack_serves_its_model_by_name_alias_or_source(supervise, client, tmp_path):
    Path("weights").mkdir()
    source = str(tmp_path / "weights")
    supervise(chat=fake_model(model=source, aliases=["gpt"]), mini=fake_model(model="some/model"))
    write_fleet(Path("fleet.json"), chat=fake_model(model=source))
    ways = [{"model": name} for name in ("chat", "gpt", "./weights", Path("weights"), "some/model")]
    for number, way in enumerate([*ways, {"fleet": "fleet.json"}]):
        assert client.run(["a"], f"out-{number}", task="embed", **way).ok == 1
    with pytest.raises(UnknownModel, match="did you mean 'chat'"):
        client.run(["a"], "out", model="caht", task="embed")


def test_a_model_that_the_running_stack_lacks_is_started_beside_it(register, client):
    register(m=fake_model(model="some/model"))
    with pytest.raises(UnknownModel, match=r"(?s)models: m.*some/modle is not downloaded"):
        client.run(["a"], "out", model="some/modle", task="embed")
    assert client.run(["a"], "out", **EMBED).ok == 1  # that stack's `m` has no worker, and is another model


def test_a_stack_that_has_stopped_is_no_obstacle(stokehold):
    Path("old").mkdir()
    Path("old/redis-url").write_text(f"redis://127.0.0.1:{free_port()}")
    assert stokehold(*RUN, "-o", "out", "--data-dir", "old", "--json").json()["ok"] == 3


@pytest.mark.slow
def test_an_open_client_keeps_one_model_loaded(started, monkeypatch):
    write_fleet(Path("fleet.json"), m=fake_model(), wide=fake_model({"dimensions": 16}))
    frame = pd.DataFrame({"text": ["a cat"]})
    with Client() as client:
        assert client.run("in.txt", "out", model="m", **EMBED).ok == 3
        first = started()
        assert len(client.map(frame, model="m", **EMBED)["embedding"][0]) == 8
        with pytest.raises(InvalidRequest):
            client.run("missing.csv", "other", model="m", **EMBED)
        assert set(started()) == set(first)
        assert len(client.map(frame, model="wide", **EMBED)["embedding"][0]) == 16
        assert started() and not survivors(first)
        with pytest.raises(Unavailable, match="no Redis is named"):
            client.embed("wide", "a single job needs a running stack")
    assert not started()
    monkeypatch.setattr(TemporaryStack, "_start", lambda _: pytest.fail("a stack was started"))
    Path("in.txt").write_text("another\n")
    with pytest.raises(InvalidRequest, match=r"in\.txt has changed"):
        Client().run("in.txt", "out", model="m", fleet="fleet.json")


def test_the_supervisor_is_told_how_much_work_there_is_and_told_again_when_it_grows():
    def told():
        [log] = Path("temp").glob("stokehold-*/worker.log")
        return json.loads(log.with_name("fleet.json").read_text())["models"]["m"]["workload"], log.read_text()

    options = {"fleet": "fleet.json", "task": "generate", "max_tokens": 5}
    Path("long.txt").write_text(f"{'a' * 398}\n" * 100)
    with Client() as client:
        client.run("long.txt", "first", limit=2, **options)
        assert told()[0] == {"prompt_tokens": 200, "answer_tokens": 10, "is_open_ended": False}
        client.run("long.txt", "all", **options)
        eventually(lambda: "is applied" in told()[1])
        assert told()[0] == {"prompt_tokens": 10_200, "answer_tokens": 510, "is_open_ended": False}
        assert len({run.pid for run in runs(Path("runs"))}) == 1


def test_a_client_that_is_dropped_stops_its_stack(started):
    assert Client().run(iter(["a", "b"]), "out", **EMBED).ok == 2
    gc.collect()
    eventually(lambda: not started())


async def test_async_calls_share_one_start_and_the_task_follows_from_the_model(started, monkeypatch, capfd):
    monkeypatch.setitem(_TASK_OF_KINDS, ("generate", "embed", "pool"), "embed")  # the fake does all three
    async with AsyncClient() as client:
        summary, frame = await asyncio.gather(
            client.run("in.txt", "out", fleet="fleet.json"),
            client.map(pd.DataFrame({"text": ["a"]}), fleet="fleet.json"),
        )
        assert summary.ok == 3 and "embedding" in frame
        assert len({run.pid for run in runs(Path("runs"))}) == 1
        chat = await client.map(pd.DataFrame({"prompt": ["a"]}), fleet="fleet.json", chat=True)
        assert "finish_reason" in chat
    assert not started()
    assert capfd.readouterr().err.count("starting m here") == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(StokeholdError, match="its vllm extra"):
        Client().run(["a"], "out", model="some/model")
