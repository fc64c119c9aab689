"""MemoryFleet and FakeFleet, as an app's own tests use them."""

import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest
from openai import OpenAI
from standardwebhooks import Webhook

from stokehold import (
    AsyncClient,
    InvalidRequest,
    JobCancelled,
    JobExpired,
    JobFailed,
    StokeholdError,
    UnknownJob,
)
from stokehold.background import blocking
from stokehold.testing import FakeFleet, MemoryFleet, RecordedRequest, ToolCall
from stokehold_core.processes.embedded import EmbeddedRedis
from tests.batches.test_webhooks import Receiver
from tests.support import PATIENCE, eventually

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
REPLIES = {
    "capital": "It is Paris.",
    "umbrella": ToolCall("weather", {"city": "Zürich"}),
    "trip": [ToolCall("weather", {"city": "Rome"}), ToolCall("time")],
    "Rainy": "Take one.",
}
ENDLESS = {"max_tokens": 10_000, "stream": True}


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def options(receiver):
    return {"replies": REPLIES, "fail_on": "boom", "token_seconds": 0.01, "webhooks": [receiver.url]}


@pytest.fixture(scope="module")
def fake_fleet(options):
    with FakeFleet("chat", "mini", gateway=True, **options) as fleet:
        yield fleet


@pytest.fixture(params=["MemoryFleet", "FakeFleet"])
def fleet(request, options):
    if request.param == "FakeFleet":
        yield request.getfixturevalue("fake_fleet")
    else:
        with MemoryFleet("chat", "mini", **options) as fleet:
            yield fleet


def test_all_three_kinds_of_job_are_answered(fleet):
    client = fleet.client
    assert client.generate("chat", "The capital?").result(PATIENCE).text == "It is Paris."
    assert client.embed("mini", ["a", "b"]).result(PATIENCE).vectors.shape == (2, 8)
    pairs = {"query": "bees", "documents": ["trains", "bees"]}
    assert client.pool("mini", pairs).result(PATIENCE).data == [0, 1]


async def test_an_async_client_streams(fleet):
    async with AsyncClient(fleet.redis_url) as client:
        job = await client.generate("chat", "The capital?", stream=True)
        assert [event.text async for event in job.stream(timeout=PATIENCE)] == ["It", " is", " Paris.", ""]


def test_jobs_fail_expire_and_are_cancelled(fleet):
    with pytest.raises(JobFailed, match="told to fail"):
        fleet.client.generate("chat", "boom").result(PATIENCE)
    with pytest.raises(JobExpired):
        fleet.client.generate("chat", "a", ENDLESS, deadline=0.2).result(PATIENCE)
    job = fleet.client.generate("chat", "a", ENDLESS)
    next(job.stream(timeout=PATIENCE))
    assert job.status().state == "running"
    assert job.cancel()
    with pytest.raises(JobCancelled):
        job.result(PATIENCE)


def test_a_bulk_run_ends(fleet, tmp_path):
    summary = fleet.client.run(
        [f"text {n}" for n in range(500)], tmp_path / "out", model="mini", task="embed"
    )
    assert (summary.ok, summary.complete) == (500, True)


def test_requests_are_recorded_in_order_with_their_options(fleet):
    earlier = len(fleet.requests)
    fleet.client.generate("chat", said("a\u2028b"), max_tokens=2, tenant="ann", priority="low").result(
        PATIENCE
    )
    fleet.client.embed("mini", "cat", normalize=False).result(PATIENCE)
    fleet.client.pool("mini", ["cat"], task="classify").result(PATIENCE)
    assert fleet.requests[earlier:] == [
        RecordedRequest("chat", "generate", said("a\u2028b"), {"max_tokens": 2}, "ann", "low"),
        RecordedRequest("mini", "embed", ["cat"], {"normalize": False}, "default", "normal"),
        RecordedRequest("mini", "pool", ["cat"], {}, "default", "normal", task="classify"),
    ]


def test_a_request_that_the_model_refuses_is_recorded_too(fleet):
    with pytest.raises(InvalidRequest, match="over the model's limit"):
        fleet.client.generate("chat", "word " * 3000).result(PATIENCE)
    assert fleet.requests[-1].input == "word " * 3000


def test_a_scripted_tool_is_called_and_its_result_is_answered(fleet):
    messages = said("Do I need an umbrella?")
    [call] = fleet.client.generate("chat", messages, tools=TOOLS).result(PATIENCE).choices[0].tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "weather",
        {"city": "Zürich"},
    )
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Rainy"},
    ]
    assert fleet.client.generate("chat", messages, tools=TOOLS).result(PATIENCE).text == "Take one."


