import threading
from itertools import islice

import httpx
import pytest

from stokehold_core.settings.webhooks import SECRET_VARIABLE
from tests.batches.test_webhooks import NEW, Receiver
from tests.gateway.support import events_of
from tests.support import PATIENCE, eventually, fake_model

WAIT = {"wait": PATIENCE}


def submit(http, model="chat", kind="generate", input="one two", headers=None, **fields):
    reply = http.post(
        "/v1/jobs", json={"model": model, "kind": kind, "input": input} | fields, headers=headers
    )
    assert reply.status_code == 202, reply.text
    assert reply.headers["location"] == f"/v1/jobs/{reply.json()['id']}"
    return reply.headers["location"]


def test_a_job_of_each_kind_is_waited_for_and_is_the_clients_job_too(http, stack):
    job = http.get(submit(http, params='{"max_tokens": "3"}'), params=WAIT).json()
    assert (job["state"], job["result"]["text"]) == ("succeeded", " one two one")
    assert stack.client.job(job["id"]).result(PATIENCE).text == " one two one"
    embedded = http.get(submit(http, kind="embed", input=["a", "b"]), params=WAIT).json()
    assert [len(vector) for vector in embedded["result"]["vectors"]] == [8, 8]
    scored = submit(http, kind="pool", task="score", input={"query": "a", "documents": ["a", "b"]})
    assert http.get(scored, params=WAIT).json()["result"]["data"] == [1, 0]


def test_a_queued_job_says_why_it_waits_outlasts_a_wait_and_can_be_cancelled(http):
    url = submit(http, "idle")
    job = http.get(url, params={"wait": 0.05}).json()
    assert (job["state"], job["result"], job["reason"]) == ("queued", None, "no worker is up for model idle")
    assert http.post(f"{url}/cancel").json()["state"] == "cancelled"
    assert http.get(url, params=WAIT).json()["error"]["code"] == "cancelled"


def test_a_deadline_passes_with_no_worker_up(http):
    assert http.get(submit(http, "idle", deadline=0.05), params=WAIT).json()["state"] == "expired"


def test_a_failed_job_is_200_with_its_error(http):
    job = http.get(submit(http, input="word " * 100), params=WAIT).json()
    assert (job["state"], job["error"]["code"]) == ("failed", "invalid_request")


@pytest.mark.parametrize(
    "request_line", ["GET /v1/jobs/x", "GET /v1/jobs/%00%ff/stream", "POST /v1/jobs/x/cancel"]
)
def test_an_unknown_job_is_404(http, request_line):
    assert http.request(*request_line.split()).json()["error"]["code"] == "job_not_found"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kind": "rows"}, "kind"),
        ({"tenant": "other"}, "unknown key 'tenant'"),
        ({"params": {"temperature": "warm"}}, "temperature"),
        ({"deadline": -1}, "deadline"),
        ({"webhook": "http://127.0.0.1/unlisted"}, "webhook"),
    ],
)
def test_a_bad_job_is_refused_at_submit(http, fields, cause):
    reply = http.post("/v1/jobs", json={"model": "chat", "kind": "generate", "input": "a"} | fields)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)


def test_a_bad_query_or_event_id_is_400(http):
    url = submit(http)
    assert "wait" in http.get(url, params={"wait": "nan"}).json()["error"]["message"]
    assert http.get(f"{url}/stream", headers={"Last-Event-ID": "?"}).status_code == 400


def test_an_idempotency_key_names_one_job_and_one_body(http):
    first = submit(http, headers={"Idempotency-Key": "order 7"})
    assert submit(http, idempotency_key="order 7") == first
    other = {"model": "chat", "kind": "generate", "input": "other", "idempotency_key": "order 7"}
    assert "another body" in http.post("/v1/jobs", json=other).json()["error"]["message"]


def test_a_stream_resumes_after_a_disconnect_with_nothing_lost_or_doubled(http):
    url = submit(http, "slow", input="a b c", params={"stream": True, "max_tokens": 30})
    with http.stream("GET", f"{url}/stream") as reply:
        before = list(islice(events_of(reply), 3))
    with http.stream("GET", f"{url}/stream", headers={"Last-Event-ID": before[-1].id}) as reply:
        *after, end = events_of(reply)
    assert "".join(event.data.get("text", "") for event in before + after) == " a b c" * 10
    assert (end.name, end.data["result"]["text"]) == ("end", " a b c" * 10)
    with http.stream("GET", f"{url}/stream") as reply:
        assert list(events_of(reply)) == [*before, *after, end]
    assert http.get(f"{url}/stream", headers={"Last-Event-ID": end.id}).status_code == 204


def test_any_job_has_a_stream_that_ends_with_it(http):
    with http.stream("GET", f"{submit(http, kind='embed')}/stream") as reply:
        assert [event.name for event in events_of(reply)] == ["end"]
    url = submit(http, "idle")
    with http.stream("GET", f"{url}/stream") as reply:
        http.post(f"{url}/cancel")
        assert [event.data["state"] for event in events_of(reply)] == ["cancelled"]


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.02,), daemon=True).start()
        yield receiver
        receiver.shutdown()


def test_a_job_and_its_webhook_outlive_the_gateway_that_took_them(
    start_gateway, supervise, receiver, monkeypatch
):
    monkeypatch.setenv(SECRET_VARIABLE, NEW)
    fleet = {"chat": fake_model(), "tables": {"webhooks": {"allow": [receiver.url]}}}
    doomed = start_gateway(**fleet)
    with httpx.Client(base_url=doomed.url, timeout=PATIENCE) as http:
        url = submit(http, webhook=receiver.url)
    doomed.process.kill()
    supervise(**fleet, wait=False)
    job = httpx.get(start_gateway(**fleet).url + url, params=WAIT, timeout=None).json()
    assert job["result"]["text"] == " one two"
    assert eventually(lambda: receiver.calls)[0].job["id"] == job["id"]
