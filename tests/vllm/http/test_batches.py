import numpy as np
import pytest

from stokehold_gateway.local import LocalGateway
from tests.batches.support import answers, chat_line, ended, line, records, sdk, start
from tests.vllm.conftest import PATIENCE

pytestmark = pytest.mark.vllm


def test_whole_batches_run_on_real_vllm(chat, mini, tmp_path):
    question = "What is the capital of France? Answer in one word."
    lines = [
        chat_line("capital", question, model="gpt-4o-mini", temperature=0, max_tokens=12),
        chat_line("too long", "word " * 2000),
        chat_line("cut short", "Tell me a long story.", temperature=0, max_completion_tokens=2),
    ]
    texts = ["Bees make honey.", "Trains run on rails."]
    embeddings = [line(text, "/v1/embeddings", model="mini", input=text) for text in texts]
    with LocalGateway(chat.redis_url, {"models": {}}, tmp_path) as gateway:
        openai = sdk(gateway.wait_until_ready())
        begun = start(openai, lines), start(openai, embeddings, "/v1/embeddings")
        batch, vectors = (ended(openai, each, PATIENCE) for each in begun)

        assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == (
            "completed",
            2,
            1,
        )
        assert "Paris" in answers(openai, batch)["capital"]
        cut = records(openai, batch.output_file_id)["cut short"]["response"]["body"]
        assert (cut["choices"][0]["finish_reason"], cut["usage"]["completion_tokens"]) == ("length", 2)
        refusal = records(openai, batch.error_file_id)["too long"]["response"]
        assert refusal["status_code"] == 400
        assert "1024" in refusal["body"]["error"]["message"]

        embedded = records(openai, vectors.output_file_id)
        found = [embedded[text]["response"]["body"]["data"][0]["embedding"] for text in texts]
        assert np.allclose(found, mini.embed(texts).vectors, atol=1e-4)
