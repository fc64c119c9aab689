"""The life of a blocking call: hang-ups, deaths, outages and crowds."""

import json
import resource
import time
from contextlib import ExitStack

import httpx
import openai
import psutil
import pytest
import redis

from stokehold import UnknownJob
from stokehold.local import survey
from stokehold_core.store.keys import inbox_keys
from stokehold_gateway.local import LocalGateway
from tests.faults.helpers import in_session
from tests.gateway.support import events_of, open_call, raw_post, said
from tests.supervisor.processes import is_gone
from tests.support import PATIENCE, eventually, fake_model, runs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions

ENDLESS = {"model": "slow", "prompt": "a", "max_tokens": 100_000}


def is_forgotten(client, job_id):
    try:
        client.job(job_id).status()
    except UnknownJob:
        return True
    return False


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_engine(gateway, stack, stream):
    earlier = len(runs(stack.run_log))
    with open_call(gateway, raw_post("/v1/completions", ENDLESS | {"stream": stream})):
        [run] = eventually(lambda: runs(stack.run_log)[earlier:])
    assert eventually(lambda: runs(stack.run_log, run.request, "end"))


def test_hanging_up_takes_every_waiting_prompt_out_of_the_queue(gateway, stack):
    def waiting():
        return survey(stack.redis_url)["idle"].waiting

    before = waiting()
    with open_call(
        gateway, raw_post("/v1/completions", {"model": "idle", "prompt": ["a", "b"], "stream": True})
    ):
        eventually(lambda: waiting() == before + 2)
    assert eventually(lambda: waiting() == before)


def test_an_answered_call_leaves_nothing_but_an_engines_failure_stays(http, stack):
    failure = http.post("/v1/completions", json={"model": "chat", "prompt": "FAIL"})
    assert (failure.status_code, failure.headers["x-should-retry"]) == (500, "false")
    answered = http.post("/v1/completions", json={"model": "chat", "prompt": "a"}).headers["x-request-id"]
    eventually(lambda: is_forgotten(stack.client, answered))
    assert stack.client.job(failure.headers["x-request-id"]).status().state == "failed"


def test_a_call_that_the_worker_refuses_is_listed_with_its_cause(http, stack):
    refusal = http.post("/v1/completions", json={"model": "chat", "prompt": "word " * 100})
    assert refusal.status_code == 400
    later = http.post("/v1/completions", json={"model": "chat", "prompt": "a"}).headers["x-request-id"]
    eventually(lambda: is_forgotten(stack.client, later))

    listed = in_session(stack.redis_url, lambda session: session.store.failed())
    [cause] = [job.error for job in listed if job.id == refusal.headers["x-request-id"]]
    assert (cause.code, cause.message) == ("invalid_request", refusal.json()["error"]["message"])


def test_a_call_with_an_idempotency_key_survives_a_hang_up_and_runs_once(http, stack):
    body, once = ENDLESS | {"max_tokens": 25, "stream": True}, {"Idempotency-Key": "call 1"}
    with http.stream("POST", "/v1/completions", json=body, headers=once) as dropped:
        job_id = dropped.headers["x-request-id"]
    with http.stream("POST", "/v1/completions", json=body, headers=once) as again:
        *chunks, _ = events_of(again)
    assert "".join(chunk.data["choices"][0]["text"] for chunk in chunks) == " a" * 25
    assert (again.headers["x-request-id"], len(runs(stack.run_log, job_id))) == (job_id, 1)


def test_a_stream_that_is_cancelled_elsewhere_ends_in_an_error(sdk, stack):
    stream = sdk.completions.create(**ENDLESS, stream=True)
    stack.client.job(stream.response.headers["x-request-id"]).cancel()
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)


def test_trace_context_reaches_the_task_and_a_bad_one_is_dropped(http, stack):
    def headers_of_task(**trace):
        job = {"model": "idle", "kind": "embed", "input": "a", "priority": "high"}
        job_id = http.post("/v1/jobs", json=job, headers=trace).json()["id"]
        queued = [
            json.loads(message)["headers"] for message in stack.redis.lrange(inbox_keys("idle")[0], 0, -1)
        ]
        stack.client.job(job_id).cancel()
        return next(headers for headers in queued if headers["id"] == job_id)

    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "v=1"}
    assert headers_of_task(**trace).items() >= trace.items()
    assert "traceparent" not in headers_of_task(traceparent="nonsense")


def test_a_workers_death_never_glues_two_attempts(start_gateway, supervise, tmp_path):
    run_log = tmp_path / "runs"
    model = fake_model({"token_seconds": 0.02, "sign_answers": True, "run_log": run_log})
    supervise(chat=model, wait=False)
    url = start_gateway(chat=model).url
    with ExitStack() as calls:
        http = calls.enter_context(httpx.Client(base_url=url, timeout=PATIENCE))
        sdk = calls.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0))
        endless = {"max_tokens": 100_000, "stream": True}
        chat = sdk.chat.completions.create(model="chat", messages=said("a"), **endless)
        response = sdk.responses.create(model="chat", input="a", max_output_tokens=100_000, stream=True)
        triton = calls.enter_context(
            http.stream("POST", "/v2/models/chat/generate_stream", json={"text_input": "a"} | endless)
        )
        job = http.post(
            "/v1/jobs", json={"model": "chat", "kind": "generate", "input": "a", "params": endless}
        )
        job_events = events_of(calls.enter_context(http.stream("GET", f"{job.headers['location']}/stream")))
        first = next(job_events)

        psutil.Process(runs(run_log)[0].pid).kill()

        pieces = set()
        with pytest.raises(openai.APIError, match="worker was lost"):
            pieces.update(chunk.choices[0].delta.content for chunk in chat)
        assert len(pieces - {""}) == 1  # each attempt signs its words
        with pytest.raises(openai.APIError, match="worker was lost"):
            list(response)
        *deltas, last = events_of(triton)
        assert len({event.data["text_output"] for event in deltas}) == 1
        assert "worker was lost" in last.data["error"]
        assert (
            next(event for event in job_events if event.data.get("text") != first.data["text"]).name
            == "reset"
        )
        assert next(job_events).data["text"] != first.data["text"]


