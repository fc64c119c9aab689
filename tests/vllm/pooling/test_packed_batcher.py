"""How texts become batches. The device here answers each text with its first id and its length."""

import asyncio
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stokehold_worker.engine.vllm.packed.batcher import GPU_PACE, MAX_INPUTS, Batcher, Finished, Head, Pace
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded


class Device:
    def __init__(self, seconds_per_token=0.0, launch_seconds=0.0):
        self.batches = []  # the first id of each text
        self.sizes = []
        self.heads = []
        self.most_queued = 0
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.is_awaited = asyncio.Event()
        self._queued = deque()
        self._seconds_per_token = seconds_per_token
        self._launch_seconds = launch_seconds

    async def step(self, ids, lengths, boundaries, heads, collect):
        if ids:
            ids, lengths = np.frombuffer(ids, np.int32), np.frombuffer(lengths, np.int32)
            assert len(ids) == lengths.sum()
            firsts = ids[lengths.cumsum() - lengths]
            self.batches.append(firsts.tolist())
            self.sizes.append(len(ids))
            vectors = np.stack([firsts, lengths], 1).astype(np.float32)
            widths = [head.dimensions or 2 for count, head in heads for _ in range(count)]
            outputs = b"".join(
                vector[:width].tobytes() for vector, width in zip(vectors, widths, strict=True)
            )
            self.heads.append(heads)
            seconds = max(len(ids) * self._seconds_per_token, self._launch_seconds)
            self._queued.append(Finished(outputs, seconds, self._launch_seconds))
            self.most_queued = max(self.most_queued, len(self._queued))
        if not collect:
            return Finished()
        self.is_awaited.set()
        await self.may_finish.wait()
        return self._queued.popleft()


def batcher_on(device, tokens, depth=1, max_tokens=None):
    return Batcher(device.step, 2, Pace(depth, 0.03, tokens, max_tokens or tokens))


def submit(batcher, texts, priority=0, dimensions=None):
    """`texts` maps an id to how often the text repeats it."""
    lengths = np.array(list(texts.values()), np.int32)
    encoded = Encoded(np.array(list(texts), np.int32).repeat(lengths), lengths, lengths)
    return asyncio.create_task(batcher.run(encoded, Head(True, dimensions), priority))


async def held_up(device, batcher, texts, priority=0):
    device.may_finish.clear()
    task = submit(batcher, texts, priority)
    await device.is_awaited.wait()
    return task


async def test_an_idle_device_runs_one_text_with_no_timer(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "call_at", None)
        vectors = await submit(batcher_on(Device(), 100), {7: 3})
    assert vectors.tolist() == [[7, 3]]


async def test_requests_that_arrive_during_a_batch_share_the_next():
    batcher = batcher_on(device := Device(), 100)
    tasks = [await held_up(device, batcher, {1: 5}), submit(batcher, {2: 5}), submit(batcher, {3: 5, 4: 5})]
    device.may_finish.set()
    await asyncio.gather(*tasks)
    assert device.batches == [[1], [2, 3, 4]]


async def test_requests_that_ask_the_pooler_for_different_things_share_a_batch():
    batcher = batcher_on(device := Device(), 100)
    tasks = [submit(batcher, {1: 5}), submit(batcher, {2: 5}), submit(batcher, {3: 5, 4: 5}, dimensions=1)]
    outputs = await asyncio.gather(*tasks, submit(batcher, {5: 5}))
    assert [output.tolist() for output in outputs] == [[[1, 5]], [[2, 5]], [[3], [4]], [[5, 5]]]
    assert device.heads == [[(2, Head(True)), (2, Head(True, 1)), (1, Head(True))]]


async def test_batches_are_cut_by_tokens_and_a_longer_text_runs_alone():
    await submit(batcher_on(device := Device(), 10), {1: 4, 2: 6, 3: 1, 4: 25, 5: 9, 6: 2})
    assert device.batches == [[1, 2], [3], [4], [5], [6]]


async def test_a_batch_of_tiny_texts_is_capped_in_texts():
    await submit(batcher_on(device := Device(), 10**6), dict.fromkeys(range(MAX_INPUTS + 1), 1))
    assert device.sizes == [MAX_INPUTS, 1]


async def test_an_urgent_text_waits_only_for_the_batches_on_the_device():
    batcher = batcher_on(device := Device(), 10, depth=3)
    bulk = await held_up(device, batcher, dict.fromkeys(range(20), 5), priority=9)
    urgent = submit(batcher, {99: 5})
    device.may_finish.set()
    await asyncio.gather(bulk, urgent)
    assert device.batches[:5] == [[0, 1], [2, 3], [4, 5], [99], [6, 7]]
    assert device.most_queued == 3


