import errno
import json
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest, StokeholdError
from stokehold.local import survey
from stokehold_core.connection import connect
from stokehold_core.store.keys import key, outcome_key
from tests.bulk.command import command
from tests.bulk.files import column, parquet, records, texts
from tests.support import PATIENCE, eventually, fake_model, runs


def written(output):
    if output.suffix == ".csv":
        output = output.with_suffix(".csv.run") / "rows.jsonl"
    if output.suffix == ".jsonl":
        return output.read_bytes().count(b"\n") if output.exists() else 0
    return sum(pq.read_metadata(part).num_rows for part in output.glob("*.parquet"))


def held_in_redis(url):
    with connect(url) as redis:
        return [name for pattern in (key("body", "*"), outcome_key("*")) for name in redis.keys(pattern)]


@pytest.fixture
def in_background():
    pool = ThreadPoolExecutor(2)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.mark.parametrize("name", ["out", "out.jsonl", "out.csv"])
@pytest.mark.slow
def test_a_run_killed_three_times_in_different_places_equals_an_unbroken_one(
    fleet, redis_server, supervise, tmp_path, name
):
    supervise(m=fake_model({"token_seconds": 0.01, "max_model_len": 50}, slots=8))
    for file in "ab":
        prompts = [None if number % 50 == 7 else f"{file} {number}" for number in range(200)]
        params = [{"max_tokens": 1 + number % 23} for number in range(200)]
        parquet(tmp_path / "in" / f"{file}.parquet", id=range(200), prompt=prompts, sampling_params=params)
    fleet.client.run(tmp_path / "in", tmp_path / f"unbroken-{name}", model="m", task="generate", keep="id")
    output = tmp_path / name
    words = (tmp_path / "in", "-o", output, "--task", "generate", "--keep", "id", "--json")
    for rows in (0, 30, 160):
        with command(redis_server.url, *words) as process:
            eventually(lambda rows=rows: survey(redis_server.url)["m"].running and written(output) >= rows)
            process.kill()
            assert process.wait() == -signal.SIGKILL
    kept = written(output)
    with command(fleet.url, *words) as process:  # another Redis, which knows nothing of the run
        summary = json.load(process.stdout)
    assert 160 <= kept == summary["resumed"] < summary["rows"] == 400
    assert records(output) == records(tmp_path / f"unbroken-{name}")


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_a_full_disk_ends_the_run_clearly_and_it_resumes(fleet, tmp_path, monkeypatch, name):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    source, output = parquet(tmp_path / "a.parquet", text=texts(3000)), tmp_path / name
    fleet.client.run(source, output, model="m", task="embed", limit=10)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # it would be cut short too, and spoil later imports
    with command(fleet.url, source, "-o", output, "--task", "embed", preexec_fn=fill_the_disk) as process:
        message = process.stderr.read()
        assert process.wait() == 1
    assert os.strerror(errno.EFBIG) in message and "the same command resumes" in message
    assert "Traceback" not in message
    assert 10 <= len(records(output)) < 3000
    assert fleet.client.run(source, output, model="m", task="embed").resumed >= 10
    assert column(output, "row") == list(range(1, 3001))


def test_ctrl_c_frees_the_tasks_and_keeps_finished_rows(redis_server, supervise, tmp_path):
    supervise(m=fake_model({"token_seconds": 0.01}, slots=4))
    params = [{"max_tokens": 1 if number < 3 else 10**5} for number in range(30)]
    source, output = (
        parquet(tmp_path / "a.parquet", prompt=texts(30), sampling_params=params),
        tmp_path / "out",
    )

    def load():
        status = survey(redis_server.url)["m"]
        return status.running + status.waiting

    with command(redis_server.url, source, "-o", output, "--task", "generate") as process:
        eventually(lambda: written(output) == 3)
        assert load() == 27
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    eventually(lambda: load() == 0 and not held_in_redis(redis_server.url))
    assert not (output / "_SUCCESS").exists()


@pytest.mark.parametrize("fault", ["wipe", "restart", "fill"])
def test_a_run_outlasts_trouble_in_redis(
    redis_server, client, register, supervise, tmp_path, in_background, fault
):
    register(m=fake_model())
    seen, url = [], redis_server.url
    run = in_background(
        client.run, texts(3000), tmp_path / "out", model="m", task="embed", on_progress=seen.append
    )
    eventually(lambda: seen and "no worker" in (seen[-1].waiting or ""))
    with connect(url) as redis:
        if fault == "wipe":
            redis.flushall()
        elif fault == "restart":
            redis_server.stop()
            eventually(lambda: "Redis" in seen[-1].waiting)
            redis_server.start()
        else:
            redis.config_set("maxmemory", 128 * 2**20)
            redis.setrange("ballast", 120 * 2**20, "x")  # over the share that new jobs may take
        supervise(m=fake_model())
        if fault == "fill":
            eventually(lambda: "memory limit" in (seen[-1].waiting or ""))
            redis.delete("ballast")
    assert run.result(PATIENCE).ok == 3000
    assert column(tmp_path / "out", "row") == list(range(1, 3001))
    assert held_in_redis(url) == []


