"""A release's fleet is killed in the middle of its work, and today's takes over its Redis and its files.

The release itself writes everything here. Its model `served` has a worker, and `waiting` has none until
the upgrade. Both get the same jobs, so what the release answered is what today's workers must answer.
"""

import json
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from standardwebhooks import Webhook

from stokehold import Client
from stokehold_core.processes.embedded import EmbeddedRedis
from tests.batches.support import answers, chat_line, ended, once, records, sdk, start, upload
from tests.batches.test_webhooks import NEW, Receiver
from tests.compatibility.support import PROGRAMS, differences, gateway_of, workers_of
from tests.released import TODAY
from tests.support import PATIENCE, eventually, fake_model

ODD_BYTES = '{"text": "größe \u2028"}\r\n'.encode() * 1000
DIFFERS_BY_RUN = {"id", "model", "worker", "submitted_at", "queue_seconds", "engine_seconds", "message"}

UNUSUAL_ENDS = """
    import json, sys
    from stokehold import Client
    client = Client(sys.argv[1])
    jobs = {
        "cancelled": client.generate("waiting", "never"),
        "expired": client.generate("served", "held for too long", deadline=0.5),
    }
    assert jobs["cancelled"].cancel()
    print(json.dumps({name: job.id for name, job in jobs.items()}))
"""
LEFT_RUNNING = """
    import json, sys
    from stokehold import Client
    job = Client(sys.argv[1]).generate("served", "held at the kill", stream=True)
    print(json.dumps([job.id, next(job.stream(timeout=120)).id]))
"""


def submit(release, redis_url, model, receiver):
    return json.loads(release.python(PROGRAMS / "submit.py", redis_url, model, receiver.url).stdout)


def collect(release, redis_url, ids):
    return json.loads(release.python(PROGRAMS / "collect.py", redis_url, json.dumps(ids)).stdout)


def what_repeats(value):
    """The parts of collected jobs that every run of the same jobs has in common."""
    if isinstance(value, dict):
        return {key: what_repeats(item) for key, item in value.items() if key not in DIFFERS_BY_RUN}
    return [what_repeats(item) for item in value] if isinstance(value, list) else value


def leave_jobs(released, redis_url, receiver):
    ended_ids = submit(released, redis_url, "served", receiver)
    ended_ids[0] |= released.script(UNUSUAL_ENDS, redis_url)
    return SimpleNamespace(
        ended_ids=ended_ids,
        ended=collect(released, redis_url, ended_ids),
        queued_ids=submit(released, redis_url, "waiting", receiver),
        running=released.script(LEFT_RUNNING, redis_url),
    )


def leave_batches(openai):
    lines = [chat_line(f"line {number}", f"text {number}", "served") for number in range(20)]
    complete = ended(openai, start(openai, [*lines, chat_line("bad", "FAIL", "served")], metadata={"a": "b"}))
    half_done = start(openai, [*lines, chat_line("last", "after the upgrade", "waiting")])
    once(openai, half_done, lambda seen: seen.status == "in_progress")
    return SimpleNamespace(
        file=upload(openai, ODD_BYTES, "größe.jsonl"),
        complete=complete,
        outputs={id: openai.files.content(id).content for id in output_ids(complete)},
        invalid=ended(openai, start(openai, ["not JSON"])),
        half_done=half_done,
    )


def output_ids(batch):
    return batch.output_file_id, batch.error_file_id


