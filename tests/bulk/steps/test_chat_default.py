"""A run sends its texts as chats if the model has a chat template, and an output goes on as it began."""

import json
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from stokehold import Client, InvalidRequest
from stokehold.local import LocalSupervisor, survey
from stokehold_core.processes.embedded import EmbeddedRedis
from tests.bulk.command import command
from tests.bulk.files import column, jsonl, parquet
from tests.support import PATIENCE, eventually, fake_model

GENERATE = {"model": "m", "task": "generate"}


def as_chat(text):
    return [{"role": "user", "content": text}]


def sent(log):
    """The inputs that the engines have had since the last call."""
    lines = log.read_text().splitlines() if log.exists() else []
    log.write_text("")
    return [json.loads(line)["input"] for line in lines]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """`m` has a chat template, and `base` has none."""
    folder = tmp_path_factory.mktemp("chat-default")
    logged = {"request_log": folder / "requests"}
    models = {
        "m": fake_model(logged),
        "base": fake_model(logged | {"has_chat_template": False}, model="base"),
    }
    with (
        EmbeddedRedis(folder, settings={"appendonly": "no"}) as redis,
        LocalSupervisor(redis.url, {"models": models}, folder).wait_until_ready(),
    ):
        yield redis.url, folder / "requests"


@pytest.fixture
def run(stack, tmp_path):
    """Runs a file of texts to one output, and gives what the engine was sent."""
    url, log = stack
    with Client(url) as client:

        def run(texts, **options):
            sent(log)
            source = parquet(tmp_path / "a.parquet", text=texts)
            client.run(source, tmp_path / "out", **GENERATE | options)
            return sent(log)

        yield run


@pytest.mark.parametrize(
    ("options", "input"),
    [({}, as_chat("a")), ({"chat": False}, "a"), ({"model": "base"}, "a"), ({"echo": True}, "a")],
    ids=["template", "no chat", "no template", "echo"],
)
def test_a_text_is_a_users_message_if_the_model_has_a_chat_template(run, options, input):
    assert run(["a"], **options) == [input]


def test_map_follows_the_model_too(stack, address_of):
    url, log = stack
    sent(log)
    with Client(address_of(url)) as client:
        for model in ("m", "base"):
            client.map(pd.DataFrame({"text": ["a"]}), model=model, task="generate")
    assert sent(log) == [as_chat("a"), "a"]


@pytest.mark.parametrize(("flags", "input"), [((), as_chat("a")), (("--no-chat",), "a")])
def test_the_command_has_the_same_default(stack, tmp_path, flags, input):
    url, log = stack
    sent(log)
    source = parquet(tmp_path / "a.parquet", text=["a"])
    with command(url, source, "-o", tmp_path / "out", "--task", "generate", *flags) as process:
        assert process.wait() == 0
    assert sent(log) == [input]


def test_batch_lines_are_sent_as_they_are(stack, tmp_path):
    url, log = stack
    sent(log)
    line = {"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a"}}
    with Client(url) as client:
        client.run(jsonl(tmp_path / "a.jsonl", line), tmp_path / "out.jsonl", **GENERATE)
    assert sent(log) == ["a"]


@pytest.mark.parametrize(("chat", "shape"), [(False, str), (True, as_chat)])
def test_an_output_goes_on_as_it_began(run, chat, shape):
    run(["a", "b"], chat=chat, limit=1)
    assert run(["a", "b"]) == [shape("b")]
    assert run(["a", "b", "c"], update=True) == [shape("c")]
    with pytest.raises(InvalidRequest, match="chat was"):
        run(["a", "b", "c"], chat=not chat)
    assert run(["a"], overwrite=True) == [as_chat("a")]


def test_an_update_with_another_model_follows_that_model(run):
    assert [run(["a"], model=model, update=True) for model in ("base", "m", "base")] == [
        *(["a"], [as_chat("a")], ["a"])
    ]


def test_a_run_that_failed_for_want_of_a_template_is_mended_by_leaving_chat_out(run, tmp_path):
    run(["a"], model="base", chat=True)
    assert "no chat template" in column(tmp_path / "out", "error")[0]
    assert run(["a"], model="base") == ["a"]


def test_a_system_message_is_refused_with_no_chat(run):
    with pytest.raises(InvalidRequest, match="a system message needs a chat"):
        run(["a"], system="Be brief.", chat=False)


BEGIN = """
    import json, sys
    from stokehold import Client

    with Client(sys.argv[1]) as client:
        client.run("a.parquet", "out", model="m", task="generate", limit=1, **json.loads(sys.argv[2]))
"""


def test_an_output_of_a_release_goes_on_with_plain_texts(released, stack, run, tmp_path):
    parquet(tmp_path / "a.parquet", text=["a", "b"])
    released.script(BEGIN, stack[0], "{}", cwd=tmp_path)
    assert run(["a", "b"]) == ["b"]
    # Release 0.1 stored no hashes, by which the old rows of a changed file would be known.
    expected = ["a", "b", "c"] if released.commit == "c7d2d88" else ["c"]
    assert run(["a", "b", "c"], update=True) == expected


def test_answers_to_a_system_message_that_a_release_left_unfilled_are_run_again(
    released, stack, run, tmp_path
):
    parquet(tmp_path / "a.parquet", text=["a"])
    released.script(BEGIN, stack[0], json.dumps({"system": "Be {text}"}), cwd=tmp_path)
    with pytest.raises(InvalidRequest, match="--update"):
        run(["a"], system="Be {text}")
    assert run(["a"], system="Be {text}", update=True) == [
        [{"role": "system", "content": "Be a"}, *as_chat("a")]
    ]


def test_a_run_with_no_worker_up_waits_to_learn_of_the_template(
    redis_server, register, supervise, address_of, tmp_path
):
    model = fake_model({"request_log": tmp_path / "requests"})
    register(m=model)
    with ThreadPoolExecutor(1) as thread, Client(address_of(redis_server.url)) as client:
        with pytest.raises(InvalidRequest, match="txet"):  # which needs no worker
            client.run(["a"], tmp_path / "out", column="txet", **GENERATE)
        running = thread.submit(client.run, ["a"], tmp_path / "out", **GENERATE)
        eventually(lambda: survey(redis_server.url)["m"].waiting)  # the backlog that scales it from zero
        supervise(m=model)
        assert running.result(PATIENCE).ok == 1
    assert sent(tmp_path / "requests") == [as_chat("a")]


def test_a_run_with_no_stack_follows_the_model_and_resumes(tmp_path):
    model = fake_model({"request_log": str(tmp_path / "requests")})
    (tmp_path / "fleet.json").write_text(json.dumps({"models": {"m": model}}))
    for limit in (1, 2):  # each client checks the output before it starts the model
        with Client(data_dir=tmp_path / "data") as client:
            client.run(["a", "b"], tmp_path / "out", fleet=tmp_path / "fleet.json", limit=limit, **GENERATE)
    assert sent(tmp_path / "requests") == [as_chat("a"), as_chat("b")]
