"""How the sentence-transformers back end cuts and orders its batches. No model runs here."""

import asyncio

import numpy as np
import pytest

from stokehold_worker.engine.interface import EngineDead
from stokehold_worker.engine.library.batcher import Batcher

POISON, FAULT = 13, 14  # lengths


class Model:
    """Its output is an input's length."""

    def __init__(self, budget=100, window=100):
        self.batches = []
        self.batcher = Batcher(self._run, budget, window)

    def _run(self, form, inputs):
        self.batches.append(lengths := [tokens.shape[1] for tokens in inputs])
        if FAULT in lengths:
            raise EngineDead("the GPU failed")
        if POISON in lengths:
            raise ValueError("poison")
        return lengths

    def run(self, lengths, priority=0, form="texts"):
        return asyncio.create_task(self.batcher.run(form, [np.zeros((1, n)) for n in lengths], priority))


async def test_jobs_share_batches_of_like_length_under_the_budget_and_keep_their_order():
    model, jobs = Model(), [[10, 50, 150], [9, 48, 10, 45, 30]]
    assert await asyncio.gather(*map(model.run, jobs)) == jobs
    assert model.batches == [[150], [50, 48], [45], [30], [10, 10, 9]]


async def test_inputs_of_different_forms_never_share_a_batch():
    model = Model()
    await asyncio.gather(model.run([5, 5]), model.run([6], form="pairs"))
    assert sorted(model.batches) == [[5, 5], [6]]


async def test_urgent_inputs_go_first_and_long_ones_do_not_starve_the_oldest():
    model = Model(window=2)
    await asyncio.gather(model.run([1, 2], priority=9), model.run([90, 95], priority=9), model.run([3]))
    assert model.batches == [[3], [2, 1], [95], [90]]


async def test_what_is_cancelled_is_never_run():
    model = Model()
    first, cancelled = model.run([60] * 3), model.run([70] * 3, priority=9)
    await asyncio.sleep(0)
    cancelled.cancel()
    await first
    await model.run([1], priority=9)
    assert model.batches == [[60], [60], [60], [1]]


async def test_an_input_that_fails_its_batch_fails_alone():
    before, poison, after = await Model().run([12, POISON, 12])
    assert (before, str(poison), after) == (12, "poison", 12)


async def test_a_fault_of_the_device_is_no_inputs_fault():
    model = Model()
    jobs = await asyncio.gather(model.run([FAULT, 12]), model.run([1], priority=9), return_exceptions=True)
    assert [type(error) for error in jobs] == [EngineDead] * 2
    assert (model.batcher.death, model.batches) == ("the GPU failed", [[FAULT, 12]])
    with pytest.raises(EngineDead):
        await model.run([1])