def test_a_reply_may_call_several_tools(fleet):
    calls = (
        fleet.client.generate("chat", said("Plan a trip"), tools=TOOLS).result(PATIENCE).choices[0].tool_calls
    )
    assert [call["function"]["name"] for call in calls] == ["weather", "time"]
    assert len({call["id"] for call in calls}) == 2


def test_a_tenants_webhook_is_signed_with_its_own_secret(fleet, receiver):
    job = fleet.client.generate("chat", "Hi", webhook=receiver.url, tenant="acme")
    [call] = eventually(lambda: [call for call in receiver.calls if call.job["id"] == job.id])
    assert Webhook(fleet.webhook_secret_of("acme")).verify(call.body, call.headers)["data"]["id"] == job.id


def test_a_start_ends_with_its_cause_when_redis_dies_for_good(monkeypatch):
    start = EmbeddedRedis.start

    def start_and_die(redis):
        start(redis)
        redis.process.kill()

    monkeypatch.setattr(EmbeddedRedis, "start", start_and_die)
    with pytest.raises(StokeholdError, match="the embedded Redis ended"), FakeFleet("chat"):
        pass


def test_a_listed_webhook_is_called_and_signed_and_any_other_is_refused(fleet, receiver):
    metadata = {"order": 2**53 + 1, "tags": [], "note": 'é "\n'}
    job = fleet.client.generate("chat", "Hi", webhook=f"{receiver.url}/done", metadata=metadata)
    [call] = eventually(lambda: [call for call in receiver.calls if call.job["id"] == job.id])
    assert call.job["metadata"] == metadata
    assert Webhook(fleet.webhook_secret).verify(call.body, call.headers)["type"] == "job.succeeded"
    with pytest.raises(InvalidRequest, match="webhook"):
        fleet.client.generate("chat", "Hi", webhook=receiver.url.replace("/hooks", "/other"))


def test_openais_sdk_streams_a_tool_call_from_the_fake_fleets_gateway(fake_fleet):
    openai = OpenAI(base_url=f"{fake_fleet.gateway_url}/v1", api_key="unused", timeout=PATIENCE)
    with openai.chat.completions.stream(model="chat", messages=said("An umbrella?"), tools=TOOLS) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Zürich"})
    assert fake_fleet.requests[-1].input == said("An umbrella?")


def test_memory_fleets_share_nothing_and_leave_nothing_running():
    async def tasks():
        await asyncio.sleep(0.05)  # for the cancelled ones to end
        return asyncio.all_tasks() - {asyncio.current_task()}

    tasks_before, environment = blocking(tasks), dict(os.environ)
    with (
        MemoryFleet("chat", token_seconds=1, webhooks="http://127.0.0.1/") as one,
        MemoryFleet("chat") as two,
    ):
        job = one.client.generate("chat", "a", ENDLESS)
        eventually(lambda: one.requests)
        with pytest.raises(UnknownJob):
            two.client.job(job.id).status()
    assert (len(one.requests), two.requests) == (1, [])
    eventually(lambda: blocking(tasks) <= tasks_before)
    assert dict(os.environ) == environment


def test_a_wrong_option_is_named():
    with pytest.raises(InvalidRequest, match="dimensions"):
        MemoryFleet("chat", dimensions="wide")
    with pytest.raises(TypeError, match="use FakeFleet"), MemoryFleet("chat", gateway=True):
        pass


def test_a_memory_fleet_starts_no_process_and_reaches_no_server():
    program = """
import sys
from stokehold.testing import MemoryFleet

events = set()
sys.addaudithook(lambda event, _: events.add(event))
with MemoryFleet("chat") as fleet:
    assert fleet.client.generate("chat", "Hi").result(60).text == " Hi"
print(*events)
"""
    events = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "open" in events
    assert not events & {"subprocess.Popen", "os.fork", "os.posix_spawn", "socket.bind", "socket.connect"}


def test_the_fixture_points_an_apps_own_client_at_a_new_fleet_for_each_test(tmp_path):
    (tmp_path / "test_app.py").write_text("""
import pytest
from stokehold import Client

@pytest.mark.parametrize("reply", ["Yes.", "No."])
def test_app(memory_fleet, reply):
    fleet = memory_fleet("chat", replies={"Well?": reply})
    with Client() as client:
        assert client.generate("chat", "Well?").result(60).text == reply
    assert [request.input for request in fleet.requests] == ["Well?"]
""")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "stokehold.pytest_plugin"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the other plugins here take seconds to load
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "2 passed" in ran.stdout, ran.stdout + ran.stderr
