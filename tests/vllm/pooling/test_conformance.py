"""Each kind of embedder, reranker and classifier, against its own library on the same weights, in float32."""

import contextlib
from multiprocessing import forkserver

import numpy as np
import pytest

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.source import locate
from tests.vllm import forked_engines, saved_models
from tests.vllm.conftest import MINI, RANK
from tests.vllm.in_process import (
    assert_same_scores,
    assert_same_vectors,
    embed,
    no_ordinary_requests,
    pool,
    started,
    vllms_own_ways,
)
from tests.vllm.saved_models import PROMPTS

pytestmark = pytest.mark.vllm
slow = pytest.mark.slow

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "I hated every minute of it.",
    "x",
    "  Größe, café and naïveté;\r\n\t Привет, 世界 🐝 ",
    "The stokers kept the boilers fed, day and night. " * 70,  # longer than most of these models take
]
PAIRS = {"query": QUERY, "documents": TEXTS}
FIT = {"truncate_prompt_tokens": -1}  # which the libraries do unasked


@pytest.fixture(scope="module", autouse=True)
def engines_are_forked():
    """Each engine's process then starts with vLLM imported, which is most of a small model's start."""
    from vllm.v1.engine import utils

    forkserver.set_forkserver_preload(["vllm.v1.engine.core"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKEHOLD_EARLY_IMPORT", "0")
        patch.setattr(utils, "get_mp_context", forked_engines.Context)
        yield
    forkserver._forkserver._stop()


@contextlib.asynccontextmanager
async def running(model, path, is_corrected=False):
    """The engine that default settings give, which must be on this path."""
    async with started(model, packed=path == "packed") as engine:
        assert bool(engine.info.backend_reason) == (path == "library")
        files = locate(ModelSettings(name="files", model=model)).revision
        assert (engine.info.revision != files) == (is_corrected or path == "library")
        with no_ordinary_requests(engine) if path == "packed" else contextlib.nullcontext():
            yield engine


async def assert_embeds_as_its_library(engine, model):
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(model, device="cpu")
    assert_same_vectors((await embed(engine, TEXTS, **FIT)).vectors, library.encode(TEXTS))
    assert engine.info.max_model_len == library.max_seq_length
    similarity = library.similarity(library.encode_query(QUERY), library.encode_document(TEXTS))
    assert_same_scores((await pool(engine, PAIRS, **FIT)).data, similarity[0])
    return library


def test_minilm_as_published(mini):
    from sentence_transformers import SentenceTransformer

    assert_same_vectors(mini.embed(TEXTS, FIT).vectors, SentenceTransformer(MINI, device="cpu").encode(TEXTS))


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="plain"),
        pytest.param({"after": ["Dense", "Normalize"]}, id="dense"),
        pytest.param({"pooling": "max"}, id="max"),
        pytest.param(
            {"pooling": ["cls", "weightedmean"], "after": ["Normalize", "Dense", "LayerNorm"]}
            | {"truncate_dim": 100, "similarity_fn_name": "euclidean"},
            id="all else",
            marks=slow,
        ),
    ],
)
async def test_minilm_saved_again(changes, tmp_path):
    folder = saved_models.embedder(tmp_path, **changes)
    async with running(folder, "packed", is_corrected=True) as engine:
        library = await assert_embeds_as_its_library(engine, folder)
        assert engine.info.dimensions == library.get_embedding_dimension()


@slow
async def test_an_encoder_with_no_modules_gives_the_mean_of_its_tokens(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    for kind in (AutoModel, AutoTokenizer):
        kind.from_pretrained(MINI).save_pretrained(tmp_path)
    async with running(str(tmp_path), "packed", is_corrected=True) as engine:
        await assert_embeds_as_its_library(engine, str(tmp_path))


async def test_minilm_saved_again_with_prompts(tmp_path):
    folder = saved_models.embedder(tmp_path, prompts=PROMPTS, default_prompt_name="topic")
    async with running(folder, "packed", is_corrected=True) as engine:
        library = await assert_embeds_as_its_library(engine, folder)
        for ours, theirs in [
            ({"prompt_name": "query"}, {"prompt_name": "query"}),
            ({"input_type": "search_document"}, {"prompt_name": "document"}),
            ({"input_type": "clustering"}, {}),
            ({"prompt_name": ""}, {"prompt": ""}),
        ]:
            assert_same_vectors(
                (await embed(engine, TEXTS[:2], **ours)).vectors, library.encode(TEXTS[:2], **theirs)
            )
        assert_same_vectors((await pool(engine, TEXTS[:2])).data, library.encode(TEXTS[:2]))
        assert (await engine.tokenizing(None)).prefix == PROMPTS["topic"]

        cut = await embed(
            engine,
            "one two three four",
            prompt_name="query",
            truncate_prompt_tokens=6,
            truncation_side="left",
        )
        assert_same_vectors(cut.vectors, library.encode(["three four"], prompt_name="query"))
        assert cut.truncated == [0]


@slow
@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("intfloat/e5-small-v2", "packed"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "packed"),
        ("sentence-transformers/all-mpnet-base-v2", "library"),
    ],
)
async def test_a_published_embedder(model, path):
    async with running(model, path) as engine:
        await assert_embeds_as_its_library(engine, model)