@pytest.fixture(scope="module")
def upgraded(released, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    engine = {"max_model_len": 50, "fail_on": "FAIL", "wait_on": "held", "fault_folder": folder}
    model = fake_model(engine, lease_seconds=5)
    with ExitStack() as parts:
        parts.enter_context(pytest.MonkeyPatch.context()).setenv("STOKEHOLD_WEBHOOK_SECRET", NEW)
        redis = parts.enter_context(EmbeddedRedis(folder / "redis", settings={"appendfsync": "no"}))
        receiver = parts.enter_context(Receiver(*[503] * 1000))
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        parts.callback(receiver.shutdown)
        fleet = {
            "models": {"served": model, "waiting": model},
            "webhooks": {"allow": [receiver.url], "retry_seconds": [1] * 1000, "timeout_seconds": 5},
            "files": {"lease_seconds": 5},
        }

        (folder / "gate").touch()
        with (
            gateway_of(released, redis.url, fleet, folder) as gateway,
            workers_of(released, redis.url, fleet | {"models": {"served": model}}, folder),
        ):
            batches = leave_batches(sdk(gateway))
            jobs = leave_jobs(released, redis.url, receiver)
            eventually(lambda: receiver.calls)
        redis.stop()
        (folder / "gate").unlink()
        receiver.statuses.clear()
        receiver.calls.clear()

        redis.start()
        client = parts.enter_context(Client(redis.url))
        queued = {name: client.job(job_id).status() for name, job_id in jobs.queued_ids[0].items()}
        gateway = parts.enter_context(gateway_of(TODAY, redis.url, fleet, folder))
        parts.enter_context(workers_of(TODAY, redis.url, fleet, folder))
        yield SimpleNamespace(
            redis_url=redis.url,
            client=client,
            openai=sdk(gateway),
            receiver=receiver,
            jobs=jobs,
            queued=queued,
            batches=batches,
        )


def assert_answered_as_the_release_did(upgraded, answered):
    expected = what_repeats({name: upgraded.jobs.ended[name] for name in answered})
    assert len(expected) == 15
    del expected["rerank"]["result"]["usage"]  # the release's fake engine left the query uncounted
    assert list(differences(expected, answered)) == []


def test_ended_jobs_open_whole_with_their_streams_and_errors(upgraded):
    then = upgraded.jobs.ended
    assert [event["text"] for event in then["streamed"]["events"]] == [" a", " b", " c", ""]
    errors = {name: job["status"]["state"] for name, job in then.items() if "error" in job}
    assert errors == {"failed": "failed", "refused": "failed", "cancelled": "cancelled", "expired": "expired"}
    assert list(differences(then, collect(TODAY, upgraded.redis_url, upgraded.jobs.ended_ids))) == []


def test_queued_jobs_keep_their_place(upgraded):
    queued = upgraded.queued
    assert {status.state for status in queued.values()} == {"queued"}
    positions = [queued[name].position for name in ("conversation", "prompt", "token ids", "embed")]
    assert positions == sorted(set(positions))


def test_queued_jobs_and_canvases_run_to_the_releases_own_answers(upgraded):
    assert_answered_as_the_release_did(upgraded, collect(TODAY, upgraded.redis_url, upgraded.jobs.queued_ids))


def test_a_job_that_was_running_starts_again_and_its_reader_goes_on(upgraded):
    job_id, last_event_seen = upgraded.jobs.running
    job = upgraded.client.job(job_id)
    reset, *deltas = job.stream(after=last_event_seen, timeout=PATIENCE)
    assert reset.type == "reset"
    assert "".join(delta.text for delta in deltas) == job.result(0).text == " held at the kill"


def test_an_idempotency_key_still_finds_its_job(upgraded):
    for model, (job_ids, _) in {
        "served": upgraded.jobs.ended_ids,
        "waiting": upgraded.jobs.queued_ids,
    }.items():
        again = upgraded.client.generate(model, "only once", idempotency_key=model, tenant="bob")
        assert again.id == job_ids["idempotent"]


def test_webhooks_that_were_owed_are_delivered(upgraded):
    def delivered():
        calls = list(upgraded.receiver.calls)
        return {Webhook(NEW).verify(call.body, call.headers)["data"]["id"] for call in calls}

    owed = {ids[0]["with a webhook"] for ids in (upgraded.jobs.ended_ids, upgraded.jobs.queued_ids)}
    eventually(lambda: owed <= delivered())


def test_a_failed_job_is_listed_and_can_be_replayed(upgraded):
    failed_id, where = upgraded.jobs.ended_ids[0]["failed"], ("--redis-url", upgraded.redis_url)
    assert failed_id in TODAY.stokehold("failed", "--json", *where).stdout
    TODAY.stokehold("failed", "--replay", failed_id, *where)


def test_files_and_ended_batches_open_whole(upgraded):
    openai, then = upgraded.openai, upgraded.batches
    assert openai.files.content(then.file.id).content == ODD_BYTES
    assert list(differences(then.file.to_dict(), openai.files.retrieve(then.file.id).to_dict())) == []
    assert (then.complete.status, then.invalid.status) == ("completed", "failed")
    for batch in (then.complete, then.invalid):
        assert list(differences(batch.to_dict(), openai.batches.retrieve(batch.id).to_dict())) == []
    assert {id: openai.files.content(id).content for id in output_ids(then.complete)} == then.outputs
    assert {then.file.id, *then.outputs} <= {file.id for file in openai.files.list()}
    assert {then.complete.id, then.half_done.id} <= {batch.id for batch in openai.batches.list()}


def test_a_batch_in_progress_ends_with_each_line_once(upgraded):
    batch = ended(upgraded.openai, upgraded.batches.half_done)
    expected = {f"line {number}": f"text {number}" for number in range(20)} | {"last": "after the upgrade"}
    assert (batch.status, batch.request_counts.completed) == ("completed", 21)
    assert answers(upgraded.openai, batch) == expected
    assert records(upgraded.openai, batch.error_file_id) == {}
