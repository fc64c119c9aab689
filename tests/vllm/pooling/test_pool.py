"""Embed and pool jobs through the client, Redis and a worker, against `transformers` on the same weights."""

import base64
import json

import numpy as np
import pytest

from stokehold import InvalidRequest
from stokehold_cli.inputs import pool_input
from tests.support import plain_app
from tests.vllm.conftest import MINI, PATIENCE, RANK

pytestmark = pytest.mark.vllm

TEXTS = ["cat", "Bees make honey.", "A stokehold is the room where a ship's boilers are kept fed."]
QUERY, DOCUMENTS = "what do bees make", ["Trains run on rails.", "Bees make honey."]
PAIRS = {"query": QUERY, "documents": DOCUMENTS}
LONG = "word " * 2000


@pytest.fixture(scope="module")
def states():
    """A text's hidden states, one row for each token."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, network = AutoTokenizer.from_pretrained(MINI), AutoModel.from_pretrained(MINI)

    def states(text, max_length=256):
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=max_length)
        return network(**tokens)[0][0].detach().numpy()

    return states


@pytest.fixture(scope="module")
def logits():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(RANK)
    network = AutoModelForSequenceClassification.from_pretrained(RANK)
    return lambda *texts, **cut: network(**tokenizer(*texts, return_tensors="pt", **cut)).logits.item()


@pytest.fixture(params=["embed", "pool"])
def vectors(request, mini):
    """From an embed job, or from a pool job with the task "embed"."""
    if request.param == "embed":
        return lambda *args, **params: mini.embed(*args, **params).vectors
    return lambda *args, **params: np.array(mini.pool(*args, task="embed", **params).data)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


def test_embeddings_match_transformers(vectors, states):
    expected = unit(np.array([states(text).mean(0) for text in TEXTS]))
    for defaults in (None, {}):
        assert_close(vectors(TEXTS, defaults), expected)
    assert_close(vectors([101, 4937, 102]), expected[:1])


@pytest.mark.parametrize("spelling", ["normalize", "use_activation"])
def test_normalisation_can_be_switched_off(vectors, states, spelling):
    raw = vectors("cat", {spelling: False})
    assert_close(raw[0], states("cat").mean(0))
    assert np.linalg.norm(raw) > 2
    assert np.linalg.norm(vectors("cat", {spelling: True})) == pytest.approx(1, abs=1e-4)


def test_dimensions_shorten_a_vector_before_it_is_normalised(vectors, states):
    assert_close(vectors("cat", dimensions=32)[0], unit(states("cat").mean(0)[:32]))
    with pytest.raises(InvalidRequest, match="384"):
        vectors("cat", dimensions=385)


def test_an_over_long_text_is_cut_on_request_and_else_refused_with_its_length(vectors, states):
    eight, most = vectors(LONG, truncate_prompt_tokens=8)[0], vectors(LONG, truncate_prompt_tokens=-1)[0]
    assert_close(eight, unit(states(LONG, 8).mean(0)))
    assert_close(most, unit(states(LONG, 256).mean(0)))
    assert eight @ most < 0.99
    with pytest.raises(InvalidRequest, match=r"\[1\].*2002 tokens, over the model's limit of 256"):
        vectors(["cat", LONG])


@pytest.mark.parametrize(
    ("input", "cause"),
    [
        (["cat", "", "dog"], r"input\[1\]"),
        ([], r"input\[0\]"),
        ([[]], r"input\[0\]"),
        (["cat", [101, 30522]], r"\[1\].*token id 30522"),
        ("word " * 300_000, "1500000 characters"),
    ],
    ids=["empty text", "no texts", "no ids", "foreign id", "a whole book"],
)
def test_a_bad_text_is_named_and_the_engine_lives(vectors, mini, input, cause):
    with pytest.raises(InvalidRequest, match=cause):
        vectors(input)
    assert vectors("cat").shape == (1, 384)
    assert mini.worker().restarts == 0


def test_more_texts_than_a_batch_keep_their_order(vectors):
    texts = [f"number {n}" for n in range(150)]
    assert_close(vectors(texts)[[0, 77, 149]], vectors([texts[0], texts[77], texts[149]]))


def test_base64_is_the_floats_in_little_endian(mini):
    def stored(format):
        arguments = {"input": ["cat"], "params": {"encoding_format": format}}
        with plain_app(mini.redis_url) as app:
            return app.send_task("stokehold.embed", kwargs=arguments, queue="stokehold.mini").get(PATIENCE)

    decoded = np.frombuffer(base64.b64decode(stored("base64")["vectors"]["base64"]), "<f4")
    np.testing.assert_array_equal(decoded, np.float32(stored("float")["vectors"][0]))
    assert mini.embed("cat").vectors.dtype == np.float32
    with pytest.raises(InvalidRequest, match="encoding_format"):
        mini.embed("cat", encoding_format="hex")


def test_token_embeddings_match_transformers(mini, states):
    if "token_embed" not in tasks_of(mini):
        pytest.skip("this vLLM serves only the model's own task")
    rows = mini.pool(TEXTS, task="token_embed", use_activation=False).data
    for ours, text in zip(rows, TEXTS, strict=True):
        assert_close(ours, states(text))


def tasks_of(model):
    with pytest.raises(InvalidRequest, match="cannot run the task 'plugin'; its tasks are") as refusal:
        model.pool({}, task="plugin")
    return str(refusal.value).rpartition(": ")[2].split(", ")


def test_with_no_task_a_model_runs_its_own(mini, rank, logits):
    assert mini.pool("cat").task == "embed"
    classified = rank.pool("cat")
    assert classified.task == "classify"
    assert classified.data == [{"label": "LABEL_0", "probs": [pytest.approx(logits("cat"), abs=1e-3)]}]


@pytest.mark.parametrize("spelling", ["query", "queries", "text_1"])
@pytest.mark.parametrize("use_activation", [None, False])
def test_scores_match_transformers(rank, logits, spelling, use_activation):
    expected = [pytest.approx(logits(QUERY, document), abs=1e-3) for document in DOCUMENTS]
    pairs = {spelling: QUERY, "documents": DOCUMENTS}
    assert rank.pool(pairs, use_activation=use_activation).data == expected
    ranked = rank.pool(pairs, task="rerank", use_activation=use_activation).data
    assert ranked == [{"index": 1, "score": expected[1]}, {"index": 0, "score": expected[0]}]


@pytest.mark.slow
def test_a_cross_encoders_activation_is_applied_once_and_only_on_request(warm, logits):
    sigmoid = {"problem_type": "multi_label_classification"}
    with warm("sigmoid", model=RANK, engine={"max_num_seqs": 4, "hf_overrides": sigmoid}) as model:
        raw = np.array([logits(QUERY, document) for document in DOCUMENTS])
        np.testing.assert_allclose(model.pool(PAIRS).data, 1 / (1 + np.exp(-raw)), rtol=1e-3)
        np.testing.assert_allclose(model.pool(PAIRS, use_activation=False).data, raw, rtol=1e-3)


def test_rerank_keeps_the_best_and_cuts_pairs_on_request(rank, logits):
    assert [item["index"] for item in rank.pool(PAIRS, task="rerank", top_n=1).data] == [1]
    long = {"query": QUERY, "documents": [LONG]}
    cut = rank.pool(long, truncate_prompt_tokens=16)
    assert cut.usage.prompt_tokens == 16
    assert cut.data == [pytest.approx(logits(QUERY, LONG, truncation=True, max_length=16), abs=1e-3)]
    with pytest.raises(InvalidRequest, match=r"documents\[1\].*2007 tokens.* 512 .*truncate_prompt_tokens"):
        rank.pool({"query": QUERY, "documents": ["short", LONG]}, task="rerank")


def test_a_bulk_runs_pairs_share_tasks_and_fail_alone(rank, logits, tmp_path):
    documents = [*DOCUMENTS, LONG, DOCUMENTS, *DOCUMENTS * 20]
    rows = [{"query": QUERY, "documents": document} for document in documents]
    summary = rank.client.run(rows, tmp_path / "scores.jsonl", model=rank.name, task="score")
    first, second, long, both, *rest = map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())
    expected = [pytest.approx(logits(QUERY, document), abs=1e-3) for document in DOCUMENTS]
    assert [first["data"], second["data"]] == expected and both["data"] == expected
    assert [row["data"] for row in rest] == expected * 20
    assert first["prompt_tokens"] + second["prompt_tokens"] == both["prompt_tokens"]
    assert "2007 tokens" in long["error"]
    assert (summary.ok, summary.failed) == (43, 1)
    assert "rank runs on the packed path" in rank.supervisor.log()


def test_a_model_with_no_prompts_refuses_a_prompt_name(mini):
    with pytest.raises(InvalidRequest, match=r"prompt_name 'query'.*this model has: none"):
        mini.embed("cat", prompt_name="query")


def test_two_queries_against_three_documents_are_refused(rank):
    with pytest.raises(InvalidRequest, match="2 queries cannot be paired with 3"):
        rank.pool({"queries": ["a", "b"], "documents": ["c", "d", "e"]})


def test_an_embedding_model_scores_by_cosine(mini):
    query, *documents = mini.embed([QUERY, *DOCUMENTS]).vectors
    assert_close(mini.pool(PAIRS).data, np.array(documents) @ query)


def test_the_wrong_kind_of_job_is_told_what_the_model_does(mini, rank):
    with pytest.raises(InvalidRequest, match="embed"):
        mini.generate("cat")
    with pytest.raises(InvalidRequest, match="pool"):
        rank.embed("cat")
    assert {"classify", "score", "rerank"} <= set(tasks_of(rank))


def test_a_query_with_a_task_that_the_model_lacks_is_told_of_the_task(mini):
    with pytest.raises(InvalidRequest, match="cannot run the task 'classify'; its tasks are: embed"):
        mini.pool(pool_input(["a"], query="b", task="classify"), task="classify")