async def test_a_small_urgent_batch_leaves_the_device_a_full_one_to_go_on_with():
    batcher = batcher_on(device := Device(), 10, depth=2)
    bulk = await held_up(device, batcher, dict.fromkeys(range(20), 5), priority=9)
    urgent = submit(batcher, {99: 1})
    await asyncio.sleep(0)
    device.may_finish.set()
    await asyncio.gather(bulk, urgent)
    assert device.batches[:4] == [[0, 1], [2, 3], [99], [4, 5]]
    assert device.most_queued == 3


async def test_cancelled_texts_never_reach_the_device():
    batcher = batcher_on(device := Device(), 10)
    begun = await held_up(device, batcher, {1: 10, 2: 10})
    waiting, kept = submit(batcher, {3: 5}), submit(batcher, {4: 5})
    await asyncio.sleep(0)
    begun.cancel()
    waiting.cancel()
    device.may_finish.set()
    assert (await kept).tolist() == [[4, 5]]
    assert device.batches == [[1], [4]]


@pytest.mark.parametrize(("seconds_per_token", "settled"), [(2e-3, 16), (1e-4, 256), (1e-9, 1024)])
async def test_batches_grow_to_what_the_device_does_in_the_time_allowed(seconds_per_token, settled):
    batcher = batcher_on(device := Device(seconds_per_token), 16, max_tokens=1024)
    await submit(batcher, dict.fromkeys(range(1000), 8))
    assert max(device.sizes) == device.sizes[2] == settled


@pytest.mark.parametrize("launch_seconds", [0.008, 0.016, 0.019, 0.04])
@pytest.mark.parametrize("length", [100, 900, 1500, 2500, 6500])
async def test_batches_outgrow_their_launch_however_slow_the_host(launch_seconds, length):
    device = Device(seconds_per_token := 1 / 1.6e6, launch_seconds)
    await submit(Batcher(device.step, 2, GPU_PACE), dict.fromkeys(range(2_000_000 // length), length))
    assert launch_seconds < device.sizes[-2] * seconds_per_token < max(0.025, 1.85 * launch_seconds)


async def test_a_failure_ends_running_waiting_and_later_work():
    batcher = batcher_on(device := Device(), 10)
    tasks = [await held_up(device, batcher, {1: 10}), submit(batcher, {2: 10})]
    await asyncio.sleep(0)
    batcher.fail(error := RuntimeError("gone"))
    assert await asyncio.gather(*tasks, submit(batcher, {3: 1}), return_exceptions=True) == [error] * 3


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    requests=st.lists(st.tuples(st.lists(st.integers(1, 30), max_size=12), st.integers(0, 9)), max_size=8),
    tokens=st.integers(1, 80),
    depth=st.integers(1, 3),
)
def test_every_text_gets_its_own_vector(requests, tokens, depth):
    async def run():
        batcher, tasks, expected = batcher_on(Device(), tokens, depth), [], []
        for number, (lengths, priority) in enumerate(requests):
            texts = dict(enumerate(lengths, 100 * number))
            tasks.append(submit(batcher, texts, priority))
            expected.append([list(text) for text in texts.items()])
            await asyncio.sleep(0)
        assert [vectors.tolist() for vectors in await asyncio.gather(*tasks)] == expected

    asyncio.run(run())


def sharing(batcher, prefix, owns, salt=""):
    """Texts that begin with 100 of the token `prefix`, and end with five of their own."""
    ids, lengths = (
        np.array([[prefix] * 100 + [own] * 5 for own in owns], np.int32),
        np.full(len(owns), 105, np.int32),
    )
    return batcher.run(Encoded(ids.ravel(), lengths, lengths), Head(salt=salt), 0)


@pytest.mark.parametrize(
    ("requests", "batches"),
    [
        ([(1, range(100))], [[1] * 60, [1] * 40]),
        ([(1, [2]), (1, [3]), (1, [4], "another tenant")], [[1, 1, 1]]),
        ([(1, [2]), (1, [3], "another tenant")], [[1], [1]]),
        ([(1, range(20)), (1, range(20, 30)), (2, range(40))], [[1] * 30, [2] * 40]),
    ],
)
async def test_a_batch_counts_a_shared_prefix_once_and_grows_to_repay_it(requests, batches):
    batcher = Batcher((device := Device(seconds_per_token=1)).step, 2, Pace(1, 0.03, 128, 1024), shares=True)
    await asyncio.gather(*(sharing(batcher, *request) for request in requests))
    assert device.batches == batches
