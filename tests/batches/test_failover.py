import signal

import pytest

from stokehold_core.connection import connect
from stokehold_core.settings.files import FileSettings
from stokehold_core.store import Store
from stokehold_gateway.batches.processor import BatchRun
from stokehold_gateway.batches.records import BatchLost, BatchRecords, StoredBatch, StoredFile, new_id
from stokehold_gateway.batches.service import BatchService
from tests.batches.support import CHAT, answers, chat_line, ended, once, records, sdk, start, upload
from tests.support import eventually, fake_model, runs

ROWS = 200
TEXTS = {f"r{n}": f"held {n}" if n == ROWS - 1 else f"row {n}" for n in range(ROWS)}
LINES = [chat_line(id, text) for id, text in TEXTS.items()]


class Fleet:
    """One worker, which cannot finish the last of LINES until `gate` is removed."""

    def __init__(self, supervise, start_gateway, folder):
        self.gate, self.run_log = folder / "gate", folder / "runs.log"
        self.gate.touch()
        self._model = fake_model({"wait_on": "held", "fault_folder": folder, "run_log": self.run_log})
        self._start_gateway = start_gateway
        supervise(chat=self._model, wait=False)

    def gateway(self, **files):
        return self._start_gateway(chat=self._model, tables={"files": files})


@pytest.fixture
def fleet(supervise, start_gateway, tmp_path):
    return Fleet(supervise, start_gateway, tmp_path)


def well_begun(gateway):
    return once(sdk(gateway), start(sdk(gateway), LINES), lambda seen: seen.request_counts.completed)


def test_a_batch_survives_kill_9_of_its_gateway_and_a_restart_of_redis(fleet, redis_server, tmp_path):
    first = fleet.gateway(lease_seconds=2)
    batch = well_begun(first)
    folder = tmp_path / "data" / "files" / batch.id
    eventually(
        lambda: sum(part.read_bytes().count(b"\n") for part in folder.rglob("*.segment")) > 0.75 * ROWS
    )
    first.process.kill()
    redis_server.stop()
    redis_server.start()
    fleet.gate.unlink()

    openai = sdk(fleet.gateway())
    done = ended(openai, batch)
    assert (done.status, done.request_counts.completed, done.error_file_id) == ("completed", ROWS, None)
    assert answers(openai, done) == TEXTS
    assert done.usage.output_tokens == 2 * ROWS
    assert len(runs(fleet.run_log)) < 1.5 * ROWS


@pytest.mark.slow
def test_two_gateways_run_a_batch_once_and_hand_it_over_when_one_stops(fleet):
    first = fleet.gateway(lease_seconds=3600)
    held = well_begun(first)
    eventually(lambda: len(runs(fleet.run_log)) == ROWS)
    second = fleet.gateway(lease_seconds=3600)
    openai = sdk(second)

    free = ended(openai, start(sdk(first), LINES[:-1]))
    assert free.request_counts.completed == ROWS - 1
    assert len(runs(fleet.run_log)) == 2 * ROWS - 1

    first.stop()
    fleet.gate.unlink()
    assert answers(openai, ended(openai, held)) == TEXTS


@pytest.mark.slow
def test_a_gateway_that_wakes_after_losing_its_lease_changes_nothing(fleet, redis_server):
    first = fleet.gateway(lease_seconds=2)
    batch = well_begun(first)
    first.process.send_signal(signal.SIGSTOP)
    try:
        fleet.gate.unlink()
        openai = sdk(fleet.gateway())
        done = ended(openai, batch)
    finally:
        first.process.send_signal(signal.SIGCONT)
    eventually(lambda: "has passed to another gateway" in first.log())
    assert sdk(first).batches.retrieve(batch.id) == done
    assert answers(openai, done) == TEXTS
    assert [file.id for file in openai.files.list()] == [done.output_file_id, done.input_file_id]


def test_storage_may_be_any_fsspec_url(fleet):
    gateway = fleet.gateway(url="memory://bucket/prefix/")
    openai, batch = sdk(gateway), well_begun(gateway)
    openai.batches.cancel(batch.id)
    done = ended(openai, batch)
    assert answers(openai, done).items() < TEXTS.items()
    assert len(answers(openai, done)) + len(records(openai, done.error_file_id)) == ROWS


def test_a_batch_that_keeps_failing_is_ended_and_names_no_path(start_gateway, redis_server, tmp_path):
    gateway = start_gateway(chat=fake_model(), tables={"files": {"lease_seconds": 1}})
    openai = sdk(gateway)
    file = upload(openai)
    (tmp_path / "data" / "files" / f"{file.id}.jsonl").unlink()
    batch = openai.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    eventually(lambda: "will be tried again" in gateway.log())
    with connect(redis_server.url) as redis:  # as after a few more
        redis.hincrby(f"stokehold:batch:{batch.id}", "setbacks", 10)
    [error] = ended(openai, batch).errors.data
    assert (error.code, str(tmp_path) in error.message) == ("server_error", False)


async def two_leases(redis):
    """On one batch: one that has lapsed, and its successor. A batch of a newer format is left alone."""
    batch_records = BatchRecords(redis, FileSettings())
    owned = {"tenant": "t", "created_at": 0, "expires_at": 2**32}
    file = StoredFile(id=new_id("file-"), filename="a", purpose="batch", bytes=1, **owned)
    await batch_records.reserve_upload(file.id, "t", 1)
    await batch_records.publish(file)
    terms = {"endpoint": CHAT, "input_file_id": file.id, "completion_window": "24h", "output_seconds": 1}
    for version in (2, 1):
        await batch_records.open(StoredBatch(id=new_id("batch_"), version=version, **owned, **terms))

    def claim():
        return batch_records.claim(own=[], full=[], room=True, room_to_stop=True)

    old = await claim()
    assert (old.batch.version, await claim()) == (1, None)
    await redis.zadd("stokehold:open-batches", {old.batch.id: 0})
    return old, await claim()


async def test_an_error_after_the_lease_is_lost_is_not_reported_as_a_setback(
    redis_server, tmp_path, monkeypatch, caplog
):
    async def write_to_a_removed_folder(run):
        raise FileNotFoundError

    monkeypatch.setattr(BatchRun, "_work", write_to_a_removed_folder)
    async with Store(redis_server.url) as store:
        for lease in await two_leases(store.redis):
            await BatchRun(None, BatchService(store.redis, FileSettings(), tmp_path), lease).run()
    assert [message.removeprefix(f"{lease.batch.id} ") for message in caplog.messages] == [
        "has passed to another gateway",
        "met an error, and will be tried again",
    ]


async def test_only_the_latest_lease_can_write_and_a_newer_format_is_left_alone(redis_server):
    async with Store(redis_server.url) as store:
        old, new = await two_leases(store.redis)
        for write in (old.renew({"completed": 7}), old.close("completed", {}, {}, 60)):
            with pytest.raises(BatchLost):
                await write
        await old.release()
        await new.close("failed", {}, {}, 60)
        batch = await BatchRecords(store.redis, FileSettings()).find(StoredBatch, "t", new.batch.id)
        assert (batch.status, batch.completed) == ("failed", 0)
