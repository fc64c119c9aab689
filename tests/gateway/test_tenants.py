"""A tenant's `max_priority`, and its usage."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import pytest

from stokehold import Client, JobFailed
from tests.gateway.support import bearer, said
from tests.support import PATIENCE, eventually

HUMBLE = bearer("humble-key")


def test_every_way_in_lowers_a_job_to_the_tenants_max_priority(keyed, keyed_gateway, stack):
    blocking_calls = {
        "/v1/chat/completions": {"model": "idle", "messages": said("a"), "priority": -1},
        "/v1/messages": {"model": "idle", "messages": said("a"), "max_tokens": 1},
        "/v2/models/idle/generate": {"text_input": "a"},
    }

    def waiting():
        return stack.client.jobs(tenant="humble", model="idle", state="queued").jobs

    with ThreadPoolExecutor() as pool, Client(keyed_gateway.url, api_key="humble-key") as client:
        try:
            for path, body in blocking_calls.items():
                pool.submit(keyed.post, path, json=body, headers=HUMBLE)
            job = {"model": "idle", "kind": "generate", "input": "a", "priority": "high"}
            keyed.post("/v1/jobs", json=job, headers=HUMBLE).raise_for_status()
            client.generate("idle", "a", priority="high")
            client.generate("idle", "a", priority="bulk")
            eventually(lambda: len(waiting()) == 6)
            assert [job.priority for job in waiting()] == ["low"] * 5 + ["bulk"]

            others = keyed.post("/v1/jobs", json=job, headers=bearer("acme-new")).json()["id"]
            assert stack.client.jobs(model="idle", state="queued").jobs[0].priority == "high"
            assert stack.client.job(others).cancel()
        finally:
            stack.client.cancel_jobs(tenant="humble")


def test_a_replay_is_lowered_too(keyed, stack):
    failed = stack.client.generate("chat", "FAIL", tenant="humble", priority="high")  # Redis knows no limit
    with pytest.raises(JobFailed):
        failed.result(PATIENCE)
    again = keyed.post("/v1/client/replay", json={"id": failed.id}, headers=HUMBLE).json()
    with pytest.raises(JobFailed):
        stack.client.job(again).result(PATIENCE)
    [listed] = stack.client.jobs(tenant="humble", state="failed").jobs
    assert (listed.id, listed.priority) == (again, "low")


def test_usage_has_the_keys_own_tokens_by_day_and_model(keyed, stack):
    def usage(headers, **query):
        return keyed.get("/v1/usage", params=query, headers=headers).raise_for_status().json()["data"]

    earlier = datetime.now(UTC).date() - timedelta(3)
    counts = {"gone:prompt:humble": 7, "gone:completion:humble": 2, "gone:prompt:not:humble": 100}
    stack.redis.hset(f"stokehold:usage:{(earlier - date(1970, 1, 1)).days}", mapping=counts)
    body = {"model": "chat", "prompt": "a b c"}
    billed = keyed.post("/v1/completions", json=body, headers=HUMBLE).json()["usage"]
    keyed.post("/v1/completions", json=body, headers=bearer("acme-new")).raise_for_status()

    then, now = usage(HUMBLE)
    own = {"tenant": "humble", "prompt_tokens": 7, "completion_tokens": 2}
    assert then == own | {"day": str(earlier), "model": "gone"}
    assert now["model"] == "chat" and date.fromisoformat(now["day"]) >= earlier + timedelta(3)
    assert now["prompt_tokens"] == billed["prompt_tokens"] > 0
    assert now["completion_tokens"] == billed["completion_tokens"] > 0
    assert usage(HUMBLE, days=2) == [now]
    assert {row["tenant"] for row in usage(bearer("operator-key"))} <= {"default"}


@pytest.mark.parametrize("days", [0, 36, "all"])
def test_usage_refuses_days_that_are_not_kept(keyed, days):
    reply = keyed.get("/v1/usage", params={"days": days}, headers=HUMBLE)
    assert reply.status_code == 400 and "days" in reply.json()["error"]["message"]
