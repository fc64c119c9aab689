"""Cohere's SDK on a real reranker and a real embedder, where a text is too long."""

import cohere
import numpy as np
import pytest

from tests.vllm.conftest import MINI, PATIENCE, RANK
from tests.vllm.in_process import assert_same_scores, assert_same_vectors

pytestmark = pytest.mark.vllm

QUERY = "what do bees make"
DOCUMENTS = [
    "Trains run on rails.",
    "Bees make honey. " + "It rained all day long. " * 400,
    "Wax is made by bees.",
]


@pytest.fixture
def co(gateway_url):
    with cohere.ClientV2(base_url=gateway_url, api_key="unused", timeout=PATIENCE) as sdk:
        yield sdk


def scores_of(reply):
    scores = [item.relevance_score for item in reply.results]
    assert scores == sorted(scores, reverse=True)
    return [item.relevance_score for item in sorted(reply.results, key=lambda item: item.index)]


@pytest.mark.parametrize("fixture", ["rank", "library_rank"])
def test_a_long_document_is_cut_and_scores_are_probabilities(co, fixture, request):
    import torch
    from sentence_transformers import CrossEncoder

    name = request.getfixturevalue(fixture).name
    library = CrossEncoder(RANK, device="cpu", activation_fn=torch.nn.Sigmoid())
    whole = co.rerank(model=name, query=QUERY, documents=DOCUMENTS)
    assert_same_scores(scores_of(whole), library.predict([(QUERY, text) for text in DOCUMENTS]))
    cut = co.rerank(model=name, query=QUERY, documents=DOCUMENTS, max_tokens_per_doc=3)
    starts = ["Trains run on", "Bees make honey", "Wax is made"]
    assert_same_scores(scores_of(cut), library.predict([(QUERY, text) for text in starts]))


def test_an_embedders_scores_are_between_0_and_1_too(co, mini):
    cosines = mini.pool({"query": QUERY, "documents": DOCUMENTS}, truncate_prompt_tokens=-1).data
    reply = co.rerank(model="mini", query=QUERY, documents=DOCUMENTS)
    assert_same_scores(scores_of(reply), (1 + np.array(cosines)) / 2)


def test_a_text_that_loses_its_start_keeps_its_special_tokens(co, mini):
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(MINI, device="cpu", processor_kwargs={"truncation_side": "left"})
    reply = co.embed(model="mini", texts=DOCUMENTS, input_type="search_document", truncate="START")
    assert_same_vectors(reply.embeddings.float_, library.encode(DOCUMENTS))
