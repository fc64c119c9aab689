import asyncio
import hashlib
import json
import re
import signal

import httpx
import psutil
import pytest

from stokehold import InvalidRequest
from stokehold_core.settings.differences import differences
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import FleetFile
from stokehold_gateway.app import create_app
from stokehold_gateway.local import LocalGateway
from stokehold_gateway.reloading import LiveSettings
from tests.supervisor.live import processes
from tests.support import PATIENCE, eventually, fake_model


def tenants(**keys):
    digests = {name: hashlib.sha256(key.encode()).hexdigest() for name, key in keys.items()}
    return {"tenants": {name: {"keys": [f"sha256:{digest}"]} for name, digest in digests.items()}}


def models_for(url, key):
    """None if the key is refused."""
    answer = httpx.get(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"}, timeout=PATIENCE)
    return None if answer.status_code == 401 else [model["id"] for model in answer.json()["data"]]


def test_the_plan_shows_no_secret():
    def fleet(secret, **settings):
        model = fake_model({"hf_token": secret, "nested": [{"x": secret}]}, env={"A": secret}, **settings)
        return Fleet(models={"m": model}, gateway=tenants(acme=secret))

    assert differences(fleet("one"), fleet("two", slots=4)) == [
        "~ models.m.engine.hf_token",
        "~ models.m.engine.nested",
        "~ models.m.env.A",
        "~ models.m.slots: null -> 4",
        "~ gateway.tenants.acme.keys",
    ]


def test_it_names_a_missing_file_or_fleet(stokehold, redis_server, tmp_path):
    ran = stokehold("apply", "fleet", "--yes", "--redis-url", redis_server.url)
    assert ran.code == 2 and "no such fleet file" in ran.err
    (file := tmp_path / "fleet.toml").touch()
    ran = stokehold("apply", file, "--yes", "--redis-url", redis_server.url)
    assert ran.code == 4 and "no supervisor or gateway" in ran.err


@pytest.mark.slow
def test_a_stack_takes_another_file_after_asking_and_keeps_it_through_crashes(
    launch, stokehold, tmp_path, monkeypatch
):
    first, second, folder = tmp_path / "first.json", tmp_path / "second.json", tmp_path / "data"
    first.write_text(json.dumps({"models": {"a": fake_model()}, "gateway": tenants(acme="old")}))
    second.write_text(
        json.dumps({"models": {"b": fake_model()}, "gateway": tenants(acme="new") | {"port": 1}})
    )
    stack = launch("up", first, "--data-dir", folder, "--port", 0, "--no-flower").until_it_says("is ready")
    url = stack.gateway_url()
    eventually(lambda: len(processes((folder / "redis-url").read_text())) == 2)

    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    declined = stokehold("apply", second, "--data-dir", folder)
    assert declined.code == 1
    for line in ("- models.a", "+ models.b", "~ gateway.tenants.acme.keys", "keep its gateway.port"):
        assert line in declined.out
    assert models_for(url, "old") == ["a"]

    assert stokehold("apply", second, "--yes", "--data-dir", folder).code == 0
    assert (models_for(url, "old"), models_for(url, "new")) == (None, ["b"])

    for child in psutil.Process(stack.process.pid).children():
        if "stokehold_cli" in child.cmdline():
            child.kill()
    assert stokehold("generate", "b", "hi", "--data-dir", folder).out == " hi\n"
    stack.until(lambda: is_healthy(url))
    assert (models_for(url, "old"), models_for(url, "new")) == (None, ["b"])


def is_healthy(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


@pytest.mark.slow
def test_sighup_reaches_each_process_of_a_gateway_and_a_new_process_knows_no_old_key(redis_server, tmp_path):
    def fleet(key):
        return {"gateway": tenants(acme=key) | {"processes": 2}}

    def versions():
        return {name: status.version for name, status in processes(redis_server.url).items()}

    with LocalGateway(redis_server.url, fleet("old"), tmp_path).wait_until_ready() as gateway:
        before = eventually(lambda: len(found := versions()) == 2 and found)
        (tmp_path / "gateway.json").write_text(json.dumps(fleet("new")))
        gateway.process.send_signal(signal.SIGHUP)
        after = eventually(lambda: set((found := versions()).values()).isdisjoint(before.values()) and found)
        assert after.keys() == before.keys()
        assert (models_for(gateway.url, "old"), models_for(gateway.url, "new")) == (None, [])

        (tmp_path / "gateway.json").write_text("{")
        psutil.Process(int(re.search(r"\d+", next(iter(after)))[0])).kill()
        [replacement] = eventually(lambda: versions().keys() - after.keys())
        assert versions()[replacement] in after.values()


def test_a_gateway_that_others_can_reach_keeps_a_key(redis_server, tmp_path, monkeypatch):
    monkeypatch.delenv("STOKEHOLD_API_KEY", raising=False)
    file = FleetFile(source="fleet.toml", version="1", fleet=Fleet(gateway=tenants(acme="key")))
    live = LiveSettings(create_app(file.fleet, redis_server.url, tmp_path).state, file, needs_keys=True)
    with pytest.raises(InvalidRequest, match="must keep an API key"):
        asyncio.run(live.plan(Fleet()))
