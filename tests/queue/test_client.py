import asyncio
import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import stokehold
from stokehold import (
    AsyncClient,
    Client,
    InvalidRequest,
    JobExpired,
    JobFailed,
    QueueFull,
    ResultTimeout,
    Unavailable,
    UnknownJob,
    UnknownModel,
)
from stokehold.background import blocking
from stokehold.testing import FakeFleet
from stokehold_core.connection import connect
from stokehold_core.jobs.limits import MAX_JOB_BYTES
from tests.support import PATIENCE, eventually, fake_model, runs


def test_the_export_list_is_the_public_surface():
    names = {name for name, value in vars(stokehold).items() if callable(value) and not name.startswith("_")}
    assert names == set(stokehold.__all__)


def test_a_generate_job_gives_text_usage_and_timings(either):
    job = either.generate("gpt-4o-mini", "one two", '{"max_tokens": "9", "n": 2}', max_tokens=3)
    result = job.result(PATIENCE)
    assert [choice.text for choice in result.choices] == [" one two one"] * 2 == [result.text] * 2
    assert (result.model, result.revision) == ("quick", "fake")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (2, 6)
    assert result.engine_seconds > 0
    status = job.status()
    assert (status.state, status.kind, status.attempts) == ("succeeded", "generate", 1)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_vectors_are_always_a_float32_matrix(either, encoding):
    one = either.embed("quick", "cat", **encoding).result(PATIENCE).vectors
    two = either.embed("quick", ["dog", "cat"]).result(PATIENCE).vectors
    assert (one.dtype, one.shape, two.shape) == (np.float32, (1, 8), (2, 8))
    assert np.array_equal(one[0], two[1])


def test_a_large_input_and_a_large_result_arrive_whole(either):
    texts = [f"text “{number}”" for number in range(5000)]
    vectors = either.embed("quick", texts).result(PATIENCE).vectors
    assert np.array_equal(vectors[-1:], either.embed("quick", texts[-1]).result(PATIENCE).vectors)


def test_a_job_over_the_size_limit_is_refused(either):
    with pytest.raises(InvalidRequest, match=f"limit of {MAX_JOB_BYTES}"):
        either.generate("quick", "x" * MAX_JOB_BYTES)


@pytest.mark.parametrize(
    ("texts", "error", "cause"),
    [
        (["cat", "NAN", "dog"], JobFailed, r"input\[1\]: .*NaN"),
        (["cat", "word " * 65], InvalidRequest, r"input\[1\]: .*65 tokens.*64"),
        (["FAIL"], JobFailed, "told to fail"),
    ],
)
def test_a_failure_names_its_cause_and_is_not_retried(either, fleet, texts, error, cause):
    job = either.embed("quick", texts)
    with pytest.raises(error, match=cause) as raised:
        job.result(PATIENCE)
    assert isinstance(raised.value, JobFailed)
    assert job.status().error.code == raised.value.code
    assert len(runs(fleet.run_log, job.id)) == 1


def test_nan_in_pooled_data_fails_the_job(either):
    with pytest.raises(JobFailed, match=r"input\[1\].*nan"):
        either.pool("quick", ["cat", "NAN"], task="token_embed").result(PATIENCE)


def test_extra_passes_only_what_the_operator_lists(either):
    assert either.generate("quick", "hi", extra={"listed": 1}).result(PATIENCE).text == " hi"
    with pytest.raises(InvalidRequest, match=r"'other' .* allow_extra"):
        either.generate("quick", "hi", extra={"other": 1})


def test_a_mistyped_model_lists_the_models(either):
    with pytest.raises(UnknownModel, match=r"did you mean 'quick'.*models: quick, slow"):
        either.generate("quik", "hi")


def test_another_client_finds_a_job_by_id_and_a_timeout_does_not_cancel_it(either, url):
    job = either.generate("slow", "a", max_tokens=30)
    with Client(url) as other:
        with pytest.raises(ResultTimeout):
            other.job(job.id).result(timeout=0.01)
        assert other.job(job.id).result(PATIENCE).text == " a" * 30
    with Client(url) as late:
        assert late.job(job.id).result(timeout=0).text == " a" * 30