def predicted(model, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(model, device="cpu").predict([(QUERY, text) for text in TEXTS], **options)


def test_the_cross_encoder_as_published(rank):
    assert_same_scores(rank.pool(PAIRS, FIT).data, predicted(RANK))
    assert "-" not in rank.worker().engine.revision


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="plain"),
        pytest.param(
            {"prompts": PROMPTS, "default_prompt_name": "query", "max_length": 64}, id="prompt", marks=slow
        ),
    ],
)
async def test_the_cross_encoder_saved_again(changes, tmp_path):
    folder = saved_models.reranker(tmp_path, **changes)
    async with running(folder, "packed", is_corrected=True) as engine:
        scores = (await pool(engine, PAIRS, **FIT)).data
    assert_same_scores(scores, predicted(folder))
    assert scores[0] > 1 and scores[1] < -1  # logits, as the folder asks


@pytest.mark.parametrize(
    ("model", "path", "takes_pairs"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "library", False),
        pytest.param("facebook/bart-large-mnli", "library", True, marks=slow),
        pytest.param("cross-encoder/nli-MiniLM2-L6-H768", "packed", True, marks=slow),
    ],
)
async def test_a_classifier(model, path, takes_pairs):
    from transformers import pipeline

    library, texts = pipeline("text-classification", model, device="cpu"), [*TEXTS[:4], "a </s> b"]
    cases = [(texts, texts)]
    if takes_pairs:
        claims = ["Berlin is a large city.", "Nobody lives in Berlin."]
        pairs = [{"text": TEXTS[0], "text_pair": claim} for claim in claims]
        cases.append(({"query": TEXTS[0], "documents": claims}, pairs))
    async with running(model, path) as engine:
        for ours, theirs in cases:
            found = (await pool(engine, ours, task="classify")).data
            for item, ranked in zip(found, library(theirs, top_k=None), strict=True):
                assert item["label"] == ranked[0]["label"]
                assert_same_scores(sorted(item["probs"], reverse=True), [one["score"] for one in ranked])


@slow
@pytest.mark.parametrize("backend", ["vllm", "sentence-transformers"])
async def test_a_token_classifier_gives_its_matrix_and_its_entities(backend):
    from transformers import pipeline

    model = "dslim/bert-base-NER"
    library = pipeline("token-classification", model, device="cpu", aggregation_strategy="simple")
    texts = [
        "Wolfgang Zürcher met Angela Merkel of Siemens AG in São Paulo.",
        "no names",
        "Paris " + TEXTS[4],
    ]
    async with started(model, packed=False, backend=backend) as engine:
        found, raw = await pool(engine, texts, **FIT), await pool(engine, texts, use_activation=False, **FIT)
        end = await pool(
            engine, "Anna left. Tom stayed in Rome", truncate_prompt_tokens=6, truncation_side="left"
        )
        assert (await pool(engine, [101, 5, 102])).entities == [None]
    for index, text in enumerate(texts):
        expected = [
            {"label": one["entity_group"], "text": text[one["start"] : one["end"]]}
            | {"start": one["start"], "end": one["end"], "score": pytest.approx(one["score"], abs=1e-3)}
            for one in library(text)
        ]
        assert found.entities[index] == raw.entities[index] == expected
        logits = (
            library.model(**library.tokenizer(text, truncation=True, return_tensors="pt")).logits[0].detach()
        )
        np.testing.assert_allclose(found.data[index], logits.softmax(-1), atol=1e-3)
    assert len(found.entities[0]) >= 4
    assert [(one["text"], one["label"]) for one in end.entities[0]] == [("Tom", "PER"), ("Rome", "LOC")]


@slow
async def test_a_reranker_stays_packed_where_vllm_gives_token_types_as_a_range(monkeypatch):
    """As 0.36 does. The engine's process is of the installed release, and gets that release's own form."""
    from vllm.entrypoints.pooling.scoring import io_processor, utils
    from vllm.v1.engine.async_llm import AsyncLLM

    from stokehold_worker.engine.vllm.pooling import pool_call

    def encode(self, prompt, pooling, *args, **options):
        if types := (pooling.extra_kwargs or {}).get("compressed_token_type_ids"):
            start, end = types
            pooling = pooling.clone()
            own = utils.compress_token_type_ids([0] * start + [1] * (end - start))
            pooling.extra_kwargs = {"compressed_token_type_ids": own}
        return installed(self, prompt, pooling, *args, **options)

    installed = AsyncLLM.encode
    monkeypatch.setattr(AsyncLLM, "encode", encode)
    for module in (io_processor, pool_call):
        monkeypatch.setattr(module, "compress_token_type_ids", lambda types: (types.count(0), len(types)))
    async with started(RANK) as engine:
        for way in (no_ordinary_requests(engine), vllms_own_ways(engine, tokenising=False)):
            with way:
                assert_same_scores((await pool(engine, PAIRS, **FIT)).data, predicted(RANK))


@slow
async def test_a_reranker_whose_pairs_only_vllm_can_read_is_not_said_to_be_packed(monkeypatch, caplog):
    from stokehold_worker.engine.vllm.pooling import pairs

    caplog.set_level("INFO")
    monkeypatch.setattr(pairs, "token_types", lambda length, boundary: "a later release's form")
    async with started(RANK, packed=False) as engine:
        assert_same_scores((await pool(engine, PAIRS, **FIT)).data, predicted(RANK))
    assert "test runs on the ordinary path" in caplog.text
    assert "runs on the packed path" not in caplog.text
