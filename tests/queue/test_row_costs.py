"""A small bulk task cannot take a worker's memory, or hold its loop."""

import asyncio

import pytest

from stokehold import InvalidRequest
from stokehold_core.jobs.requests import RowsRequest, parse_task
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.fake.engine import FakeEngine
from stokehold_worker.engine.fake.options import FakeOptions
from stokehold_worker.engine.interface import Context
from stokehold_worker.tasks.rows import answer_rows

BIASES = {"logit_bias": {str(token): 1 for token in range(10_000)}}


class Watched(FakeEngine):
    def __init__(self):
        super().__init__(FakeOptions())
        self.running = self.most_running = self.ended = 0

    async def generate(self, *arguments):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0)
        self.running -= 1
        return await super().generate(*arguments)

    def answer(self, rows):
        def count(ended):
            self.ended += ended

        return answer_rows(self, ModelSettings(name="m", model="m"), rows, Context("task"), count)


@pytest.mark.parametrize("params", [BIASES, {"stop": "x" * 100_000}], ids=["values", "characters"])
def test_large_parameters_for_very_many_rows_are_refused_as_the_task_is_read(params):
    with pytest.raises(InvalidRequest, match="giving each row the parameters"):
        parse_task("stokehold.rows", [], {"of": "generate", "input": ["a"] * 6000, "params": params})


@pytest.mark.parametrize(
    ("params", "rows", "most"), [(BIASES, 60, 23), ({}, 1000, 256)], ids=["large", "none"]
)
async def test_only_some_rows_hold_a_copy_of_the_parameters_at_once(params, rows, most):
    engine = Watched()
    fields = await engine.answer(RowsRequest("generate", ["a"] * rows, params))
    assert not fields["errors"] and None not in fields["outputs"]
    assert engine.most_running == most


async def test_rows_that_fail_at_once_let_other_jobs_run_between_them():
    engine = Watched()
    task = asyncio.create_task(engine.answer(RowsRequest("generate", ["a"] * 100, BIASES | {"n": 0})))
    while not engine.ended:
        await asyncio.sleep(0)
    assert engine.ended < 50
    assert len((await task)["errors"]) == 100


async def test_a_task_stops_as_soon_as_its_result_is_too_large(monkeypatch):
    monkeypatch.setattr("stokehold_worker.tasks.rows.MAX_RESULT_BYTES", 100_000)
    engine = Watched()
    with pytest.raises(InvalidRequest, match="over the limit"):
        await engine.answer(RowsRequest("generate", ["a"] * 6000, {"n": 128}))
    assert engine.ended < 10
