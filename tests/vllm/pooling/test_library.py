"""The sentence-transformers back end, against the library's own calls."""

import asyncio
import contextlib
import json

import httpx
import numpy as np
import pytest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_worker.engine.interface import StartFailure
from tests.vllm import saved_models, tiny_models
from tests.vllm.conftest import MINI, PATIENCE
from tests.vllm.in_process import TEXTS, assert_same_scores, assert_same_vectors, embed, pool, started
from tests.vllm.saved_models import PROMPTS, saved

pytestmark = pytest.mark.vllm

LIBRARY = {"packed": False, "backend": "sentence-transformers"}


@contextlib.asynccontextmanager
async def chosen_since(reason, folder):
    async with started(folder, packed=False) as engine:
        assert reason in engine.info.backend_reason
        yield engine


async def assert_searches_as(library, engine):
    assert_same_vectors((await embed(engine, TEXTS)).vectors, library.encode(TEXTS))
    queries = await embed(engine, TEXTS, input_type="search_query", truncate_prompt_tokens=-1)
    assert_same_vectors(queries.vectors, library.encode_query(TEXTS))
    scores = library.similarity(library.encode_query(TEXTS[0]), library.encode_document(TEXTS))[0]
    assert_same_scores((await pool(engine, {"query": TEXTS[0], "documents": TEXTS})).data, scores)


async def test_a_prompt_can_be_left_out_of_the_pooling(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = saved_models.embedder(
        tmp_path, include_prompt=False, prompts=PROMPTS, default_prompt_name="topic"
    )
    async with chosen_since("leaves its prompt out", folder) as engine:
        await assert_searches_as(SentenceTransformer(folder), engine)


async def test_embedders_that_do_not_begin_with_a_transformer(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import (
        Pooling,
        Router,
        StaticEmbedding,
        WordEmbeddings,
    )
    from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer

    mini = SentenceTransformer(MINI)
    static = StaticEmbedding(mini.tokenizer, embedding_dim=384)
    words = sorted({"a", *" ".join(TEXTS).split()})
    vectors = np.random.default_rng(0).normal(size=(len(words), 8)).astype(np.float32)
    glove = WordEmbeddings(WhitespaceTokenizer(words, stop_words=[]), vectors)
    models = {
        "WordEmbeddings": SentenceTransformer(modules=[glove, Pooling(8)]),
        "StaticEmbedding": SentenceTransformer(modules=[static]),
        "Router": SentenceTransformer(
            modules=[Router.for_query_document([static], [mini[0], mini[1]]), mini[2]]
        ),
    }
    for module, library in models.items():
        async with chosen_since(module, saved(library, tmp_path / module)) as engine:
            await assert_searches_as(library, engine)


async def test_a_sparse_encoder_gives_a_weight_for_each_word(tmp_path):
    from sentence_transformers import SparseEncoder
    from transformers import AutoConfig, AutoTokenizer, BertForMaskedLM

    BertForMaskedLM(AutoConfig.from_pretrained(MINI, num_hidden_layers=1)).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MINI).save_pretrained(tmp_path)
    library = SparseEncoder(str(tmp_path))
    async with chosen_since("SpladePooling", saved(library, tmp_path)) as engine:
        assert_same_vectors((await embed(engine, TEXTS)).vectors, library.encode(TEXTS).to_dense())


async def test_a_language_model_reranks_through_its_chat_template_which_outlasts_a_cut(tmp_path):
    from sentence_transformers import CrossEncoder

    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens(["yes", "no"])  # which the library looks for, though the model has no rows for them
    tiny_models.qwen3(tmp_path)
    tokenizer.pad_token = "</s>"
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}Relevant?"
    )
    tokenizer.save_pretrained(tmp_path)
    library = CrossEncoder(str(tmp_path), max_length=100)
    library[1].true_token_id, library[1].false_token_id = 10, 20
    async with chosen_since("LogitScore", saved(library, tmp_path)) as engine:
        found = await pool(engine, {"query": "bees", "documents": TEXTS}, truncate_prompt_tokens=-1)
    assert_same_scores(found.data, library.predict([("bees", text) for text in TEXTS]))
    assert found.truncated == [3]
    assert np.ptp(found.data) > 0.01


