"""The packed path on each family of models, against `transformers`. Each test starts an engine."""

import asyncio
import json

import numpy as np
import psutil
import pytest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_worker.engine.interface import EngineDead
from tests.vllm import tiny_models
from tests.vllm.conftest import RANK
from tests.vllm.in_process import (
    TEXTS,
    assert_paths_agree,
    assert_scores_agree,
    embed,
    hidden_states,
    no_ordinary_requests,
    pool,
    started,
    unit,
)

pytestmark = pytest.mark.vllm

LONG = "A stokehold is the room where a ship's boilers are kept fed, day and night. " * 12
PAIRS = {"query": "what do bees make", "documents": TEXTS}


def logits_of(model, *texts):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForSequenceClassification.from_pretrained(model)
    with torch.inference_mode():
        rows = [
            network(**tokenizer(*sides, return_tensors="pt")).logits[0] for sides in zip(*texts, strict=True)
        ]
    return torch.stack(rows)


def save_first_layer(model, folder):
    from transformers import AutoModel, AutoTokenizer

    AutoModel.from_pretrained(model, num_hidden_layers=1, add_pooling_layer=False).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def add_projector(folder, pooling):
    """Sentence-transformers' files for this pooling, then a dense layer with tanh. Returns that layer."""
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    weight, bias = (random.normal(0, 0.05, shape).astype(np.float32) for shape in [(64, 768), 64])
    configs = {
        "Pooling": {"word_embedding_dimension": 768, f"pooling_mode_{pooling}": True},
        "Dense": {"in_features": 768, "out_features": 64, "activation_function": "torch.nn.modules.Tanh"},
    }
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "Dense" / "model.safetensors")
    modules = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in configs]
    (folder / "modules.json").write_text(json.dumps(modules))
    return lambda pooled: np.tanh(pooled @ weight.T + bias)


@pytest.mark.slow
async def test_roberta_with_cls_pooling_matches_transformers_until_its_engine_dies(tmp_path):
    save_first_layer("FacebookAI/roberta-base", tmp_path)
    texts = [*TEXTS, " word" * 510]  # the last reaches the model's last position
    expected = np.array([states[0] for states in hidden_states(tmp_path, texts)])
    others = set(psutil.Process().children())
    async with started(tmp_path, pooler_config={"pooling_type": "CLS", "use_activation": False}) as engine:
        with no_ordinary_requests(engine):
            np.testing.assert_allclose((await embed(engine, texts)).vectors, expected, atol=1e-4)
        await assert_paths_agree(engine, texts, truncate_prompt_tokens=5, normalize=True)
        await assert_paths_agree(engine, [" word" * 511], truncate_prompt_tokens=-1)

        (core,) = (child for child in set(psutil.Process().children()) - others if "Engine" in child.name())
        core.suspend()
        waiting = asyncio.create_task(embed(engine, "hi"))
        await asyncio.sleep(0)
        core.kill()
        with pytest.raises(EngineDead):
            await waiting


@pytest.mark.slow
async def test_xlm_r_with_last_token_pooling_and_a_projector_matches_transformers(tmp_path):
    save_first_layer("FacebookAI/xlm-roberta-base", tmp_path)
    last_states = np.array([states[-1] for states in hidden_states(tmp_path, TEXTS)])
    expected = add_projector(tmp_path, "lasttoken")(last_states)
    normalizing = {"use_activation": True}
    async with started(tmp_path, hf_overrides={"is_matryoshka": True}, pooler_config=normalizing) as engine:
        with no_ordinary_requests(engine):
            whole, short = await asyncio.gather(embed(engine, TEXTS), embed(engine, TEXTS, dimensions=16))
        np.testing.assert_allclose(whole.vectors, unit(expected), atol=1e-4)
        np.testing.assert_allclose(short.vectors, unit(expected[:, :16]), atol=1e-4)
        await assert_paths_agree(engine, TEXTS, truncate_prompt_tokens=5, dimensions=8, normalize=False)


