import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from stokehold import Client
from stokehold.local import LocalSupervisor
from stokehold_core.processes.embedded import EmbeddedRedis, free_port
from tests.cli.commands import STOKEHOLD
from tests.support import eventually, fake_model

HOSTILE = "[bold red]a[/] :smile: \x1b]0;title\x07\x9b2J é"
ONCE = pytest.mark.parametrize("transport", ["redis"])
SPELT_OUT = r"[bold red]a[/] :smile: \x1b]0;title\x07\x9b2J é"


@pytest.fixture(scope="module")
def fleet_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    engine = {"replies": {"hostile": HOSTILE}, "fail_on": "boom", "max_model_len": 20, "token_seconds": 0.005}
    with (
        EmbeddedRedis(folder, settings={"appendfsync": "no"}) as redis,
        LocalSupervisor(redis.url, {"models": {"m": fake_model(engine)}}, folder) as supervisor,
    ):
        supervisor.wait_until_ready()
        yield redis.url


@pytest.fixture(autouse=True)
def _named_by_the_environment(fleet_url, transport, address_of, monkeypatch):
    monkeypatch.setenv(
        "STOKEHOLD_URL" if transport == "gateway" else "STOKEHOLD_REDIS_URL", address_of(fleet_url)
    )


def test_generate_prints_the_answer_alone(stokehold):
    assert stokehold("generate", "m", "one two", "--max-tokens", 3) == (0, " one two one\n", "")


def test_a_streamed_answer_equals_the_whole_one(stokehold):
    assert stokehold("generate", "m", "one two", "--stream").out == " one two\n"
    events = [
        json.loads(line) for line in stokehold("generate", "m", "a b", "--stream", "--json").out.splitlines()
    ]
    assert "".join(event["text"] for event in events) == " a b"


def test_an_option_wins_over_a_pair_and_a_pair_over_the_json(stokehold):
    given = ["generate", "m", "x", "--params", '{"max_tokens": 1, "echo": true}']
    assert stokehold(*given).out == "x x\n"
    assert stokehold(*given, "-p", "max_tokens=2").out == "x x x\n"
    assert stokehold(*given, "-p", "max_tokens=2", "--max-tokens", 3).out == "x x x x\n"


def test_a_pair_is_read_by_its_fields_type(stokehold):
    assert stokehold("generate", "m", "0 1 2", "-p", "stop=1").out == " 0 \n"
    assert stokehold("generate", "m", "0 1 2", "-p", 'stop=["2"]').out == " 0 1 \n"


@pytest.mark.parametrize(
    "words",
    [["hi", "--chat"], ["hi", "--system", "Be brief."], ['[{"role":"user","content":"hi"}]', "--messages"]],
)
def test_the_chat_options_send_a_conversation(stokehold, words):
    assert stokehold("generate", "m", *words).out == " hi\n"
    assert "not conversations" in stokehold("generate", "m", *words, "-p", "echo=true").err


@ONCE
def test_stdin_as_an_editor_saves_it_reads_like_clean_text():
    command = [*STOKEHOLD, "generate", "m", "-", "-p", "echo=true", "--max-tokens", "1", "--json"]
    printed = subprocess.run(
        command, input="\ufeffcafé\r\nnoir\r\n".encode(), capture_output=True, check=True
    )
    assert json.loads(printed.stdout)["text"] == "café\nnoir café"


@pytest.mark.parametrize("how", [[], ["--stream"]])
def test_an_answer_cannot_steer_the_terminal(stokehold, how):
    assert stokehold("generate", "m", "hostile", *how).out == SPELT_OUT + "\n"


def test_json_keeps_an_answer_exactly(stokehold):
    ran = stokehold("generate", "m", "hostile", "--json")
    assert ran.json()["text"] == HOSTILE
    assert ran.out.strip().isprintable()


def test_embed_prints_the_clients_vectors_one_to_a_line(stokehold):
    with Client() as client:
        expected = client.embed("m", ["a", "b"], normalize=False).result().vectors
    words = ["embed", "m", "a", "b", "-p", "normalize=false"]
    assert np.array_equal([json.loads(line) for line in stokehold(*words).out.splitlines()], expected)
    assert np.array_equal(stokehold(*words, "--json").json()["vectors"], expected)


