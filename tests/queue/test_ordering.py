"""How jobs wait and are stopped, on real workers. tests/store has the order in which they are taken."""

import asyncio

import pytest

from stokehold import AsyncClient, JobCancelled, JobExpired
from stokehold.background import blocking
from stokehold.direct import RedisSession
from stokehold.local import survey
from stokehold_core.celery.messages import JobOptions
from stokehold_core.connection import connect
from stokehold_core.jobs.requests import RowsRequest
from tests.support import PATIENCE, eventually, fake_model, plain_app, runs

ENDLESS = {"max_tokens": 100_000}


def test_a_worker_takes_only_what_fits_and_leaves_the_rest_for_another(client, redis_server, supervise):
    model = fake_model({"token_seconds": 0.05}, slots=2)
    supervise(m=model)
    jobs = [client.generate("m", "a", ENDLESS, priority=name) for name in ("high", "normal", "low") * 2]

    def load():
        return (status := survey(redis_server.url)["m"]).waiting, status.running

    eventually(lambda: load() == (4, 2))
    assert "busy" in jobs[-1].status().reason
    jobs[0].cancel()
    eventually(lambda: load() == (3, 2))
    supervise(m=model)
    eventually(lambda: load() == (1, 4))


def test_tokens_are_counted_by_tenant_and_model(warm, fleet):
    for _ in range(2):
        warm.generate("quick", "a b", max_tokens=5, tenant="team:one").result(PATIENCE)
    warm.embed("slow", "a b c", tenant="team:one").result(PATIENCE)

    async def usage():
        async with RedisSession(fleet.redis_url) as session:
            return await session.store.usage()

    used = [
        (u.model, u.prompt_tokens, u.completion_tokens) for u in blocking(usage) if u.tenant == "team:one"
    ]
    assert used == [("quick", 4, 10), ("slow", 3, 0)]


async def test_an_interactive_job_passes_bulk_work_that_fills_the_engine(redis_server, supervise):
    supervise(m=fake_model({"token_seconds": 0.05}, slots=8))
    async with RedisSession(redis_server.url) as session, AsyncClient(redis_server.url) as client:
        for _ in range(3):
            await session.submit("m", RowsRequest("generate", ["a"] * 20, ENDLESS), JobOptions("bulk"))
        await asyncio.to_thread(eventually, lambda: survey(redis_server.url)["m"].running)
        assert (await (await client.generate("m", "me")).result(PATIENCE)).text == " me"
        assert survey(redis_server.url)["m"].waiting == 2


def test_a_queued_job_has_an_estimate_once_the_model_has_a_pace(client, redis_server, supervise):
    supervise(m=fake_model({"request_seconds": 0.1}, slots=1))
    last = [client.generate("m", "a") for _ in range(300)][-1]
    status = eventually(lambda: (status := last.status()).estimated_wait and status)
    assert status.estimated_wait >= status.position * 0.1 * 0.9
    model = survey(redis_server.url)["m"]
    assert model.oldest_seconds > 0
    assert 0 < model.tokens_per_second <= 11


def test_the_age_of_a_plain_producers_message_is_known_with_no_worker(redis_server, supervise):
    supervise(m=fake_model({"start_seconds": 600}), wait=False)
    with plain_app(redis_server.url) as app:
        app.send_task("stokehold.generate", ["a"], queue="stokehold.m", priority=6)
    model = eventually(lambda: (m := survey(redis_server.url).get("m")) and m.oldest_seconds > 1 and m)
    assert [step.waiting for step in model.backlog] == [0, 0, 1, 0]


def test_cancel_stops_a_running_job_in_the_engine(warm, fleet):
    job = warm.generate("slow", "a", ENDLESS, stream=True)
    next(job.stream(timeout=PATIENCE))
    assert job.cancel()
    with pytest.raises(JobCancelled):
        job.result(PATIENCE)
    eventually(lambda: runs(fleet.run_log, job.id, "end"))


async def test_cancel_and_completion_have_one_winner(fleet):
    async def race(client, delay):
        job = await client.generate("slow", "a")
        await asyncio.sleep(delay)
        won = await job.cancel()
        (outcome,) = await asyncio.gather(job.result(PATIENCE), return_exceptions=True)
        assert isinstance(outcome, JobCancelled) == won
        return job, won

    async with AsyncClient(fleet.redis_url) as client:
        for job, won in await asyncio.gather(*(race(client, step * 0.001) for step in range(150))):
            assert (await job.status()).state == ("cancelled" if won else "succeeded")


def test_a_deadline_ends_a_running_job(warm, fleet):
    job = warm.generate("slow", "a", ENDLESS, deadline=2)
    with pytest.raises(JobExpired):
        job.result(PATIENCE)
    eventually(lambda: runs(fleet.run_log, job.id, "end"))


def test_a_deadline_ends_a_queued_job_with_no_engine_and_its_message_is_cleared(
    client, redis_server, register, supervise
):
    register(m=fake_model())
    job = client.generate("m", "a", deadline=0.1, tenant="t")
    supervise(m=fake_model({"start_seconds": 600}), wait=False)
    with pytest.raises(JobExpired):
        job.result(PATIENCE)
    redis = connect(redis_server.url)
    eventually(lambda: not redis.keys("stokehold:lane:*") + redis.keys("stokehold:turns:*"))
    assert redis.ttl(f"stokehold:job:{job.id}") > 0
