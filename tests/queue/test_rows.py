"""A bulk task, in which each row succeeds or fails alone."""

import numpy as np

from stokehold.direct import RedisSession
from stokehold_core.celery.messages import JobOptions
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import RowsResult
from tests.support import PATIENCE


async def answer(fleet, rows):
    async with RedisSession(fleet.redis_url) as session:
        job_id = (await session.submit("quick", rows, JobOptions("bulk"))).job_id
        result = RowsResult.model_validate(await session.result(job_id, PATIENCE))
        await session.store.forget([job_id])
        assert not await session.store.redis.keys(f"*{job_id}*")
        return result


async def test_a_bad_text_fails_its_own_row_and_no_vector_shifts(fleet, warm):
    texts = ["cat", "", None, "NAN", "word " * 65, "dog", "one two three", "bird"]
    own = [None] * 6 + [{"truncate_prompt_tokens": 1, "dimensions": 2}, {"normalise": True}]
    result = await answer(fleet, RowsRequest("embed", texts, row_params=own))
    assert sorted(result.errors) == [1, 2, 3, 4, 7]
    assert "did you mean 'normalize'" in result.errors[7].message
    assert np.array_equal(
        result.vectors[[0, 5]], warm.embed("quick", ["cat", "dog"]).result(PATIENCE).vectors
    )
    assert (result.truncated, result.widths[5:7]) == ([6], [8, 2])


async def test_generated_rows_take_their_own_parameters_over_the_runs(fleet):
    rows = RowsRequest("generate", ["a", "b", "FAIL"], {"max_tokens": 1}, [None, '{"max_tokens": 2}', None])
    result = await answer(fleet, rows)
    assert [output and output["text"] for output in result.outputs] == [" a", " b b", None]
    assert (result.errors[2].code, result.usage.completion_tokens) == ("engine_error", 3)
