import base64
import itertools
import json
import subprocess
import threading
import time
from contextlib import ExitStack, nullcontext
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from stokehold import InvalidRequest
from stokehold.background import blocking
from stokehold_core.connection import connect
from stokehold_core.jobs.validation import validated
from stokehold_core.services import upkeep
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.webhooks import SECRET_VARIABLE
from stokehold_core.store import Store
from tests.batches.background import in_background
from tests.cli.commands import STOKEHOLD
from tests.manual import examples, run_python
from tests.support import PATIENCE, eventually, fake_model

OLD, NEW, OTHER = ("whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in range(3))


class Call(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def job(self):
        return json.loads(self.body)["data"]


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` and then with 204, but only while `answering` is set."""

    request_queue_size = 128

    def __init__(self, *statuses):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks"
        self.statuses, self.calls, self.answering = list(statuses), [], threading.Event()
        self.answering.set()
        self.retry_after = ""

    def handle_error(self, *_):
        """A sender that timed out has hung up."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status = self.server.statuses.pop(0) if self.server.statuses else 204
        self.server.calls.append(Call(self.path, dict(self.headers), body))
        self.server.answering.wait(PATIENCE)
        self.send_response(status)
        self.send_header("location", f"{self.server.url}/elsewhere")
        if self.server.retry_after:
            self.send_header("retry-after", self.server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, f"{NEW} {OLD}")


@pytest.fixture
def receive():
    with ExitStack() as running:

        def receive(*statuses):
            receiver = running.enter_context(Receiver(*statuses))
            threading.Thread(target=receiver.serve_forever, args=(0.02,), daemon=True).start()
            running.callback(receiver.shutdown)
            running.callback(receiver.answering.set)
            return receiver

        yield receive


@pytest.fixture
def allow(redis_server):
    """allow(receiver) registers a model that may call it, and returns the fleet."""

    async def register(fleet):
        async with Store(redis_server.url) as store:
            await upkeep.register(store, fleet)
        return fleet

    def allow(*receivers, **settings):
        webhooks = {"allow": [receiver.url for receiver in receivers]} | settings
        return blocking(register, Fleet(models={"chat": fake_model()}, webhooks=webhooks))

    return allow


@pytest.fixture
def sender(redis_server):
    """`with sender(fleet):` does the upkeep that a supervisor or gateway does."""

    async def keep_up(fleet):
        async with Store(redis_server.url) as store:
            await upkeep.keep_up(store, lambda: fleet)

    return lambda fleet: in_background(keep_up(fleet))


@pytest.fixture
def pending(redis_server):
    with connect(redis_server.url) as redis:
        yield lambda: redis.keys("stokehold:webhook*") + redis.keys("stokehold:receiver*")


def ended_job(client, url):
    job = client.generate("chat", "hi", webhook=url)
    job.cancel()
    return job.id


def test_the_manuals_examples_name_a_webhook_and_read_its_message(supervise, client, receive, capsys):
    receiver = receive()
    supervise(chat=fake_model(), tables={"webhooks": {"allow": [receiver.url]}})
    submit, read = examples("docs/webhooks.md", "python", {"https://app.example.com/hooks": receiver.url})
    run_python(submit, client=client)
    [call] = eventually(lambda: receiver.calls)
    run_python(read, client=client, secret=NEW, request_body=call.body, request_headers=call.headers)
    assert capsys.readouterr().out == " Hi\n"


def test_every_final_state_is_announced_once_and_signed_with_each_secret(supervise, client, receive, pending):
    receiver = receive()
    model = fake_model({"fail_on": "fail", "token_seconds": 0.05})
    supervise(chat=model, tables={"webhooks": {"allow": [receiver.url]}})
    endless = {"max_tokens": 2000, "ignore_eos": True}
    hook = {"webhook": f"{receiver.url}/mine?token=1"}
    jobs = {
        "succeeded": client.generate("chat", "a private prompt", **hook),
        "failed": client.generate("chat", "fail", **hook),
        "cancelled": client.generate("chat", "hi", **endless, **hook),
        "expired": client.generate("chat", "hi", deadline=0.1, **endless, **hook),
    }
    client.generate("chat", "this one names no webhook").result()
    jobs["cancelled"].cancel()
    eventually(lambda: len(receiver.calls) >= 4 and not pending())

    assert sorted((call.job["state"], call.job["id"]) for call in receiver.calls) == sorted(
        (state, job.id) for state, job in jobs.items()
    )
    for call in receiver.calls:
        event = Webhook(NEW).verify(call.body, call.headers)
        assert Webhook(OLD).verify(call.body, call.headers) == event
        with pytest.raises(WebhookVerificationError):
            Webhook(OTHER).verify(call.body, call.headers)
        status = jobs[call.job["state"]].status()
        assert event["type"] == f"job.{status.state}"
        assert event["data"] == status.model_dump(include={"id", "state", "model", "kind", "tenant", "error"})
        assert call.path == "/hooks/mine?token=1"
        assert b"private" not in call.body


def test_errors_and_redirects_are_retried_at_the_same_url_with_one_id(
    client, receive, allow, sender, pending
):
    receiver = receive(500, 307, 404)
    with sender(allow(receiver, retry_seconds=[0.01] * 9)):
        ended_job(client, receiver.url)
        eventually(lambda: not pending())
    assert [call.path for call in receiver.calls] == ["/hooks"] * 4
    assert len({(call.headers["webhook-id"], call.body) for call in receiver.calls}) == 1


def test_a_retry_waits_for_its_pause(client, receive, allow, sender, redis_server):
    receiver = receive(500, 500)
    with sender(allow(receiver, retry_seconds=[0.01, 3600])), connect(redis_server.url) as redis:
        job_id = ended_job(client, receiver.url)
        line = f"stokehold:receiver:{receiver.url.removesuffix('/hooks')}"
        eventually(lambda: 3000 < (redis.zscore(line, job_id) or 0) - redis.time()[0] < 4000)
    assert len(receiver.calls) == 2


def test_a_receiver_that_says_gone_gets_no_further_try(client, receive, allow, sender, pending, caplog):
    receiver = receive(410)
    with sender(allow(receiver, retry_seconds=[0.01] * 9)):
        ended_job(client, receiver.url)
        eventually(lambda: not pending())
    assert len(receiver.calls) == 1
    assert "HTTP 410; giving up" in caplog.text


@pytest.mark.parametrize(
    ("header", "pause"),
    [("3000", 3000), ("a date", 3000), ("9" * 400, 8 * 3600), ("1", 1000), ("soon", 1000)],
    ids=lambda value: str(value)[:8],
)
def test_retry_after_lengthens_the_pause(client, receive, allow, sender, redis_server, header, pause):
    receiver = receive(429)
    receiver.retry_after = formatdate(time.time() + 3000, usegmt=True) if header == "a date" else header
    with sender(allow(receiver, retry_seconds=[1000])), connect(redis_server.url) as redis:
        job_id = ended_job(client, receiver.url)
        line = f"stokehold:receiver:{receiver.url.removesuffix('/hooks')}"
        eventually(
            lambda: (redis.zscore(line, job_id) or 0) - redis.time()[0] == pytest.approx(pause, rel=0.15)
        )


def test_each_tenants_webhooks_verify_with_its_own_secret_alone(client, receive, allow, sender, monkeypatch):
    def printed(tenant):
        return subprocess.check_output([*STOKEHOLD, "webhook-secret", tenant], text=True).split()

    monkeypatch.setenv("ACME_SECRET", OTHER)
    secrets = {"default": [NEW, OLD], "acme": [OTHER], "zenith": printed("zenith"), "nadir": printed("nadir")}
    assert len(secrets["zenith"]) == 2  # while the fleet's is rotated
    receiver = receive()
    with sender(allow(receiver, secrets={"acme": "env:ACME_SECRET"})):
        for tenant in secrets:
            client.generate("chat", "hi", webhook=receiver.url, tenant=tenant).cancel()
        eventually(lambda: len(receiver.calls) == len(secrets))
    for call, (tenant, own) in itertools.product(receiver.calls, secrets.items()):
        for secret in own:
            with nullcontext() if call.job["tenant"] == tenant else pytest.raises(WebhookVerificationError):
                Webhook(secret).verify(call.body, call.headers)


@pytest.mark.parametrize(
    ("source", "cause"), [("env:UNSET", "UNSET, which is not set"), (OTHER, "env:VARIABLE")]
)
def test_a_tenants_secret_must_be_in_the_environment(source, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        validated(Fleet, {"webhooks": {"secrets": {"acme": source}}})
    assert OTHER not in str(refusal.value)


def test_a_silent_receiver_is_given_up_on_and_nothing_is_left(
    client, receive, allow, sender, pending, caplog
):
    receiver = receive()
    receiver.answering.clear()
    with sender(allow(receiver, timeout_seconds=0.2, retry_seconds=[0.01, 0.01])):
        ended_job(client, f"{receiver.url}?token=hush")
        eventually(lambda: not pending())
    assert caplog.text.count("TimeoutError") == 3
    assert "giving up" in caplog.text
    assert "hush" not in caplog.text


def test_a_sender_that_ends_mid_try_and_a_redis_restart_lose_nothing(
    client, receive, allow, sender, redis_server
):
    receiver = receive()
    receiver.answering.clear()
    fleet = allow(receiver, timeout_seconds=1)
    with sender(fleet):
        job_id = ended_job(client, receiver.url)
        eventually(lambda: receiver.calls)
    receiver.answering.set()
    receiver.calls.clear()
    with connect(redis_server.url) as redis:  # its result expires meanwhile
        assert redis.delete(f"stokehold:job:{job_id}", f"celery-task-meta-{job_id}") == 2
    with sender(fleet):
        redis_server.stop()
        redis_server.start()
        assert eventually(lambda: receiver.calls)[0].job["id"] == job_id


def test_two_senders_deliver_each_webhook_once(client, receive, allow, sender, pending):
    receiver = receive()
    fleet = allow(receiver, timeout_seconds=PATIENCE)
    ids = [ended_job(client, receiver.url) for _ in range(60)]
    with sender(fleet), sender(fleet):
        eventually(lambda: not pending())
    assert sorted(call.job["id"] for call in receiver.calls) == sorted(ids)


def test_a_stuck_receiver_holds_up_no_other(client, receive, allow, sender):
    stuck, quick = receive(), receive()
    stuck.answering.clear()
    fleet = allow(stuck, quick, timeout_seconds=3600)
    for _ in range(40):
        ended_job(client, stuck.url)
    with sender(fleet):
        eventually(lambda: len(stuck.calls) == 16)
        ended_job(client, quick.url)
        eventually(lambda: quick.calls)
        assert len(stuck.calls) == 16


def test_a_receivers_backlog_is_bounded(client, receive, allow, sender, pending, caplog):
    receiver = receive()
    fleet = allow(receiver, max_pending=3)
    for _ in range(5):
        ended_job(client, receiver.url)
    with sender(fleet):
        eventually(lambda: not pending())
    assert len(receiver.calls) == 3
    assert "2 webhooks were dropped" in caplog.text


def test_a_destination_is_checked_at_submit_and_again_at_sending(client, receive, allow, sender, pending):
    kept, struck_off = receive(), receive()
    allow(kept, struck_off)
    with pytest.raises(InvalidRequest, match="does not list this destination"):
        ended_job(client, f"{kept.url}-not")
    ended_job(client, kept.url)
    ended_job(client, struck_off.url)
    with sender(allow(kept, retry_seconds=[])):
        eventually(lambda: not pending())
    assert (len(kept.calls), len(struck_off.calls)) == (1, 0)


@pytest.mark.parametrize(
    ("secret", "prefix", "cause"),
    [
        ("", "https://example.com/", "needs a secret"),
        ("whsec_c2hvcnQ=", "https://example.com/", "at least 24 bytes"),
        (f"{NEW} hunter2!", "https://example.com/", "in base64"),
        (NEW, "example.com", "must be an http or https URL"),
    ],
)
def test_a_fleet_file_that_cannot_send_signed_webhooks_is_refused(monkeypatch, secret, prefix, cause):
    monkeypatch.setenv(SECRET_VARIABLE, secret)
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        validated(Fleet, {"webhooks": {"allow": [prefix]}})
    assert "hunter2" not in str(refusal.value)
