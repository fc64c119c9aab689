"""One runner at a time writes to an output on S3."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stokehold import InvalidRequest
from stokehold.bulk.places import Location
from stokehold.bulk.sinks import lock
from tests.support import PATIENCE, eventually


@pytest.fixture
def state(s3):
    return Location.at(f"{s3}/out.run")


@pytest.mark.parametrize("left_behind", [None, "lock", "lock-000000007"])
def test_of_runners_that_all_find_it_free_one_gets_the_lease(state, monkeypatch, left_behind):
    if left_behind:
        state.fs.pipe_file((state / left_behind).path, b"dead 1000")
    all_have_looked, in_turn, take = threading.Barrier(3), threading.Lock(), lock.Lease._write

    def take_once_all_have_looked(lease, seconds, mode):
        if not hasattr(lease, "_ends"):
            all_have_looked.wait(PATIENCE)
        with in_turn:  # S3 makes a conditional write atomic, and moto does not
            take(lease, seconds, mode)

    monkeypatch.setattr(lock.Lease, "_write", take_once_all_have_looked)
    with ThreadPoolExecutor(3) as threads:
        tries = [threads.submit(lock.lock, state, state) for _ in range(3)]
    [holder] = [attempt.result() for attempt in tries if not attempt.exception()]
    assert sum("another run is writing" in str(attempt.exception()) for attempt in tries) == 2
    holder.release()
    monkeypatch.undo()
    lock.lock(state, state).release()
    assert len(state.children()) == 1


def test_a_second_runner_is_refused_and_the_first_goes_on(fleet, s3):
    def rows():
        yield from [None] * 4096  # the first run has its lock before it reads on
        with pytest.raises(InvalidRequest, match="another run is writing"):
            fleet.client.run(["b"], f"{s3}/out", model="m", task="embed", overwrite=True)
        yield "a"

    assert fleet.client.run(rows(), f"{s3}/out", model="m", task="embed").ok == 1


def test_a_lease_is_renewed_while_its_holder_is_busy_and_lost_to_a_successor(state, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)
    holder, file = lock.lock(state, state), state / "lock-000000001"
    first = file.read()
    eventually(lambda: file.read() != first)
    state.fs.pipe_file((state / "lock-000000002").path, b"successor 1e12")
    with pytest.raises(InvalidRequest, match="another run is writing"):
        eventually(holder.check)
    holder.release()
    assert (state / "lock-000000002").read() == b"successor 1e12"
