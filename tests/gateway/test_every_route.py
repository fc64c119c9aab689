"""What every inference route has in common: keys, tenants, limits, cancellation and its API's error shape."""

import json
from contextlib import contextmanager

import httpx
import pytest

from stokehold.local import survey
from stokehold_gateway.apis import JSON_ROUTES
from stokehold_gateway.local import LocalGateway
from tests.gateway.support import bearer, open_call, said
from tests.support import PATIENCE, eventually

AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
PAIR = {"query": "a", "documents": ["b"]}
BODIES = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"), "messages"),
    **dict.fromkeys(("/v1/completions", "/tokenize"), "prompt"),
    **dict.fromkeys(("/v1/responses", "/v1/embeddings", "/pooling", "/classify"), "input"),
    "/v2/embed": "texts",
    "/detokenize": "tokens",
}
VALUES = {"messages": said("a"), "prompt": "a", "input": "a", "texts": ["a"], "tokens": [1]}
PATHS = [*JSON_ROUTES, *AUDIO]
TENANTS = {"acme": {}, "zenith": {}, "hasty": {"requests_per_minute": 1}, "hoarder": {"max_backlog": 1}}

pytestmark = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(scope="module")
def door(stack, tmp_path_factory):
    """A gateway of its own, whose tenants' allowances no other test spends. Each key is its tenant's name."""
    tenants = {f"{name}-inc": limits | {"keys": [f"env:{name}"]} for name, limits in TENANTS.items()}
    fleet = {"models": stack.models, "gateway": {"tenants": tenants, "max_body_bytes": 10_000}}
    keys = {name: name for name in TENANTS}
    with LocalGateway(stack.redis_url, fleet, tmp_path_factory.mktemp("door"), env=keys) as gateway:
        with httpx.Client(base_url=gateway.wait_until_ready().url, timeout=PATIENCE) as gateway.http:
            yield gateway
        assert "Traceback" not in gateway.log()


def call(door, path, key, model="chat", headers=None, **more):
    """A request that is not sent yet."""
    headers = bearer(key) | (headers or {})
    if path in AUDIO:
        form = {"data": {"model": model} | more, "files": {"file": b"sound"}}
        return door.http.build_request("POST", path, headers=headers, **form)
    body = {BODIES[path]: VALUES[BODIES[path]]} if path in BODIES else PAIR
    return door.http.build_request("POST", path, headers=headers, json=body | {"model": model} | more)


@contextmanager
def waiting_call(door, request):
    headers = b"".join(b"%b: %b\r\n" % header for header in request.headers.raw)
    with open_call(door, b"POST %b HTTP/1.1\r\n%b\r\n%b" % (request.url.raw_path, headers, request.read())):
        yield


def refusal(reply):
    """Its status and message, from the place where that API's clients read it."""
    path, body = reply.request.url.path, reply.json()
    assert (body.get("type") == "error") == path.startswith("/v1/messages"), json.dumps(body)
    return reply.status_code, body["message"] if path == "/v2/embed" else body["error"]["message"]


def test_one_tenants_key_reaches_nothing_of_anothers(door, path):
    def job_of(key):
        reply = door.http.send(call(door, path, key, headers={"Idempotency-Key": path}))
        assert reply.status_code == 200, reply.text
        return f"/v1/jobs/{reply.headers['x-request-id']}"

    job = job_of("acme")
    assert job == job_of("acme") != job_of("zenith")
    assert door.http.get(job, headers=bearer("acme")).json()["tenant"] == "acme-inc"
    for method, url in (("GET", job), ("GET", f"{job}/stream"), ("POST", f"{job}/cancel")):
        assert door.http.request(method, url, headers=bearer("zenith")).status_code == 404
    assert refusal(door.http.send(call(door, path, "zenith", tenant="acme-inc")))[0] == 400


def test_a_refusal_names_its_cause_in_the_shape_of_the_api(door, path):
    for request, status, cause in [
        (call(door, path, "wrong"), 401, "key is not valid"),
        (call(door, path, "acme", model="chatt"), 404, "chatt"),
        (call(door, path, "acme", priorty="low"), 400, "did you mean 'priority'"),
        (call(door, path, "acme", user="x" * 100_000), 413, "over the limit"),
    ]:
        got, message = refusal(door.http.send(request))
        assert got == status and cause in message, message


def test_a_tenants_rate_holds(door, path):
    door.http.send(call(door, path, "hasty"))
    reply = door.http.send(call(door, path, "hasty"))
    assert refusal(reply) == (429, "this tenant has reached its limit of 1 requests a minute")
    assert int(reply.headers["retry-after"]) >= 1


def test_a_waiting_call_counts_in_its_tenants_backlog_until_it_hangs_up(door, stack, path):
    def waiting():
        return survey(stack.redis_url)["idle"].waiting

    before = waiting()
    with waiting_call(door, call(door, path, "hoarder", model="idle")):
        eventually(lambda: waiting() == before + 1)
        assert refusal(door.http.send(call(door, path, "hoarder", model="idle")))[0] == 429
    assert eventually(lambda: waiting() == before)