def test_without_redis_it_says_503_and_a_waiting_call_survives(start_gateway, redis_server, supervise):
    gateway = start_gateway(chat=fake_model())
    with (
        httpx.Client(base_url=gateway.url, timeout=PATIENCE) as http,
        open_call(gateway, raw_post("/v1/completions", {"prompt": "the only model"})) as waiting,
    ):
        eventually(lambda: survey(redis_server.url)["chat"].waiting)
        redis_server.stop()
        refusal = http.post("/v1/completions", json={"prompt": "a"})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert (http.get("/health").status_code, http.get("/v2/health/live").status_code) == (503, 200)
        redis_server.start()
        supervise(chat=fake_model(), wait=False)
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_sigterm_lets_an_open_stream_finish(stack, tmp_path):
    with LocalGateway(stack.redis_url, {"models": stack.models}, tmp_path) as gateway:
        url, body = (
            f"{gateway.wait_until_ready().url}/v1/completions",
            ENDLESS | {"max_tokens": 40, "stream": True},
        )
        with httpx.stream("POST", url, json=body, timeout=PATIENCE) as reply:
            gateway.process.terminate()
            *chunks, _ = events_of(reply)
    assert "".join(chunk.data["choices"][0]["text"] for chunk in chunks) == " a" * 40


def servers_of(first):
    return [child for child in first.children() if "--multiprocessing-fork" in child.cmdline()]


def test_several_processes_serve_one_port_and_none_outlives_the_first(start_gateway):
    gateway = start_gateway(chat=fake_model(), tables={"gateway": {"processes": 2}})
    assert httpx.get(f"{gateway.url}/v1/models").json()["data"][0]["id"] == "chat"
    children = psutil.Process(gateway.process.pid).children()
    assert len(children) >= 2
    gateway.process.kill()
    assert eventually(lambda: all(map(is_gone, children)))


def test_a_process_that_dies_during_a_health_check_is_replaced_before_the_check_times_out(start_gateway):
    gateway = start_gateway(chat=fake_model(), tables={"gateway": {"processes": 2}})
    first = psutil.Process(gateway.process.pid)
    dying, _ = eventually(lambda: len(found := servers_of(first)) == 2 and found)
    known = set(first.children())
    dying.suspend()
    time.sleep(1.5)  # uvicorn asks twice a second, and now waits for an answer
    dying.kill()
    assert eventually(lambda: set(first.children()) - known, timeout=30)


def test_a_process_that_is_still_starting_does_not_outlive_the_first(redis_server, tmp_path):
    fleet = {"models": {"chat": fake_model()}, "gateway": {"processes": 2}}
    with LocalGateway(redis_server.url, fleet, tmp_path) as gateway:
        first = psutil.Process(gateway.process.pid)
        late, *_ = eventually(lambda: servers_of(first))
        late.suspend()
        # A waiting call keeps the other one draining, and so keeps their process group in being.
        with open_call(gateway.wait_until_ready(), raw_post("/v1/completions", {"prompt": "a"})):
            eventually(lambda: survey(redis_server.url)["chat"].waiting)
            gateway.process.kill()
            gateway.process.wait()
            late.resume()
            assert eventually(lambda: is_gone(late))


@pytest.mark.slow
def test_5000_clients_wait_on_a_handful_of_redis_connections(start_gateway, redis_server, supervise):
    crowd = 5000
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + crowd + 100
    if 0 <= most < needed:
        pytest.skip(f"this machine allows only {most} open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))  # as the gateway would usually find it
    gateway = start_gateway(chat=fake_model())
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, most))
    with ExitStack() as calls, redis.Redis.from_url(redis_server.url) as server:
        connections = [
            calls.enter_context(
                open_call(gateway, raw_post("/v1/completions", {"prompt": f"w{n}", "stream": n % 2 == 0}))
            )
            for n in range(crowd)
        ]
        eventually(lambda: survey(redis_server.url)["chat"].waiting == crowd)
        assert len(server.client_list()) <= 6
        supervise(chat=fake_model(), wait=False)
        for number, connection in enumerate(connections):
            connection.settimeout(PATIENCE)
            with connection.makefile("rb") as reply:
                assert reply.readline().startswith(b"HTTP/1.1 200")
                received = b""
                while b'"finish_reason"' not in received:
                    received += reply.read1() or pytest.fail("the gateway hung up")
            assert f'"text":" w{number}"'.encode() in received
