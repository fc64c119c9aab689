"""A pooling engine in the test's own process, where both of its paths can be reached."""

import contextlib
import gc
import os
from unittest import mock

import numpy as np
import pytest

from stokehold_core.jobs.requests import EmbedRequest, PoolRequest
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import Context

TEXTS = [
    "Bees make honey.",
    "x",
    "  Größe, café and naïveté;\r\n\t Привет, 世界 🐝 ",
    "A stokehold is the room where a ship's boilers are kept fed. " * 6,
]


@contextlib.asynccontextmanager
async def started(model, packed=True, backend="vllm", **arguments):
    """`packed` is what the engine is expected to be."""
    lean = {"max_num_seqs": 8, "max_num_batched_tokens": 1024}
    gc.collect()  # the engines of earlier tests
    # A start sets variables, which later workers must not inherit. It also freezes all objects for good.
    with mock.patch.dict(os.environ), mock.patch("gc.freeze"):
        engine = await start_engine(
            ModelSettings(name="test", model=str(model), backend=backend, engine=lean | arguments)
        )
    try:
        assert engine.info.packed == packed
        yield engine
    finally:
        await engine.close()


async def embed(engine, input, priority=0, **params):
    return await engine.embed(EmbedRequest.parse(input, params), Context("packed-test", priority))


async def pool(engine, input, task=None, **params):
    return await engine.pool(PoolRequest.parse(input, params, task=task), Context("packed-test"))


def assert_same_vectors(ours, theirs):
    """In direction to a cosine of 0.9999, and in length."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    assert (unit(ours) * unit(theirs)).sum(1).min() >= 0.9999
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1), rtol=1e-3)


def assert_same_scores(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


async def assert_paths_agree(engine, input, **params):
    with no_ordinary_requests(engine):
        ours = await embed(engine, input, **params)
    with vllms_own_ways(engine):
        theirs = await embed(engine, input, **params)
    assert (ours.errors, ours.prompt_tokens) == (theirs.errors, theirs.prompt_tokens)
    assert ours.truncated == theirs.truncated
    np.testing.assert_allclose(ours.vectors, theirs.vectors, atol=1e-4)
    return ours


async def assert_scores_agree(engine, pairs, **params):
    with no_ordinary_requests(engine):
        ours = await pool(engine, pairs, **params)
    with vllms_own_ways(engine):
        theirs = await pool(engine, pairs, **params)
    with vllms_own_ways(engine, tokenising=False):
        scheduled = await pool(engine, pairs, **params)
    for other in (theirs, scheduled):
        assert set(ours.errors) == set(other.errors)
        assert (sum(ours.prompt_tokens), bool(ours.truncated)) == (
            sum(other.prompt_tokens),
            bool(other.truncated),
        )
        scored = [index for index in range(len(ours.data)) if index not in ours.errors]
        assert [ours.data[i] for i in scored] == pytest.approx([other.data[i] for i in scored], abs=1e-3)
    return ours


@contextlib.contextmanager
def vllms_own_ways(engine, tokenising=True):
    """The ordinary path, and with it vLLM's tokenizer and its reading of pairs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine._pooler, "packed", None)
        if tokenising:
            patch.setattr(engine._pooler._tokenizer, "_own", None)
        yield


def hidden_states(model, texts):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    with torch.inference_mode():
        return [network(**tokenizer(text, return_tensors="pt"))[0][0].numpy() for text in texts]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@contextlib.contextmanager
def no_ordinary_requests(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine._llm, "encode", None)
        yield
