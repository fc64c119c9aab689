import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stokehold import AsyncClient, JobFailed
from stokehold.background import blocking
from stokehold.bulk.batch_api import run_batch
from stokehold.bulk.options import RunOptions
from stokehold.direct import RedisSession
from stokehold_core.connection import connect
from stokehold_core.services.metrics import MAX_TENANT_SERIES, fleet_metrics
from stokehold_core.store import Store
from tests.faults.helpers import in_session
from tests.support import PATIENCE, eventually, fake_model


@pytest.fixture
def scrape(redis_server):
    """{(name without its prefix, label values by label name...): value}"""

    async def scrape():
        async with Store(redis_server.url) as store:
            families = text_string_to_metric_families((await fleet_metrics(store)).decode())
        return {
            (s.name.removeprefix("stokehold_"), *(value for _, value in sorted(s.labels.items()))): s.value
            for family in families
            for s in family.samples
        }

    return lambda: blocking(scrape)


def test_the_backlog_is_exported_with_no_worker_up(scrape, register, client):
    register(m=fake_model())
    for tenant in "ab":
        client.generate("m", "x", priority="low", tenant=tenant)
    metrics = scrape()
    assert metrics["tasks_waiting", "m", "low"] == 2
    assert metrics["tasks_waiting", "m", "high"] == metrics["tasks_running", "m"] == 0
    assert metrics["oldest_wait_seconds", "m", "low"] > 0 == metrics["workers", "m", "ready"]
    assert metrics["redis_up",] == 1


def test_with_redis_away_nothing_claims_an_empty_backlog(scrape, register, redis_server):
    register(m=fake_model())
    redis_server.stop()
    assert scrape() == {("redis_up",): 0}


def test_ended_jobs_count_with_their_queue_wait_apart_from_their_engine_time(
    scrape, register, supervise, client
):
    register(m=fake_model())
    early = client.generate("m", "one two", max_tokens=5)
    supervise(m=fake_model({"request_seconds": 0.11, "fail_on": "boom"}))
    result = early.result(PATIENCE)
    metrics = scrape()
    assert metrics["queue_seconds_sum", "m"] == pytest.approx(result.queue_seconds, abs=0.01)
    assert (metrics["engine_seconds_bucket", "0.1", "m"], metrics["engine_seconds_bucket", "+Inf", "m"]) == (
        0,
        1,
    )
    assert (metrics["tokens_total", "prompt", "m"], metrics["tokens_total", "completion", "m"]) == (2, 5)
    with pytest.raises(JobFailed):
        client.generate("m", "boom").result(PATIENCE)
    assert [scrape()["tasks_total", "m", state] for state in ("succeeded", "failed", "expired")] == [1, 1, 0]


def test_only_the_busiest_tenants_get_series_and_their_names_stay_text(scrape, supervise, client):
    supervise(m=fake_model())
    awkward = 'a"} 1 \\n é'
    jobs = [client.generate("m", "x", tenant=f"t{number}") for number in range(MAX_TENANT_SERIES + 5)]
    for job in [*jobs, client.generate("m", "x", max_tokens=9, tenant=awkward)]:
        job.result(PATIENCE)
    tenants = {
        key[3]: value for key, value in scrape().items() if key[:2] == ("tenant_tokens_total", "completion")
    }
    assert (len(tenants), tenants[awkward]) == (MAX_TENANT_SERIES, 9)


async def test_runs_and_batches_export_the_rows_that_they_have_not_queued(
    scrape, register, redis_server, tmp_path
):
    await asyncio.to_thread(register, m=fake_model(), idle=fake_model())
    body = {"model": "m", "prompt": "a"}
    lines = (json.dumps({"custom_id": str(n), "url": "/v1/completions", "body": body}) for n in range(4000))
    (tmp_path / "batch.jsonl").write_text("\n".join(lines))
    async with AsyncClient(redis_server.url) as client, RedisSession(redis_server.url) as session:
        source, output = str(tmp_path / "batch.jsonl"), str(tmp_path / "out.jsonl")
        runs = asyncio.gather(
            client.run(["a"] * 10**6, tmp_path / "out", model="m", task="embed"),
            run_batch(session, source, output, RunOptions(), None, asyncio.Event()),
            return_exceptions=True,
        )
        await asyncio.to_thread(eventually, lambda: scrape()["bulk_rows_left", "m"] == 10**6 + 4000)
        metrics = await asyncio.to_thread(scrape)
        assert metrics["tasks_waiting", "m", "bulk"] < 1000 and metrics["bulk_rows_left", "idle"] == 0
        runs.cancel()
        await asyncio.wait([runs])
    assert (await asyncio.to_thread(scrape))["bulk_rows_left", "m"] == 0


def test_failed_rows_count_as_failed_with_their_cause(scrape, supervise, client, tmp_path):
    supervise(m=fake_model({"fail_on": "boom", "max_model_len": 3}))
    client.run(["boom"] * 4, tmp_path / "broken", model="m", task="generate", batch_size=2, tenant="acme")
    metrics = scrape()
    assert [metrics["tasks_total", "m", state] for state in ("succeeded", "failed")] == [0, 2]
    assert metrics["bulk_rows_total", "engine_error", "m", "failed"] == 4
    assert (metrics["bulk_runs", "failed", "acme"], metrics["bulk_run_failed_rows", "acme"]) == (1, 4)

    # The runner fails the empty row itself.
    client.run(["a", "a b c d e", ""], tmp_path / "mixed", model="m", task="generate", batch_size=3)
    metrics = scrape()
    assert metrics["bulk_rows_total", "invalid_request", "m", "failed"] == 1
    assert metrics["bulk_rows_total", "", "m", "succeeded"] == 1
    assert (metrics["bulk_runs", "finished", "default"], metrics["bulk_run_failed_rows", "default"]) == (1, 2)


def test_a_full_redis_and_a_paused_model_show(scrape, register, redis_server):
    register(m=fake_model())
    assert (scrape()["redis_full",], scrape()["paused", "m"]) == (0, 0)
    in_session(redis_server.url, lambda session: session.set_paused("m", True))
    with connect(redis_server.url) as redis:
        redis.config_set("maxmemory", 1)
    assert (scrape()["redis_full",], scrape()["paused", "m"]) == (1, 1)