def test_on_progress_can_stop_a_run_that_waits_for_a_tokenizer(
    client, register, tmp_path, in_background, monkeypatch
):
    def give_up(summary):
        raise LookupError(summary.waiting)

    monkeypatch.setattr("stokehold.bulk.served._PATIENCE_SECONDS", 0.1)
    register(m=fake_model())
    options = {"model": "m", "task": "embed", "chunk_tokens": 10, "on_progress": give_up}
    run = in_background(client.run, texts(1), tmp_path / "out", **options)
    with pytest.raises(LookupError, match="no worker is ready for model m"):
        run.result(PATIENCE)


@pytest.mark.slow
def test_only_the_row_that_kills_engines_fails(client, supervise, tmp_path):
    supervise(m=fake_model({"die_on": "KILLER"}, retry_seconds=0.01))
    client.run([*texts(5), "KILLER", *texts(5)], tmp_path / "out", model="m", task="embed")
    errors = column(tmp_path / "out", "error")
    assert "died" in errors.pop(5)
    assert errors == [None] * 10


def test_workers_join_and_die_during_a_run(client, supervise, tmp_path, in_background):
    log, gate = tmp_path / "runs", threading.Event()
    model = fake_model({"request_seconds": 0.05, "run_log": log}, slots=16)

    def rows():
        while not gate.is_set():
            yield "text"

    def workers():
        return list(dict.fromkeys(run.pid for run in runs(log)))

    supervise(m=model)
    run = in_background(client.run, rows(), tmp_path / "out", model="m", task="embed", batch_size=256)
    supervise(m=model)
    os.kill(eventually(lambda: len(workers()) == 2 and workers()[0]), signal.SIGKILL)
    gate.set()
    summary = run.result(PATIENCE)
    assert summary.failed == 0
    assert column(tmp_path / "out", "row") == list(range(1, summary.rows + 1))


def test_a_run_stops_when_a_worker_has_another_revision(client, supervise, tmp_path):
    first = supervise(m=fake_model({"revision": "one"}))

    def rows():
        yield from [None] * 4096  # the run has noted the revision before it reads on
        first.stop()
        supervise(m=fake_model({"revision": "two"}))
        yield "text"

    with pytest.raises(InvalidRequest, match="had revision one and now has two"):
        client.run(rows(), tmp_path / "out", model="m", task="embed")
    assert not any(column(tmp_path / "out", "embedding"))


def test_only_a_window_is_read_and_interactive_jobs_pass_it(
    redis_server, client, supervise, tmp_path, in_background
):
    supervise(m=fake_model({"token_seconds": 0.01}, slots=8))
    read = [0]

    def endless():
        while True:
            read[0] += 1
            yield "text"

    run = in_background(client.run, endless(), tmp_path / "out", model="m", task="generate", max_tokens=10**6)
    eventually(lambda: survey(redis_server.url)["m"].waiting > 50)
    assert client.generate("m", "me first").result(PATIENCE).text == " me first"
    assert survey(redis_server.url)["m"].waiting < 100
    assert read[0] <= 10_000 + 4096
    with connect(redis_server.url) as redis:
        for name in redis.keys(key("job", "*")):
            client.job(name.decode().removeprefix(key("job", ""))).cancel()
    with pytest.raises(StokeholdError, match="a task of this run was cancelled"):
        run.result(PATIENCE)


def test_exit_codes_tell_a_partial_run_from_a_clean_one(fleet, tmp_path):
    source = parquet(tmp_path / "a.parquet", text=["a b", None])
    words = (source, "-o", tmp_path / "out", "--task", "embed", "-p", "truncate_prompt_tokens=1")
    for more, code, said in [
        (("--limit", 1), 0, "1 rows in = 1 ok + 0 failed (1 truncated, "),
        ((), 3, "2 rows in = 1 ok + 1 failed (1 truncated, 1 resumed, "),
        (("--dtype", "float16"), 2, "dtype was 'float32' and is now 'float16'"),
    ]:
        with command(fleet.url, *words, *more) as process:
            assert said in "".join(process.communicate())
            assert process.returncode == code


def test_the_command_names_what_it_left_out(fleet, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.csv").write_text("My tickets\nid,text\n1,=a\n")
    for number in range(25):
        (tmp_path / "in" / f"{number:02}.xyz").touch()
    words = (tmp_path / "in", "-o", tmp_path / "out.csv", "--task", "generate", "--json")
    with command(fleet.url, *words) as process:
        summary, said = process.communicate()
    assert (len(json.loads(summary)["left_out"]), len(json.loads(summary)["notes"])) == (25, 2)
    assert "left out 00.xyz: " in said and "25 files left out in all" in said
    assert "a.csv: " in said and "apostrophe" in said
