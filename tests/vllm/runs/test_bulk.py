import json
import random
from typing import Literal

import numpy as np
import pandas as pd
import pydantic
import pytest

from tests.bulk.files import column, jsonl, parquet, records
from tests.support import eventually
from tests.vllm.conftest import PATIENCE

pytestmark = pytest.mark.vllm


def test_a_run_embeds_as_single_jobs_do(mini, tmp_path):
    texts = ["cat", None, "word " * 2000, "Bees make honey.", "word " * 2000, "cat"]
    own = [None, None, None, {"normalize": False}, {"truncate_prompt_tokens": 8}, {"dimensions": 32}]
    source = parquet(tmp_path / "a.parquet", text=texts, pooling_params=own)
    summary = mini.client.run(source, tmp_path / "out", model=mini.name, task="embed")
    assert (summary.ok, summary.failed, summary.truncated) == (4, 2, 1)
    rows = records(tmp_path / "out")
    assert "2002" in rows[2]["error"]
    assert rows[4]["prompt_tokens"] == 8
    for index in (0, 3, 4, 5):
        [expected] = mini.embed(texts[index], own[index]).vectors
        assert np.allclose(rows[index]["embedding"], expected, atol=1e-4)


def test_a_run_generates_as_single_jobs_do(chat, tmp_path):
    messages = [{"role": "user", "content": "Say hello."}]
    source = jsonl(
        tmp_path / "a.jsonl",
        {"prompt": "The capital of France is"},
        {"prompt": "word " * 2000},
        {"messages": messages, "sampling_params": {"max_tokens": 2}},
    )
    chat.client.run(
        source,
        tmp_path / "out.jsonl",
        model=chat.name,
        task="generate",
        chat=False,
        temperature=0,
        max_tokens=4,
    )
    prompt, long, conversation = records(tmp_path / "out.jsonl")
    assert prompt["text"] == chat.generate("The capital of France is", temperature=0, max_tokens=4).text
    assert conversation["text"] == chat.generate(messages, temperature=0, max_tokens=2).text
    assert (prompt["completion_tokens"], conversation["completion_tokens"]) == (4, 2)
    assert "1024" in long["error"]


def test_rows_of_one_task_compute_their_shared_prefix_once(chat, tmp_path):
    words = ["red", "green", "blue", "stone", "river", "cloud"]
    documents = [" ".join(random.Random(seed).choices(words, k=150)) for seed in (1, 2)]
    bodies = [
        {"prompt": f"{document} {end}", "max_tokens": 1} for end in ("who", "why") for document in documents
    ]
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies)]
    chat.client.run(jsonl(tmp_path / "a.jsonl", *lines), tmp_path / "out.jsonl", model=chat.name)
    usages = [response["body"]["usage"] for response in column(tmp_path / "out.jsonl", "response")]
    cached = [usage.get("prompt_tokens_details", {}).get("cached_tokens", 0) for usage in usages]
    assert sorted(tokens >= 128 for tokens in cached) == [False, False, True, True]


def test_a_run_scores_as_single_jobs_do(rank, tmp_path):
    query, documents = "what do bees make", ["Trains run on rails.", "Bees make honey."]
    source = parquet(tmp_path / "a.parquet", query=[query] * 2, document=documents)
    rank.client.run(source, tmp_path / "out", model=rank.name, task="pool")
    rails, honey = map(json.loads, column(tmp_path / "out", "data"))
    assert honey > rails
    assert [rails, honey] == pytest.approx(rank.pool({"query": query, "documents": documents}).data, abs=1e-4)


def assert_passes_bulk_jobs(submit):
    """Each bulk job is slow to tokenise, and is then cut to almost nothing."""
    draw = random.Random(0)  # since a passage that repeats is tokenised only once
    texts = [" ".join(map(str, draw.choices(range(10**6), k=60_000))) for _ in range(40)]
    bulk = [submit(text, truncate_prompt_tokens=48, priority="bulk") for text in texts]
    eventually(lambda: bulk[-1].status().state != "queued")
    submit("word " * 1000, truncate_prompt_tokens=48).result(PATIENCE)
    unfinished = sum(job.cancel() for job in reversed(bulk))
    assert unfinished > len(bulk) / 2


@pytest.mark.parametrize(
    "shape", [str, lambda text: [{"role": "user", "content": text}]], ids=["prompt", "chat"]
)
def test_a_generate_job_passes_bulk_jobs_that_wait_for_the_tokenizer(chat, shape):
    assert_passes_bulk_jobs(
        lambda text, **options: chat.client.generate(chat.name, shape(text), max_tokens=1, **options)
    )


@pytest.mark.parametrize(
    ("task", "shape"),
    [("classify", str), ("score", lambda text: {"query": "what", "documents": [text]})],
    ids=["text", "pair"],
)
def test_a_pool_job_passes_bulk_jobs_that_wait_for_the_tokenizer(rank, task, shape):
    assert_passes_bulk_jobs(
        lambda text, **options: rank.client.pool(rank.name, shape(text), task=task, **options)
    )


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


def test_a_schema_holds_the_model_to_typed_columns(chat, tmp_path):
    rows = [{"text": f"What is the capital of {country}?"} for country in ("France", "Italy", "France")]
    rows[2]["sampling_params"] = {"max_tokens": 3}
    options = {"model": chat.name, "task": "generate", "temperature": 0, "max_tokens": 60}
    chat.client.run(rows, tmp_path / "out", schema=Place, **options)
    france, italy, cut = records(tmp_path / "out")
    assert (france["city"], italy["city"], cut["city"]) == ("Paris", "Rome", None)
    assert france["is_capital"] is json.loads(france["text"])["is_capital"]
    assert cut["text"].startswith("{") and "cut short" in cut["error"]


def test_a_classifiers_answer_is_typed(rank, tmp_path):
    rank.client.run(["Bees make honey."], tmp_path / "out", model=rank.name, task="classify")
    [row], [alone] = records(tmp_path / "out"), rank.pool("Bees make honey.", task="classify").data
    assert (row["label"], row["probs"]) == (alone["label"], pytest.approx(alone["probs"], abs=1e-4))


def test_a_data_frame_comes_back_with_vectors_that_find_its_rows(mini):
    frame = pd.DataFrame({"text": ["Trains run on rails.", "Bees make honey."]}, index=["train", "bee"])
    embedded = mini.client.map(frame, model=mini.name, task="embed")
    [query] = mini.embed("what do insects produce").vectors
    assert embedded["embedding"].map(query.dot).idxmax() == "bee"


def test_an_updated_index_finds_the_edited_row(mini, tmp_path):
    source, output = tmp_path / "a.parquet", tmp_path / "out"
    options = {"model": mini.name, "task": "embed", "keep": "id"}
    mini.client.run(parquet(source, id=[1, 2], text=["Trains run on rails.", "Rain."]), output, **options)
    train, _ = column(output, "embedding")
    parquet(source, id=[2, 1], text=["Bees make honey.", "Trains run on rails."])
    summary = mini.client.run(source, output, **options, update=True)
    assert (summary.resumed, summary.prompt_tokens) == (1, mini.embed("Bees make honey.").usage.prompt_tokens)
    [query] = mini.embed("what do insects produce").vectors
    assert max(records(output), key=lambda row: query.dot(row["embedding"]))["id"] == 2
    assert column(output, "embedding")[1] == train
