"""What a key reaches through /v1/client, the routes of our own client. tests/queue has the rest."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import ANY

import orjson
import pytest

from stokehold import AccessDenied, Client, InvalidRequest, JobCancelled, JobFailed, QueueFull, StokeholdError
from stokehold.background import blocking
from stokehold_core.jobs.limits import MAX_INPUTS
from stokehold_core.store import Store
from stokehold_core.store.runs import recent_runs
from stokehold_gateway.routes.client import ENDPOINTS
from tests.cli.conftest import stokehold  # noqa: F401
from tests.gateway.support import bearer
from tests.support import PATIENCE, eventually

ROWS = {"kind": "rows", "priority": "bulk", "arguments": {"of": "embed", "input": ["a"]}}
RUN = {"id": "same", "name": "out", "model": "chat", "tenant": "acme", "started_at": 1}


def job(**fields):
    plain = {"nonce": secrets.token_hex(8), "model": "chat", "kind": "generate", "arguments": {"input": "a"}}
    return plain | fields


@pytest.fixture
def call(keyed):
    def call(name, key, **arguments):
        return keyed.post(f"/v1/client/{name}", json=arguments, headers=bearer(key))

    return call


@pytest.fixture
def acme(keyed_gateway):
    with Client(keyed_gateway.url, api_key="acme-new") as client:
        yield client


def test_every_route_needs_a_key(keyed):
    for path in ENDPOINTS:
        for headers in ({}, bearer("wrong")):
            assert keyed.post(path, json={}, headers=headers).status_code == 401, path


def test_a_wrong_or_missing_key_is_named_at_once_and_fails_no_row(keyed_gateway, tmp_path):
    with Client(keyed_gateway.url, api_key="wrong") as client:
        for use in (
            lambda: client.generate("chat", "a"),
            lambda: client.job("any").result(),
            lambda: client.run(["a"], tmp_path / "out", model="chat", task="embed"),
        ):
            with pytest.raises(AccessDenied, match="not valid"):
                use()
    with Client(keyed_gateway.url) as client, pytest.raises(AccessDenied, match="set STOKEHOLD_API_KEY"):
        client.generate("chat", "a")


def test_the_tenant_is_the_keys(acme, tmp_path):
    assert acme.generate("chat", "a").status().tenant == "acme"
    assert acme.generate("chat", "a", tenant="acme").status().tenant == "acme"
    with pytest.raises(AccessDenied, match="which is acme"):
        acme.generate("chat", "a", tenant="zenith")
    with pytest.raises(AccessDenied, match="which is acme"):
        acme.run(["a"], tmp_path / "out", model="chat", task="embed", tenant="zenith")


def test_one_tenants_key_reaches_nothing_of_anothers(acme, call, stack):
    waiting = acme.generate("idle", "a", metadata={"secret": 1})
    done, failed = acme.generate("chat", "secret", stream=True), acme.generate("chat", "FAIL")
    done.result(PATIENCE)
    with pytest.raises(JobFailed):
        failed.result(PATIENCE)
    ids = [waiting.id, done.id, failed.id]
    records = stack.redis.mget([f"stokehold:job:{id}" for id in ids])
    tried = {"submit", "listen", "report_run"}  # by the next three tests

    def zenith(name, **arguments):
        tried.add(name)
        return call(name, "zenith-key", **arguments)

    assert zenith("read", jobs=[[id, True] for id in ids], watcher="w").json() == [None] * 3
    assert zenith("forget", ids=ids).status_code == 200
    assert zenith("acknowledge", read=[waiting.id], awaited=ids).status_code == 200
    assert waiting.id.encode() not in stack.redis.lrange("stokehold:read", 0, -1)
    for name, more in (("status", {}), ("cancel", {"call_name": "c"}), ("replay", {})):
        for id in ids:
            theirs, nobodys = (zenith(name, id=asked, **more) for asked in (id, "none"))
            assert (theirs.status_code, theirs.text.replace(id, "none")) == (404, nobodys.text)
    for name, more in (("failed", {"limit": 100}), ("models", {}), ("survey", {"names": []})):
        reply = zenith(name, **more)
        assert reply.status_code == 200 and "acme" not in reply.text and failed.id not in reply.text
    assert all(model["totals"] == {} for model in reply.json())
    for name in (
        "usage",
        "risks",
        "runs",
        "unowned_queues",
        "set_paused",
        "remove",
        "obstacle",
        "cancel_batch",
    ):
        assert zenith(name).status_code == 403
    for name, more in (("jobs", {"limit": 1000, "after": None}), ("cancel_jobs", {"dry_run": False})):
        assert zenith(name, filter={"tenant": "acme"}, **more).status_code == 403
        reply = zenith(name, filter={"older_than": 0}, **more)
        assert reply.status_code == 200 and "acme" not in reply.text

    assert {f"/v1/client/{name}" for name in tried} == set(ENDPOINTS)
    assert stack.redis.mget([f"stokehold:job:{id}" for id in ids]) == records
    assert failed.id in call("failed", "acme-new", limit=100).text
    assert call("cancel", "operator-key", id=waiting.id, call_name="c").json() is True


def test_the_same_nonce_or_key_gives_each_tenant_its_own_job(call):
    for same in (job(), job(idempotency_key="shared by two")):
        acme, again, zenith = (
            call("submit", key, jobs=[same], watcher="w").json()[0]["id"]
            for key in ("acme-old", "acme-new", "zenith-key")
        )
        assert acme == again != zenith


def test_a_listener_hears_only_its_own_tenant_whatever_name_it_gives(keyed, call):
    def listen(key):
        return keyed.stream("POST", "/v1/client/listen", json={"watcher": "same"}, headers=bearer(key))

    with listen("acme-new") as acmes, listen("zenith-key") as zeniths:
        heard = {
            key: (line for line in stream.iter_lines() if line.startswith("data: "))
            for key, stream in (("acme-new", acmes), ("zenith-key", zeniths))
        }
        assert [next(lines) for lines in heard.values()] == ["data: []"] * 2
        for key in (*heard, *heard):
            [accepted] = call("submit", key, jobs=[job()], watcher="same").json()
            [[_, id, *_]] = orjson.loads(next(heard[key]).removeprefix("data: "))
            assert id == accepted["id"]


def test_a_run_is_reported_under_the_keys_tenant_and_replaces_no_other(call, stack):
    async def runs():
        async with Store(stack.redis_url) as store:
            return await recent_runs(store)

    for key, ok in (("acme-new", 1), ("zenith-key", 2)):
        assert call("report_run", key, run=RUN | {"ok": ok}, rows_left={}).status_code == 200
    assert {(run.tenant, run.ok) for run in blocking(runs) if run.started_at == 1} == {
        ("acme", 1),
        ("zenith", 2),
    }


def test_a_run_is_found_and_stopped_by_its_own_tenant_alone(acme, keyed_gateway, tmp_path):
    def tasks_of(client, run):
        with suppress(StokeholdError):  # no such run
            return client.jobs(run=run).jobs

    with ThreadPoolExecutor(1) as pool, Client(keyed_gateway.url, api_key="zenith-key") as zenith:
        running = pool.submit(acme.run, ["a"], tmp_path / "acmes.jsonl", model="idle", task="embed")
        try:
            [task] = eventually(lambda: tasks_of(acme, "acmes.jsonl"))
            for run in ("acmes.jsonl", task.run):
                assert not tasks_of(zenith, run)
                with suppress(StokeholdError):
                    zenith.cancel_jobs(run=run)
            assert acme.job(task.id).status().state == "queued"
            assert acme.cancel_jobs(run="acmes.jsonl").runs == [task.run]
        finally:
            acme.cancel_jobs(model="idle", priority="bulk")
        with pytest.raises(JobCancelled):
            running.result(PATIENCE)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tenant": "zenith"}, "unknown key 'tenant'"),
        ({"id": "chosen"}, "unknown key 'id'"),
        ({"queue": "celery"}, "unknown key 'queue'"),
        ({"max_tenant_backlog": 10**6}, "unknown key"),
        ({"kind": "celery.chord"}, "kind"),
        ({"model": "celery"}, "unknown model"),
        ({"arguments": {"input": "a", "chain": []}}, "unknown argument 'chain'"),
        ({"arguments": {"input": "a", "params": {"n": 10**6}}}, "n: "),
        ({"arguments": {"input": "a", "params": {"extra": {"chat_template": ""}}}}, "allow_extra"),
        ({"webhook": "https://unlisted.example"}, "does not list"),
        ({"metadata": {"a": "a" * 5000}}, "metadata"),
        (ROWS | {"priority": "high"}, "priority bulk"),
        (ROWS | {"arguments": {"of": "embed", "input": [0] * (MAX_INPUTS + 1)}}, "16384 rows"),
        (ROWS | {"arguments": {"of": "embed", "input": []}}, "16384 rows"),
        (ROWS | {"arguments": {"of": "embed", "input": "a"}}, "input"),
        (ROWS | {"arguments": {"of": "shell", "input": ["a"]}}, "of"),
        (ROWS | {"arguments": {"of": "embed", "input": ["a"], "row_params": [{}, {}]}}, "each row"),
        (ROWS | {"arguments": {"of": "embed", "input": ["a"], "size": 0}}, "unknown argument 'size'"),
    ],
)
def test_the_gateway_checks_each_job_itself_and_a_bad_one_fails_alone(call, fields, cause):
    bad, good = call("submit", "acme-new", jobs=[job(**fields), job(**ROWS)], watcher="w").json()
    assert cause in bad["error"]["message"] and good["id"]


@pytest.mark.parametrize("body", [{}, {"jobs": 1}, {"call": 1}, {"ids": [1]}, {"id": "a" * 300}])
def test_a_malformed_call_gets_400(keyed, body):
    takes_nothing = {f"/v1/client/{name}" for name in ("models", "risks", "runs", "unowned_queues")}
    for path in ENDPOINTS.keys() - (set() if body else takes_nothing):
        assert keyed.post(path, json=body, headers=bearer("operator-key")).status_code == 400, path


def test_a_caller_cannot_have_its_result_kept_longer_than_the_operator_set(call, stack):
    jobs = [job(result_seconds=seconds) for seconds in (600, 10**9)]
    ids = [reply["id"] for reply in call("submit", "acme-new", jobs=jobs, watcher="w").json()]
    assert [orjson.loads(stack.redis.get(f"stokehold:job:{id}"))["ttl"] for id in ids] == [600, 86_400]


def test_each_job_of_a_call_counts_against_the_rate_and_an_accepted_one_stays_so(call, keyed_gateway, stack):
    jobs = [job() for _ in range(3)]
    try:
        stack.redis.delete("stokehold:rate:hasty")
        first, again = (call("submit", "hasty-key", jobs=jobs, watcher="w").json() for _ in range(2))
        assert ["id" in reply for reply in first] == [True, True, False]
        assert first[:2] == again[:2]
        with Client(keyed_gateway.url, api_key="hasty-key") as client, pytest.raises(QueueFull) as refused:
            client.generate("chat", "a")
        assert 1 <= refused.value.retry_after <= 30
    finally:
        stack.redis.delete("stokehold:rate:hasty")


def test_a_tenants_backlog_and_the_size_of_a_body_are_limited(keyed_gateway, gateway):
    with Client(keyed_gateway.url, api_key="hoarder-key") as client:
        jobs = [client.generate("idle", "a") for _ in range(2)]
        with pytest.raises(QueueFull, match="limit of 2 waiting"):
            client.generate("idle", "a")
        assert all(job.cancel() for job in jobs)
    with Client(gateway.url) as client, pytest.raises(InvalidRequest, match="limit of 100000 bytes"):
        client.generate("chat", "a" * 100_000)


def test_status_and_remove_need_an_operators_key_and_a_tenant_replays_its_own_failures(
    stokehold,  # noqa: F811
    acme,
    keyed_gateway,
    stack,
    monkeypatch,
):
    failed = acme.generate("chat", "FAIL", metadata={"order": 1})
    with pytest.raises(JobFailed):
        failed.result(PATIENCE)
    monkeypatch.setenv("STOKEHOLD_URL", keyed_gateway.url)
    monkeypatch.setenv("STOKEHOLD_API_KEY", "acme-new")
    assert {job["tenant"] for job in stokehold("failed", "--json").json()} == {"acme"}
    replayed = stokehold("failed", "--replay", failed.id, "--json").json()["replayed_as"]
    assert acme.job(replayed).status().metadata == {"order": 1}
    for words in (["status"], ["remove", "idle"]):
        refused = stokehold(*words)
        assert refused.code == 2 and "operator's key" in refused.err

    monkeypatch.setenv("STOKEHOLD_API_KEY", "operator-key,an-older-key")
    through, direct = (
        stokehold("status", "--json", *more).json() for more in ([], ["--redis-url", stack.redis_url])
    )
    for part in ("warnings", "unowned_queues"):
        assert through[part] == direct[part]
    assert through["models"][1] == direct["models"][1] | {"oldest_seconds": ANY, "backlog": ANY}
    assert "acme" in stokehold("status").out
    assert "still has workers" in stokehold("remove", "chat").err