@pytest.mark.slow
async def test_modernbert_matches_transformers_past_its_window(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    AutoModel.from_pretrained("answerdotai/ModernBERT-base").save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained("answerdotai/ModernBERT-base").save_pretrained(tmp_path)
    texts = [*TEXTS[:3], LONG]
    states = hidden_states(tmp_path, texts)
    assert len(states[-1]) > 128
    async with started(tmp_path, max_model_len=512, pooler_config={"pooling_type": "MEAN"}) as engine:
        with no_ordinary_requests(engine):
            vectors = (await embed(engine, texts)).vectors
    np.testing.assert_allclose(vectors, unit(np.array([rows.mean(0) for rows in states])), atol=1e-4)


async def test_gemma_matches_transformers_past_its_window_and_with_its_own_prompts(tmp_path):
    tiny_models.gemma_embedder(tmp_path, window=32)
    texts = [*TEXTS, *(f"task: search | query: {text}" for text in TEXTS)]
    expected = unit(np.array([states.mean(0) for states in hidden_states(tmp_path, texts)]))
    async with started(tmp_path) as engine:
        assert engine._pooler.packed.facts.window < len(TEXTS[3])
        plain = await assert_paths_agree(engine, TEXTS)
        prompted = await assert_paths_agree(engine, TEXTS, prompt_name="query")
        with pytest.raises(InvalidRequest, match=r"'passage'.*this model has: query, document"):
            await embed(engine, TEXTS, prompt_name="passage")
        with pytest.raises(InvalidRequest, match="not token ids"):
            await embed(engine, [5, 6], prompt_name="query")
    np.testing.assert_allclose(np.concatenate([plain.vectors, prompted.vectors]), expected, atol=1e-4)
    assert np.linalg.norm(plain.vectors - prompted.vectors, axis=1).min() > 0.01


@pytest.mark.slow
async def test_qwen3_which_is_causal_matches_transformers_and_runs_a_shared_prompt_once(tmp_path):
    tiny_models.qwen3(tmp_path)
    prompted = [TEXTS[3] + text for text in TEXTS[:3] * 4]
    expected = unit(np.array([states[-1] for states in hidden_states(tmp_path, TEXTS + prompted)]))
    async with started(tmp_path, runner="pooling") as engine:
        plain, batcher = await assert_paths_agree(engine, TEXTS), engine._pooler.packed.batcher
        before = batcher.tokens
        shared = await assert_paths_agree(engine, prompted)  # more than one pass could take, if not shared
        assert batcher.tokens - before < sum(shared.prompt_tokens) / 4
    np.testing.assert_allclose(np.concatenate([plain.vectors, shared.vectors]), expected, atol=1e-4)


@pytest.mark.slow
async def test_a_causal_model_ends_an_input_of_its_full_length_that_takes_several_steps(tmp_path):
    tiny_models.qwen3(tmp_path)
    [states] = hidden_states(tmp_path, [LONG])
    limits = {"max_model_len": len(states), "max_num_batched_tokens": len(states) // 2}
    async with started(tmp_path, runner="pooling", **limits) as engine:
        answer = await asyncio.wait_for(embed(engine, LONG), 30)
    np.testing.assert_allclose(answer.vectors, unit(states[-1:]), atol=1e-4)


@pytest.mark.slow
async def test_a_qwen3_reranker_writes_pairs_into_its_template(tmp_path):
    tiny_models.qwen3(tmp_path, labels=1)
    template = "Query: {{ messages[0]['content'] }}\nDocument: {{ messages[1]['content'] }}\nRelevant?"
    written = [f"Query: {PAIRS['query']}\nDocument: {text}\nRelevant?" for text in TEXTS]
    expected = logits_of(tmp_path, written).sigmoid()[:, 0].tolist()
    async with started(tmp_path, chat_template=template) as engine:
        assert (await assert_scores_agree(engine, PAIRS)).data == pytest.approx(expected, abs=1e-4)
        batcher, many = engine._pooler.packed.batcher, {"query": TEXTS[3], "documents": TEXTS[:3] * 2}
        before, shared = batcher.tokens, await assert_scores_agree(engine, many)
        assert batcher.tokens - before < sum(shared.prompt_tokens) / 2
        long = {"query": "bees", "documents": [LONG]}
        cut = await pool(
            engine, long, truncate_prompt_tokens=len(kept := "Query: bees\nDocument: A stoke\nRelevant?") + 1
        )
    assert cut.data == pytest.approx(logits_of(tmp_path, [kept]).sigmoid()[:, 0].tolist(), abs=1e-4)


@pytest.mark.slow
async def test_a_cross_encoder_matches_transformers_and_vllms_handler_with_every_parameter():
    logits = logits_of(RANK, [PAIRS["query"]] * len(TEXTS), TEXTS)[:, 0]
    awkward = [*TEXTS[:3], "word " * 600, "a [SEP] b"]
    async with started(RANK, hf_overrides={"problem_type": "multi_label_classification"}) as engine:
        raw = await assert_scores_agree(engine, PAIRS, use_activation=False)
        assert raw.data == pytest.approx(logits.tolist(), abs=1e-3)
        activated = await assert_scores_agree(engine, PAIRS)
        assert activated.data == pytest.approx(logits.sigmoid().tolist(), rel=1e-3)
        for params in [
            {},
            {"truncate_prompt_tokens": -1},
            {"truncate_prompt_tokens": 9999},
            {"truncate_prompt_tokens": 9},
            {"truncate_prompt_tokens": 12, "truncation_side": "right"},
        ]:
            for queries in (PAIRS["query"], awkward[::-1]):
                pairs = {"queries": queries, "documents": awkward}
                await assert_scores_agree(engine, pairs, use_activation=False, **params)

        before = engine._pooler.packed.batcher.batches
        short = {"query": "a", "documents": ["b", "c"]}
        await asyncio.gather(pool(engine, short), pool(engine, short, task="rerank"), pool(engine, "d"))
        assert engine._pooler.packed.batcher.batches == before + 1


@pytest.mark.slow
async def test_a_classifier_matches_transformers():
    model = "cross-encoder/nli-MiniLM2-L6-H768"  # RoBERTa, which tells whether one sentence implies another
    texts = [f"A man eats a pizza.</s></s>{claim}" for claim in ("A man eats food.", "The man is asleep.")]
    expected = logits_of(model, texts)
    async with started(model, hf_overrides={"problem_type": "single_label_classification"}) as engine:
        with no_ordinary_requests(engine):
            classified, raw = await pool(engine, texts), await pool(engine, texts, use_activation=False)
    assert [item["label"] for item in classified.data] == ["entailment", "contradiction"]
    np.testing.assert_allclose([item["probs"] for item in classified.data], expected.softmax(1), atol=1e-4)
    np.testing.assert_allclose([item["probs"] for item in raw.data], expected, atol=1e-3)