def test_an_idempotency_key_gives_one_job_for_each_tenant(either, warm, fleet, transport):
    key = f"order 1 by {transport}"
    first = either.generate("quick", "hi", idempotency_key=key, seed=1, n=1)
    first.result(PATIENCE)
    again = either.generate("gpt-4o-mini", "hi", '{"n": "1"}', idempotency_key=key, seed=1)
    assert (again.id, again.result(PATIENCE).text) == (first.id, " hi")
    assert len(runs(fleet.run_log, first.id)) == 1
    assert warm.generate("quick", "hi", idempotency_key=key, tenant="other").id != first.id
    with pytest.raises(InvalidRequest, match="another body"):
        either.generate("quick", "bye", idempotency_key=key)


def test_on_request_the_key_of_a_job_that_did_not_succeed_starts_a_new_one(either, transport):
    key = {"idempotency_key": f"order 2 by {transport}"}

    def submit(text, **options):
        return either.generate("slow", text, max_tokens=5000 if text == "long" else 1, **key, **options)

    cancelled = submit("long")
    assert submit("long", retry_failed=True).id == cancelled.id  # it may yet succeed
    assert (cancelled.cancel(), cancelled.cancel()) == (True, False)
    assert submit("long").id == cancelled.id
    expired = submit("long", retry_failed=True, deadline=0.001)
    with pytest.raises(JobExpired):
        expired.result(PATIENCE)
    failed = submit("word " * 3000, retry_failed=True)
    with pytest.raises(JobFailed):
        failed.result(PATIENCE)
    good = submit("short", retry_failed=True)
    assert good.result(PATIENCE).text == " short"

    blocking(forget, either, [cancelled.id, expired.id, failed.id])
    assert submit("short", retry_failed=True).id == submit("short").id == good.id


async def forget(client, job_ids):
    await client._client._link.session().store.forget(job_ids)


def test_metadata_comes_back_exactly_in_the_status(either):
    metadata = {"order": 2**53 + 1, "share": 0.1 + 0.2, "tags": [], "more": {}, "note": "é\n\0", "by": None}
    job = either.embed("quick", "cat", metadata=metadata)
    job.result(PATIENCE)
    assert job.status().metadata == metadata
    assert either.embed("quick", "cat").status().metadata is None


def test_jobs_are_listed_and_cancelled_by_filter(either):
    jobs = [either.generate("slow", "a", max_tokens=5000, priority="low") for _ in range(3)]
    chosen = {"model": "slow", "priority": "low"}
    eventually(lambda: len(either.jobs(state="running", **chosen).jobs) == 3)
    page = either.jobs(state="running", limit=2, **chosen)
    rest = either.jobs(state="running", after=page.next, **chosen)
    assert sorted(job.id for job in page.jobs + rest.jobs) == sorted(job.id for job in jobs)
    assert [either.cancel_jobs(dry_run=dry, **chosen).cancelled for dry in (True, False, False)] == [3, 3, 0]
    for mistake in (either.cancel_jobs, lambda: either.jobs(limit=0), lambda: either.jobs(after="?")):
        with pytest.raises(InvalidRequest):
            mistake()