def test_pool_takes_texts_a_query_or_an_object(stokehold):
    pairs = json.dumps({"query": "bees", "documents": ["trains", "bees"]})
    assert stokehold("pool", "m", "trains", "bees", "--query", "bees").out == "0.0\n1.0\n"
    assert stokehold("pool", "m", pairs, "--task", "rerank", "--json").json()["data"][0]["index"] == 1
    assert stokehold("pool", "m", '{"tile": 7}', "--task", "plugin").out == '{"tile": 7}\n'
    assert "label" in stokehold("pool", "m", "{not json", "--task", "classify").json()


def test_a_detached_job_is_collected_by_its_id(stokehold, transport):
    tenant = "default" if transport == "gateway" else "acme"
    options = ("--tenant", tenant, "--metadata", '{"order": 7}')
    job_id = stokehold("generate", "m", "later", "--detach", *options).out.strip()
    job = stokehold("job", job_id, "--wait", "--json").json()
    assert (job["state"], job["tenant"], job["result"]["text"]) == ("succeeded", tenant, " later")
    assert job["metadata"] == {"order": 7}
    assert stokehold("job", job_id).out.endswith("\n later\n")


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["generate", "m", "boom"], 1, "told to fail"),
        (["generate", "m", "w", "--max-tokens", 10**5, "--deadline", 0.05], 1, "deadline"),
        (["generate", "mm", "hi"], 2, "did you mean 'm'"),
        (["generate", "m", "hi", "-p", "temperature=warm"], 2, "temperature"),
        (["generate", "m", "hi", "-p", "temperatur=0"], 2, "did you mean 'temperature'"),
        (["generate", "m", "hi", "-p", "seed"], 2, "NAME=VALUE"),
        (["generate", "m", "hi", "--params", "{"], 2, "not valid JSON"),
        (["generate", "m", "word " * 21], 2, "limit of 20"),
        (["generate", "m", "caf\udce9"], 2, "UTF-8"),
        (["embed", "m", "a", ""], 2, "input[1] is empty"),
        (["pool", "m", "a", "--task", "score"], 2, "--query"),
        (["job", "no-such-job"], 2, "never submitted"),
        (["cancel", "\x1b[2J"], 2, "never submitted"),
        (["status", "--redis-url", "http://127.0.0.1"], 2, "URL is not valid"),
        (["worker", "fleet.toml", "--probes", "a:b", "--redis-url", "memory://unused"], 2, "HOST:PORT"),
        (["generate", "m", "w", "--max-tokens", 200, "--timeout", 0], 5, "it goes on"),
    ],
)
def test_a_failure_is_one_line_and_an_exit_code(stokehold, words, code, cause):
    ran = stokehold(*words)
    assert (ran.code, ran.out) == (code, "")
    (line,) = ran.err.splitlines()
    assert line.startswith("stokehold: ") and cause in line and line.isprintable()


@ONCE
def test_a_redis_that_is_away_or_unnamed_gives_exit_code_4(stokehold, monkeypatch, tmp_path):
    assert stokehold("status", "--redis-url", f"redis://127.0.0.1:{free_port()}").code == 4
    monkeypatch.delenv("STOKEHOLD_REDIS_URL")
    ran = stokehold("status", "--data-dir", tmp_path)
    assert ran.code == 4 and "stokehold up" in ran.err


def test_ctrl_c_cancels_the_job(launch):
    command = launch("generate", "m", "again", "--max-tokens", 10**5, "--stream").until_it_says("again")
    command.process.send_signal(signal.SIGINT)
    assert command.wait() == 130
    said = re.fullmatch(r"( again)+\s+job (\S+) was cancelled\n", command.output())
    assert said, command.output()
    with Client() as client:
        job = client.job(said[2])
        eventually(lambda: job.status().state == "cancelled")


@ONCE
@pytest.mark.parametrize(("command", "module"), [("flower", "flower"), ("gateway", "fastapi")])
def test_a_missing_extra_is_named(stokehold, monkeypatch, command, module):
    monkeypatch.setitem(sys.modules, module, None)
    ran = stokehold(command)
    assert ran.code == 1 and f"'stokehold[{command}]'" in ran.err


@ONCE
def test_the_commands_load_nothing_heavy_until_they_run():
    program = "import sys, stokehold_cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"celery", "numpy", "pyarrow", "fastapi", "flower", "aiohttp", "torch", "vllm"} & set(loaded)
