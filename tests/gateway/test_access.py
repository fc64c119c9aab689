import asyncio
import re

import httpx
import pytest

from stokehold import InvalidRequest
from stokehold_core.jobs.validation import validated
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.gateway import GatewaySettings
from stokehold_gateway import serve
from stokehold_gateway.auth import Keys
from stokehold_gateway.local import LocalGateway
from stokehold_gateway.state import Gateway
from tests.gateway.support import KEY_ENVIRONMENT, KEYED, bearer, open_call
from tests.support import PATIENCE

JOB = {"model": "idle", "kind": "generate", "input": "a"}
PROMPT = {"model": "chat", "prompt": "a"}


def test_all_but_the_probes_need_a_key(keyed):
    unguarded = {
        path
        for path, operations in keyed.get("/openapi.json").json()["paths"].items()
        for method in operations
        for headers in ({}, bearer("wrong"))
        if keyed.request(method, re.sub(r"{.*?}", "chat", path), headers=headers).status_code != 401
    }
    assert unguarded == {"/health", "/v2/health/live", "/v2/health/ready"}


@pytest.mark.parametrize(
    ("key", "tenant"),
    [("acme-old", "acme"), ("acme-new", "acme"), ("zenith-key", "zenith"), ("operator-key", "default")],
)
def test_a_key_names_its_tenant(keyed, key, tenant):
    url = keyed.post("/v1/jobs", json=JOB | {"model": "chat"}, headers=bearer(key)).headers["location"]
    assert keyed.get(url, headers=bearer(key)).json()["tenant"] == tenant


def test_another_tenants_job_looks_like_no_job(keyed):
    once = {"Idempotency-Key": "shared"}
    url = keyed.post("/v1/jobs", json=JOB, headers=bearer("acme-old") | once).headers["location"]
    for method, path in (("GET", url), ("GET", f"{url}/stream"), ("POST", f"{url}/cancel")):
        assert (
            keyed.request(method, path, headers=bearer("zenith-key")).json()["error"]["code"]
            == "job_not_found"
        )
    other = keyed.post("/v1/jobs", json=JOB, headers=bearer("zenith-key") | once).headers["location"]
    assert other != url
    assert keyed.get(url, headers=bearer("acme-new")).json()["state"] == "queued"
    for job in (url, other):
        assert keyed.post(f"{job}/cancel", headers=bearer("operator-key")).json()["state"] == "cancelled"


def test_metrics_are_for_operators_and_basic_credentials_open_nothing_else(keyed):
    assert keyed.get("/metrics", headers=bearer("acme-old")).status_code == 403
    assert 'model="idle"' in keyed.get("/metrics", headers=bearer("operator-key")).text
    assert keyed.get("/metrics", auth=("", "operator-key")).status_code == 200
    assert keyed.get("/metrics", headers={"Authorization": b"Basic \xff!"}).status_code == 401
    assert keyed.post("/v1/jobs", json=JOB, auth=("", "operator-key")).status_code == 401


def test_a_rate_limit_holds_across_gateways_and_spares_other_tenants(keyed, stack, tmp_path):
    fleet = {"models": stack.models, "gateway": KEYED}
    with LocalGateway(stack.redis_url, fleet, tmp_path, env=KEY_ENVIRONMENT) as second:
        urls = [f"{second.wait_until_ready().url}/v1/completions", "/v1/completions"] * 2
        replies = [keyed.post(url, json=PROMPT, headers=bearer("hasty-key")) for url in urls]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429]
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 30
    assert keyed.post("/v1/completions", json=PROMPT, headers=bearer("acme-old")).status_code == 200


async def test_an_allowance_is_earned_back_and_a_refusal_costs_nothing(stack):
    gateway = Gateway(Fleet(models={}), stack.redis_url, stack.folder)
    waits = await asyncio.gather(*(gateway.spend(("steady", 120)) for _ in range(200)))
    assert waits[:120] == [0] * 120
    assert set(waits[120:]) == {waits[120]}
    assert waits[120] == pytest.approx(0.5, abs=0.002)
    await asyncio.sleep(waits[120] + 0.01)
    assert await gateway.spend(("steady", 120)) == 0
    await gateway.close()


def test_a_backlog_limit_refuses_only_the_model_that_is_backed_up(keyed):
    def post(path, body=None):
        return keyed.post(path, json=body, headers=bearer("hoarder-key"))

    accepted = [post("/v1/jobs", JOB).headers["location"] for _ in range(2)]
    for refusal in (
        post("/v1/jobs", JOB),
        post("/v1/completions", PROMPT | {"model": "idle", "stream": True}),
    ):
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert post("/v1/completions", PROMPT).status_code == 200
    for url in accepted:
        post(f"{url}/cancel")


@pytest.mark.parametrize(
    "start",
    [
        b"Content-Length: 100001\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n" + b"%x\r\n%b\r\n" % (100_001, b" " * 100_001),
    ],
    ids=["declared", "chunked"],
)
def test_a_large_body_is_refused_before_it_ends(gateway, start):
    with open_call(gateway, b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\n" + start) as connection:
        connection.settimeout(PATIENCE)
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "localhost.page.example"}],
)
def test_a_web_page_cannot_use_a_keyless_gateway(http, headers):
    assert http.post("/v1/completions", json=PROMPT, headers=headers).status_code == 403
    assert http.get("/metrics", headers=headers).status_code == 403


def test_the_gateways_own_pages_and_listed_ones_may_call_it(http, gateway, keyed):
    assert http.post("/v1/completions", json=PROMPT, headers={"Origin": gateway.url}).status_code == 200

    def preflight(origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return keyed.options("/v1/completions", headers=asking).headers.get("access-control-allow-origin")

    assert (preflight("https://app.example"), preflight("https://page.example")) == (
        "https://app.example",
        None,
    )


def test_it_will_not_listen_beyond_loopback_without_keys(monkeypatch, stack):
    monkeypatch.delenv("STOKEHOLD_API_KEY", raising=False)
    with pytest.raises(InvalidRequest, match="needs API keys"):
        serve(None, stack.redis_url, host="0.0.0.0", port=0)


def test_a_port_in_use_is_named(gateway, stack):
    port = httpx.URL(gateway.url).port
    with pytest.raises(InvalidRequest, match=f"cannot listen on 127.0.0.1:{port}"):
        serve(None, stack.redis_url, port=port)


def test_a_plain_key_in_the_fleet_file_is_refused_and_not_repeated():
    with pytest.raises(InvalidRequest, match="holds no secret") as refusal:
        validated(GatewaySettings, {"tenants": {"a": {"keys": ["sk-plain"]}}})
    assert "sk-plain" not in str(refusal.value)


@pytest.mark.parametrize(
    ("value", "cause"), [(" ", "KEY, which is not set"), ("k", "a and b have the same key")]
)
def test_an_empty_or_shared_key_stops_the_start(monkeypatch, value, cause):
    monkeypatch.setenv("KEY", value)
    with pytest.raises(InvalidRequest, match=cause):
        Keys(GatewaySettings(tenants={"a": {"keys": ["env:KEY"]}, "b": {"keys": ["env:KEY"]}}))
