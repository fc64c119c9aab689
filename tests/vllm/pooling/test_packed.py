"""The packed path on real vLLM and MiniLM, against `transformers` and against the ordinary path."""

import asyncio
import dataclasses
import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import pytest_asyncio

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import Params
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import EngineDead
from stokehold_worker.engine.vllm import packed, serving
from stokehold_worker.engine.vllm.packed.batcher import Head
from stokehold_worker.engine.vllm.packed.check import find_difference
from tests.vllm.conftest import MINI
from tests.vllm.in_process import (
    TEXTS,
    assert_paths_agree,
    embed,
    hidden_states,
    no_ordinary_requests,
    pool,
    started,
    unit,
)

pytestmark = [pytest.mark.vllm, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def bert():
    async with started(MINI) as engine:
        yield engine


@pytest.fixture
def log(bert, caplog):
    caplog.set_level(logging.INFO, packed.__name__)
    return caplog


async def test_bert_matches_transformers_with_no_request_to_the_scheduler(bert):
    expected = np.array([states.mean(0) for states in hidden_states(MINI, TEXTS)])
    before = bert.progress()
    with no_ordinary_requests(bert):
        raw, normalized = await embed(bert, TEXTS, normalize=False), await embed(bert, TEXTS)
    np.testing.assert_allclose(raw.vectors, expected, atol=1e-4)
    np.testing.assert_allclose(normalized.vectors, unit(expected), atol=1e-5)
    assert bert.info.packed
    assert bert.progress() > before


async def test_a_worker_says_that_it_packs_and_gives_the_same_vectors(mini):
    expected = unit(np.array([states.mean(0) for states in hidden_states(MINI, TEXTS)]))
    np.testing.assert_allclose(mini.embed(TEXTS * 10).vectors, np.tile(expected, (10, 1)), atol=1e-5)
    assert "mini runs on the packed path" in mini.supervisor.log()
    assert "packed path failed" not in mini.supervisor.log()


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"add_special_tokens": False},
        {"dimensions": 384},
        {"truncate_prompt_tokens": -1},
        {"truncate_prompt_tokens": 1},
        {"truncate_prompt_tokens": 2},
        {"truncate_prompt_tokens": 6},
        {"truncate_prompt_tokens": 9999},
        {"truncate_prompt_tokens": 6, "truncation_side": "left"},
        {"truncate_prompt_tokens": 6, "truncation_side": "right", "normalize": False},
        {"truncate_prompt_tokens": 6, "truncation_side": "left", "add_special_tokens": False},
        {"truncation_side": "left"},
    ],
    ids=str,
)
async def test_parameters_and_errors_hold_as_on_the_ordinary_path(bert, params):
    awkward = ["word " * 2000, " ", "a [SEP] b", [101, 7592, 102], [101, 30522], [5] * 7 + [2**31 - 1]]
    await assert_paths_agree(bert, [*TEXTS[:3], *awkward], **params)


async def test_bad_inputs_fail_alone(bert):
    with no_ordinary_requests(bert):
        result = await embed(bert, ["hi", "word " * 2000, [30522], "bye"])
    assert set(result.errors) == {1, 2}
    assert "2002 tokens" in result.errors[1]
    assert str(bert.info.max_model_len) in result.errors[1]
    assert "30522" in result.errors[2]
    np.testing.assert_allclose(result.vectors[[0, 3]], (await embed(bert, ["hi", "bye"])).vectors, atol=1e-5)


async def test_dimensions_that_the_model_lacks_are_refused(bert):
    with pytest.raises(InvalidRequest, match="Matryoshka"):
        await embed(bert, "hi", dimensions=7)


async def test_jobs_with_different_parameters_share_a_batch_and_get_what_they_get_alone(bert):
    variants = [{}, {"normalize": False}, {"truncate_prompt_tokens": 3}, {"add_special_tokens": False}]
    alone = [await embed(bert, TEXTS[0], **params) for params in variants]
    before = bert.progress()
    together = await asyncio.gather(*(embed(bert, TEXTS[0], **params) for params in variants))
    assert bert.progress() == before + 1
    for one, other in zip(alone, together, strict=True):
        np.testing.assert_allclose(one.vectors, other.vectors, atol=1e-5)
    assert all(np.linalg.norm(alone[0].vectors - other.vectors) > 0.1 for other in alone[1:])


async def test_an_urgent_text_overtakes_bulk_work_which_can_be_cancelled(bert):
    before = bert.progress()
    bulk = asyncio.create_task(embed(bert, TEXTS[3:] * 16_000, priority=9))
    while bert._pooler.packed.batcher._driver is None or bert.progress() == before:
        await asyncio.sleep(0.01)
    await embed(bert, "hi")
    assert not bulk.done()
    bulk.cancel()
    await asyncio.wait([bulk])
    await embed(bert, "hi", priority=9)
    before = bert.progress()
    await embed(bert, "hi", priority=9)
    assert bert.progress() == before + 1