def test_an_id_of_no_job_is_unknown_to_every_method(either):
    for job in map(either.job, ("no-such-id", "../models", "", "x" * 300, "\udc80")):
        for method in (job.status, job.cancel, job.result, lambda job=job: list(job.stream())):
            with pytest.raises(UnknownJob):
                method()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_one_client_serves_threads_coroutines_and_a_fork_then_gives_its_connections_back(url):
    port = urlsplit(url).port

    def all_connections():
        return {c.laddr for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port}

    others = all_connections()

    def connections():
        return len(all_connections() - others)

    client, async_client = Client(url), AsyncClient(url)
    expected = [f" word{number}" for number in range(50)]

    def ask(number, client=client):
        return client.generate("quick", f"word{number}").result(PATIENCE).text

    async def ask_all():
        async with async_client:
            jobs = await asyncio.gather(*(async_client.generate("quick", text) for text in expected))
            return [result.text for result in await asyncio.gather(*(job.result(PATIENCE) for job in jobs))]

    with ThreadPoolExecutor(50) as threads:
        assert list(threads.map(ask, range(50))) == expected
    assert 0 < connections() <= (5 if url.startswith("http") else 4)
    assert asyncio.run(ask_all()) == asyncio.run(ask_all()) == expected

    forking = multiprocessing.get_context("fork")
    answers = forking.SimpleQueue()
    child = forking.Process(target=lambda: answers.put(ask(1)))
    child.start()
    assert (answers.get(), ask(2)) == (" word1", " word2")
    child.join()
    assert ask(3) == " word3"

    client.close()
    eventually(lambda: connections() == 0)
    ask(4, Client(url))  # never closed
    eventually(lambda: gc.collect() >= 0 and connections() == 0)


def test_queued_is_told_apart_from_unknown_and_expired(client, register, supervise):
    register(idle=fake_model())
    supervise(brief=fake_model(result_seconds=1))
    status = client.generate("idle", "hi").status()
    assert (status.state, status.reason) == ("queued", "no worker is up for model idle")
    with pytest.raises(UnknownJob):
        client.job("no-such-id").status()
    with pytest.raises(UnknownJob):
        client.job("no-such-id").result(PATIENCE)

    job = client.generate("brief", "hi " * 2000, stream=True, max_tokens=2, idempotency_key="k", deadline=500)
    job.result(PATIENCE)
    redis = connect(client._client._link.url)
    eventually(
        lambda: not redis.keys(f"*{job.id}*") + redis.keys("*once*") + redis.keys("stokehold:deadlines")
    )
    with pytest.raises(UnknownJob):
        job.status()


def test_a_full_backlog_refuses(client, register):
    register(idle=fake_model(max_backlog=2))
    client.generate("idle", "a")
    client.generate("idle", "b", tenant="other", priority="low")
    with pytest.raises(QueueFull, match="limit of 2 waiting"):
        client.generate("idle", "c")


def test_without_redis_submit_fails_clearly(client, redis_server):
    redis_server.stop()
    with pytest.raises(Unavailable, match="Redis is unavailable"):
        client.generate("chat", "hi")


def test_the_url_comes_from_the_environment(fleet, monkeypatch):
    with pytest.raises(Unavailable, match="STOKEHOLD_REDIS_URL"):
        Client().generate("quick", "hi")
    with pytest.raises(InvalidRequest, match="Redis URL"):
        Client("localhost:6379").generate("quick", "hi")
    monkeypatch.setenv("STOKEHOLD_REDIS_URL", fleet.redis_url)
    with Client() as client:
        assert client.generate("quick", "hi").result(PATIENCE).text == " hi"


def test_trace_context_travels_with_the_job(client, register):
    from opentelemetry.sdk.trace import TracerProvider

    register(idle=fake_model())
    with TracerProvider().get_tracer("app").start_as_current_span("request") as span:
        client.generate("idle", "hi", priority="high")
    message = connect(client._client._link.url).lindex("stokehold.idle", 0).decode()
    assert f'"traceparent":"00-{span.get_span_context().trace_id:032x}-' in message


def test_the_shipped_fake_serves_an_app():
    with FakeFleet("chat", replies={"capital": "It is Paris."}, dimensions=3, fail_on="boom") as fake:
        conversation = [{"role": "user", "content": "The capital of France?"}]
        assert fake.client.generate("chat", conversation).result(PATIENCE).text == "It is Paris."
        assert fake.client.embed("chat", "a").result(PATIENCE).vectors.shape == (1, 3)
        with pytest.raises(JobFailed):
            fake.client.generate("chat", "boom").result(PATIENCE)
    with pytest.raises(Unavailable):
        Client(fake.redis_url).generate("chat", "hi")
