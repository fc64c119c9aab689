"""Real workers, clients and gateways around a Redis whose results would be many times its memory."""

import subprocess
import sys

import httpx
import pyarrow.parquet as pq
import pytest
from celery import chord
from celery.exceptions import ChordError

from stokehold import Client, ResultDropped, embed_signature, pool_signature
from stokehold_core.connection import connect
from stokehold_core.processes.cgroups import MemoryLimit
from stokehold_core.processes.embedded import EmbeddedRedis, memory_limit
from tests.support import PATIENCE, eventually, fake_model
from tests.transports import KEY, gateway_for

LIMIT = 40 * 2**20
TEXTS = ["a"] * 100  # for a result of half a MiB


@pytest.fixture
def fleet(supervise, redis):
    redis.config_set("maxmemory", LIMIT)
    supervise(mini=fake_model({"dimensions": 1000}, slots=512, replicas=2))
    yield
    assert redis.info("memory")["used_memory_peak"] < 1.1 * LIMIT


@pytest.mark.usefixtures("fleet")
def test_a_full_gateway_stays_ready_and_its_callers_collect_and_cancel(redis_server, redis, tmp_path):
    with gateway_for(redis_server.url, tmp_path / "gateway") as gateway:
        url = gateway.wait_until_ready().url
        http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=PATIENCE)
        with http, Client(url, api_key=KEY) as remote:
            redis.hset("stokehold:model:mini", "paused", 1)
            *ids, last, cancelled = [remote.embed("mini", TEXTS).id for _ in range(140)]
            redis.hdel("stokehold:model:mini", "paused")
            eventually(lambda: redis.exists("stokehold:held-back"))
            assert http.get("/health").status_code == 200
            assert http.post(f"/v1/jobs/{cancelled}/cancel").json()["state"] == "cancelled"
            assert eventually(lambda: http.get(f"/v1/jobs/{last}").json()["result"])["vectors"]
            assert {remote.job(id).result(PATIENCE).vectors.shape for id in ids} == {(100, 1000)}

            again = http.get(f"/v1/jobs/{ids[0]}").json()
            assert (again["state"], again["error"]["code"], again["result"]) == (
                "succeeded",
                "result_dropped",
                None,
            )
            with pytest.raises(ResultDropped):
                remote.job(ids[0]).result()


@pytest.mark.usefixtures("fleet")
def test_a_chord_that_cannot_fit_fails_clearly_and_the_next_one_runs(plain):
    def run(parts):
        header = [embed_signature("mini", TEXTS[:20]) for _ in range(parts)]
        return chord(header, pool_signature("mini", task="plugin")).delay().get(PATIENCE)

    plain.set_current()
    with pytest.raises((ChordError, ValueError), match="this chord does not fit"):  # the body's, or a part's
        run(250)
    assert len(run(3)["data"]) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("fleet")
def test_a_celery_app_that_forgets_what_it_has_read_gets_all_its_results(plain, redis):
    results = [plain.send_task("stokehold.embed", [TEXTS[:25]], queue="stokehold.mini") for _ in range(150)]
    eventually(lambda: redis.exists("stokehold:held-back"))
    for result in results:
        assert len(result.get(PATIENCE)["vectors"]) == 25
        result.forget()


@pytest.mark.usefixtures("fleet")
def test_a_bulk_run_loses_no_row_though_its_inputs_and_its_results_each_exceed_the_limit(client, tmp_path):
    rows = 12_000
    source = tmp_path / "in.txt"
    source.write_text("".join(f"{row} {'x' * 4000}\n" for row in range(rows)))
    summary = client.run(source, tmp_path / "out", model="mini", task="embed", batch_size=300)
    assert (summary.ok, summary.failed) == (rows, 0)
    assert sorted(pq.read_table(tmp_path / "out", columns=["row"])["row"].to_pylist()) == list(
        range(1, rows + 1)
    )


@pytest.mark.parametrize(
    "read",
    [
        "client = stokehold.Client(url); client.job(id).result()",
        "client = stokehold.AsyncClient(url); asyncio.run(client.job(id).result())",
    ],
)
def test_a_script_that_never_closes_its_client_still_says_what_it_read(
    redis_server, redis, register, client, read
):
    register(m=fake_model())
    job = client.generate("m", "a")
    redis.set(
        f"celery-task-meta-{job.id}", '{"status":"SUCCESS","result":{"model":"m","task":"score","data":[]}}'
    )
    script = f"import asyncio, sys, stokehold; _, url, id = sys.argv; {read}"
    subprocess.run([sys.executable, "-c", script, redis_server.url, job.id], check=True)
    assert redis.lrange("stokehold:read", 0, -1) == [job.id.encode()]


def test_an_embedded_redis_takes_a_quarter_of_its_containers_memory_unless_told(redis, tmp_path, monkeypatch):
    assert 0 < redis.info("memory")["maxmemory"] <= redis.info("memory")["total_system_memory"] / 4
    container = [MemoryLimit(limit=2**30, used=0)]
    monkeypatch.setattr("stokehold_core.processes.embedded.memory_limits", lambda: container)
    assert memory_limit() == str(2**28)
    monkeypatch.setenv("STOKEHOLD_REDIS_MAXMEMORY", "40mb")
    with EmbeddedRedis(tmp_path / "told") as told, connect(told.url) as connection:
        assert connection.info("memory")["maxmemory"] == 40 * 2**20