async def test_each_parameter_means_what_it_does_on_vllm(mini):
    inputs = [*TEXTS, "word " * 300, [101, 7592, 2088, 102]]
    async with started(MINI, **LIBRARY) as engine:
        for params in [
            {"truncate_prompt_tokens": -1, "normalize": False},
            {"truncate_prompt_tokens": 1},
            {"truncate_prompt_tokens": 3, "dimensions": 32},
            {"truncate_prompt_tokens": 6, "truncation_side": "left"},
            {"truncate_prompt_tokens": 6, "add_special_tokens": False},
        ]:
            ours, theirs = await embed(engine, inputs, **params), mini.embed(inputs, params)
            assert_same_vectors(ours.vectors, theirs.vectors)
            assert (sum(ours.prompt_tokens), ours.truncated) == (theirs.usage.prompt_tokens, theirs.truncated)
        tokens = await pool(engine, TEXTS[:2], task="token_embed")
        assert [len(rows) for rows in tokens.data] == tokens.prompt_tokens == [6, 3]


async def test_bad_inputs_fail_alone_and_what_cannot_be_honoured_is_refused():
    async with started(MINI, **LIBRARY, max_model_len=100) as engine:
        found = await embed(engine, ["hi", "word " * 200, [30522], "a" * 1_000_001, "bye"])
        assert_same_vectors(found.vectors[[0, 4]], (await embed(engine, ["hi", "bye"])).vectors)
        assert found.errors.keys() == {1, 2, 3}
        assert "202 tokens, over the model's limit of 100" in found.errors[1]
        assert "token id 30522" in found.errors[2]
        assert (await embed(engine, [[30522]])).errors.keys() == {0}
        with pytest.raises(InvalidRequest, match="no lora or extra"):
            await embed(engine, "hi", lora="x")


async def test_a_text_that_names_a_picture_stays_text_for_a_model_that_takes_pictures(site, tmp_path):
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(str(tiny_models.vision_model(tmp_path)))
    library.tokenizer.pad_token = "</s>"
    assert "image" in library.modalities
    (picture := site.unlisted / "secret.png").write_bytes(b"not a picture")
    texts = [f"{site.origin}/listed-not/secret.png", str(picture)]
    async with started(saved(library, tmp_path), packed=False) as engine:
        found = await embed(engine, texts)
    assert not found.errors
    assert all(tokens > len(text) for tokens, text in zip(found.prompt_tokens, texts, strict=True))
    assert "/listed-not/secret.png" not in site.requested


@pytest.mark.slow
def test_entities_reach_a_job_a_run_and_http(warm, gateway_url, tmp_path):
    text, found = "Ada lives in London.", [("PER", "Ada", 0, 3), ("LOC", "London", 13, 19)]
    with warm("names", model="dslim/bert-base-NER", backend="sentence-transformers") as names:
        result = names.pool(text)
        names.client.run([text, "none"], tmp_path / "out.jsonl", model="names", task="pool")
        reply = httpx.post(f"{gateway_url}/pooling", json={"model": "names", "input": text}, timeout=PATIENCE)
    [item], (row, empty) = (
        reply.json()["data"],
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()),
    )
    for entities in (result.entities[0], item["entities"], row["entities"]):
        assert [(one["label"], one["text"], one["start"], one["end"]) for one in entities] == found
    assert np.shape(result.data[0]) == np.shape(item["data"]) == np.shape(row["data"]) == (7, 9)
    assert empty["entities"] == []


async def test_an_urgent_text_overtakes_bulk_work():
    async with started(MINI, **LIBRARY) as engine:
        bulk = asyncio.create_task(embed(engine, TEXTS[3:] * 2000, priority=9))
        while not engine._batcher.batches:
            await asyncio.sleep(0.01)
        await embed(engine, "hi")
        assert not bulk.done()
        bulk.cancel()


def test_a_worker_says_why_and_a_bulk_run_shares_its_tasks(library_rank, rank, tmp_path):
    assert library_rank.worker().engine.backend_reason == "its `backend` says so"
    assert "library-rank runs on sentence-transformers, as its `backend`" in library_rank.supervisor.log()
    rows = [{"query": "what do bees make", "documents": text} for text in [*TEXTS, "word " * 600]]
    summary = rank.client.run(rows, tmp_path / "out.jsonl", model=library_rank.name, task="score")
    *scored, long = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert_same_scores([row["score"] for row in scored], rank.pool(rows[0] | {"documents": TEXTS}).data)
    assert summary.failed == 1 and "over the model's limit of 512" in long["error"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["NovelModel"], "model_type": "novel"}, "no code for NovelModel.*`novel`"),
        pytest.param(
            {"architectures": ["DistilBertForQuestionAnswering"], "model_type": "distilbert"},
            "no code for DistilBertForQuestionAnswering. It is not a model that embeds",
            marks=pytest.mark.slow,
        ),
    ],
)
async def test_a_model_that_neither_can_run_is_refused_in_plain_words(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        StartFailure, match=f"^neither vLLM nor sentence-transformers can run .*{cause}"
    ) as failure:
        async with started(tmp_path):
            pass
    assert failure.value.fatal