async def test_an_embedders_pool_jobs_are_packed_too(bert):
    with no_ordinary_requests(bert):
        vectors = (await embed(bert, TEXTS)).vectors
        pooled = await pool(bert, TEXTS, task="embed")
        scored = await pool(bert, {"query": TEXTS[0], "documents": [*TEXTS[1:], "word " * 2000]})
    np.testing.assert_allclose(pooled.data, vectors, atol=1e-5)
    np.testing.assert_allclose(scored.data[:3], vectors[1:] @ vectors[0], atol=1e-5)
    assert list(scored.errors) == [3]


async def test_an_input_longer_than_a_batch_takes_the_ordinary_path_beside_the_others(bert, monkeypatch):
    expected, path = await embed(bert, TEXTS), bert._pooler.packed
    monkeypatch.setattr(path, "facts", dataclasses.replace(path.facts, max_tokens=32))
    before = path.batcher.tokens
    np.testing.assert_allclose((await embed(bert, TEXTS)).vectors, expected.vectors, atol=1e-5)
    assert path.batcher.tokens - before == sum(expected.prompt_tokens[:3])


@pytest.mark.parametrize(
    ("params", "cause"), [({"lora": "x"}, "unknown lora"), ({"extra": {"x": 1}}, "allow_extra")]
)
async def test_parameters_that_it_cannot_honour_are_not_ignored(bert, params, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await embed(bert, "a", **params)


async def attach(engine, ordinary=None):
    """A second packed path on the same engine."""
    samples = [await engine._pooler._tokenizer.encode(TEXTS[:2], Params(), 0)]
    model = ModelSettings(name="mini", model=MINI)
    check = partial(
        find_difference, ordinary or engine._pooler._ordinary_outputs, samples, engine._llm.model_config
    )
    return await packed.attach(engine._llm, model, "embed", check)


async def test_vectors_that_differ_at_start_turn_the_packed_path_off(bert, log):
    async def slightly_off(encoded, head):
        return await bert._pooler._ordinary_outputs(encoded, head) * 1.01

    assert await attach(bert, slightly_off) is None
    assert "ordinary path, as the packed one differs" in log.text


async def test_a_vllm_whose_inside_has_changed_turns_the_packed_path_off(bert, log, monkeypatch):
    call = bert._llm.collective_rpc
    monkeypatch.setattr(bert._llm, "collective_rpc", lambda method, args: call(f"{method}_gone", args=args))
    assert await attach(bert) is None
    assert "ordinary path, as the packed one failed" in log.text


async def test_a_setting_that_is_not_covered_is_named(bert, log, monkeypatch):
    monkeypatch.setattr(bert._llm.vllm_config, "lora_config", object())
    assert await attach(bert) is None
    assert "ordinary path, as it has LoRA adapters" in log.text


async def test_a_failed_batch_moves_the_work_to_the_ordinary_path(bert, log, monkeypatch):
    async def fail(*batch):
        raise Exception("out of memory")

    expected, path = await embed(bert, TEXTS), await attach(bert)
    monkeypatch.setattr(path.batcher, "_step", fail)
    monkeypatch.setattr(bert._pooler, "packed", path)
    for _ in range(2):
        np.testing.assert_allclose((await embed(bert, TEXTS)).vectors, expected.vectors, atol=1e-5)
    assert log.text.count("out of memory") == 1
    await path.close()


async def test_an_engine_that_dies_without_answering_raises_engine_dead(bert):
    async def die(*batch):
        died.set()
        await asyncio.Event().wait()

    died = asyncio.Event()
    path = packed.PackedPath(bert._pooler.packed.facts, die, died.is_set)
    with pytest.raises(EngineDead):
        await path.run(await bert._pooler._tokenizer.encode(["a"], Params(), 0), Head(True), 0)


@pytest.mark.parametrize(("splits", "tokens"), [(None, 8192), (False, 40_000)])
async def test_a_gpus_batch_holds_the_longest_input_unless_vllm_splits_it(monkeypatch, splits, tokens):
    monkeypatch.setattr(serving, "current_platform", SimpleNamespace(is_cpu=lambda: False))
    arguments = SimpleNamespace(
        enable_chunked_prefill=splits, scheduler_cls=None, max_num_batched_tokens=None
    )
    config = SimpleNamespace(
        is_chunked_prefill_supported=True,
        is_multimodal_model=False,
        is_attention_free=False,
        max_model_len=40_000,
        get_hidden_size=lambda: 4096,
    )
    serving._fill_in_for_pooling(arguments, ModelSettings(name="wide", model="it"), config)
    assert arguments.max_num_batched_tokens == tokens
