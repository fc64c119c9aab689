import asyncio
import threading

import numpy as np
import orjson
import pytest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import RowsRequest, parse_request
from stokehold_core.jobs.vectors import unpack_vectors
from stokehold_worker.tasks import encoding

USAGE = {"prompt_tokens": 3, "completion_tokens": 0}
VECTORS = np.random.default_rng(0).random((300, 1024), np.float32)


@pytest.fixture
def calls(monkeypatch):
    """For each call that encodes values: its thread, and how many bytes it wrote."""
    seen, encode = [], encoding._encode

    def recording(value):
        fragment = encode(value)
        seen.append((threading.current_thread(), len(orjson.dumps(fragment))))
        return fragment

    monkeypatch.setattr(encoding, "_encode", recording)
    return seen


async def stored(kind, fields, **params):
    outcome = await encoding.encode_result("id", parse_request(kind, "a", params), fields | {"usage": USAGE})
    return orjson.loads(outcome.text)["result"]


@pytest.mark.parametrize(
    ("kind", "name", "value", "expected"),
    [
        ("embed", "vectors", VECTORS, VECTORS.tolist()),
        ("pool", "data", [VECTORS.tolist()], [VECTORS.tolist()]),
        ("pool", "outputs", [None, {"data": VECTORS}], [None, {"data": VECTORS.tolist()}]),
    ],
    ids=["vectors", "token vectors", "rows"],
)
async def test_a_large_result_is_encoded_off_the_loop_in_small_pieces(calls, kind, name, value, expected):
    assert await stored(kind, {name: value}) == {name: expected, "usage": USAGE}
    assert threading.current_thread() not in {thread for thread, _ in calls}
    assert max(size for _, size in calls) < 30_000


async def test_large_vectors_are_packed_off_the_loop(calls):
    result = await stored("embed", {"vectors": VECTORS}, encoding_format="base64")
    assert np.array_equal(unpack_vectors(result["vectors"]), VECTORS)
    assert threading.current_thread() not in {thread for thread, _ in calls}


async def test_a_small_result_needs_no_thread(calls, monkeypatch):
    monkeypatch.delattr(asyncio, "to_thread")
    assert (await stored("embed", {"vectors": VECTORS[:2]}))["vectors"] == VECTORS[:2].tolist()
    assert len(calls) == 1


async def test_a_result_over_the_limit_fails_its_job(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_RESULT_BYTES", 1000)
    with pytest.raises(InvalidRequest, match="over the limit of 1000"):
        await stored("embed", {"vectors": VECTORS})


@pytest.mark.parametrize(
    ("of", "counted"), [("embed", {"succeeded": 1}), ("engine", None), ("tokenizer", None)]
)
async def test_a_question_about_the_model_counts_as_no_row(of, counted):
    outcome = await encoding.encode_result("id", RowsRequest(of, [""]), {"usage": USAGE, "errors": {}})
    assert outcome.rows == counted
