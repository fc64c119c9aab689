"""Chunks are counted as the real engines count them."""

import numpy as np
import pytest

from tests.bulk.documents import pdf
from tests.bulk.files import records
from tests.bulk.reading import save

pytestmark = pytest.mark.vllm


def test_a_pdfs_chunks_fill_the_model_and_embed_as_their_texts_do(mini, tmp_path):
    source = save(tmp_path / "a.pdf", pdf("Unbelievably. " * 300, "Bees make honey."))
    limit = mini.worker().engine.max_model_len
    summary = mini.client.run(source, tmp_path / "out", model=mini.name, chunk_tokens=9999, keep="text")
    assert (summary.failed, summary.truncated) == (0, 0)
    first, *_, last = rows = records(tmp_path / "out")
    assert limit - 12 <= first["prompt_tokens"] <= limit
    assert sum(row["text"].count("Unbelievably") for row in rows) == 300
    assert (last["page"], last["text"]) == (2, "Bees make honey.")
    assert np.allclose(last["embedding"], mini.embed("Bees make honey.").vectors[0], atol=1e-4)


def test_a_chunk_fits_with_its_chat_template_and_its_answer(chat, tmp_path):
    limit, answer = chat.worker().engine.max_model_len, 900
    options = {"system": "Be brief.", "template": "Sum up: {text}", "max_tokens": answer}
    options |= {"model": chat.name, "chunk_tokens": 9999, "structured_outputs": {"choice": ["ok"]}}
    summary = chat.client.run(["word " * 150], tmp_path / "out", **options)
    assert (summary.ok, summary.failed, summary.truncated) == (2, 0, 0)
    assert limit - 12 <= records(tmp_path / "out")[0]["prompt_tokens"] + answer <= limit
