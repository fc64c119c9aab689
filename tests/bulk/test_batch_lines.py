import asyncio

import numpy as np
import pytest

from stokehold import InvalidRequest, UnknownModel
from stokehold.bulk.batch_api import check_batch, run_batch
from stokehold.bulk.options import RunOptions
from stokehold.direct import RedisSession
from tests.bulk.files import TOO_LONG, column, jsonl, records
from tests.support import fake_model

pytestmark = pytest.mark.usefixtures("over_each_transport")

CHAT = "/v1/chat/completions"


def line(custom_id, url=CHAT, **body):
    body = body if url != CHAT else {"messages": [{"role": "user", "content": custom_id}]} | body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini"} | body}


def answer(record):
    return record["response"]["body"]["choices"][0]["message"]["content"]


MIXED = [line("a"), line("b", "/v1/nothing"), line("c", stream=True), "", '{"custom_id":', line("d")]


def test_bad_lines_fail_alone_with_their_line_numbers(fleet, tmp_path):
    summary = fleet.client.run(jsonl(tmp_path / "a.jsonl", *MIXED), tmp_path / "out.jsonl")
    first, *bad, last = records(tmp_path / "out.jsonl")
    assert (summary.ok, summary.failed, answer(first), answer(last)) == (2, 3, " a", " d")
    assert [record["custom_id"] for record in bad] == ["b", "c", None]
    assert [record["error"]["message"][:14] for record in bad] == [
        "line 2: unknow",
        "line 3: stream",
        "line 5: not va",
    ]
    assert {record["response"]["status_code"] for record in bad} == {400}


async def test_validation_names_the_same_lines(fleet, tmp_path):
    more = [line("a"), line("e", model="other"), line("f", "/v1/embeddings"), line("g", temperature="warm")]
    async with RedisSession(fleet.url) as session:
        check = await check_batch(session, str(jsonl(tmp_path / "file", *MIXED, *more)), endpoint=CHAT)
    assert [(problem.line, problem.code) for problem in check.problems] == [
        (2, "invalid_url"),
        (3, "invalid_request"),
        (5, "invalid_json_line"),
        (7, "duplicate_custom_id"),
        (8, "model_not_found"),
        (9, "mismatched_url"),
    ]
    assert (check.lines, check.models) == (9, {"gpt-4o-mini"})


def test_each_route_answers_in_the_envelope_of_vllm_run_batch(fleet, tmp_path):
    source = jsonl(
        tmp_path / "a.jsonl",
        line("two", "/v1/embeddings", input=["cat", "dog"]),
        line("long", "/v1/embeddings", input=["cat", TOO_LONG]),
        line("narrow", "/v1/embeddings", input="cat", dimensions=3),
        line("text", "/v1/completions", prompt="go", max_tokens=2),
        line("response", "/v1/responses", input="hello"),
        line("score", "/v1/score", queries="bees", documents=["rails", "bees"]),
        line("rerank", "/v1/rerank", query="bees", documents=["rails", "bees"]),
    )
    fleet.client.run(source, tmp_path / "out.jsonl")
    written = records(tmp_path / "out.jsonl")
    assert written[0].keys() == {"source", "row", "id", "custom_id", "response", "error"}
    assert written[0]["response"].keys() == {"status_code", "request_id", "body"}
    two, long, narrow, text, response, score, rerank = (record["response"]["body"] for record in written)
    expected = fleet.client.embed("m", ["cat", "dog"]).result().vectors
    assert np.allclose([item["embedding"] for item in two["data"]], expected)
    assert long["error"]["message"].startswith("input[1]: the input has 60 tokens")
    assert len(narrow["data"][0]["embedding"]) == 3
    assert text["choices"][0]["text"] == " go go"
    assert response["output"][0]["content"][0]["text"] == " hello"
    assert [item["score"] for item in score["data"]] == [0, 1]
    assert rerank["results"][0]["index"] == 1


def test_a_custom_id_twice_in_one_file_is_refused_before_any_work(fleet, tmp_path):
    calls = fleet.engine_calls()
    with pytest.raises(InvalidRequest, match="line 4 repeats the custom_id 'a' of line 1"):
        fleet.client.run(
            jsonl(tmp_path / "a.jsonl", line("a"), line("b"), "", line("a")), tmp_path / "out.jsonl"
        )
    assert fleet.engine_calls() == calls


def test_two_files_may_use_one_custom_id(fleet, tmp_path):
    for name in ("x", "y"):
        jsonl(tmp_path / f"in-{name}.jsonl", line(name) | {"custom_id": "same"})
    fleet.client.run(tmp_path / "in-*.jsonl", tmp_path / "out.jsonl")
    assert list(map(answer, records(tmp_path / "out.jsonl"))) == [" x", " y"]


def test_the_runs_model_stands_in_for_one_that_the_fleet_lacks(fleet, tmp_path):
    source = jsonl(tmp_path / "a.jsonl", line("a", model="meta-llama/Meta-Llama-3-8B-Instruct"))
    with pytest.raises(UnknownModel, match="give one of them this alias"):
        fleet.client.run(source, tmp_path / "out.jsonl")
    assert fleet.client.run(source, tmp_path / "out.jsonl", model="m").ok == 1


async def test_batch_runners_that_overlap_leave_each_row_once(fleet, tmp_path):
    source, output = jsonl(tmp_path / "a.jsonl", *(line(f"r{n}") for n in range(50))), tmp_path / "out.jsonl"
    async with RedisSession(fleet.url) as session:
        runs = [run_batch(session, source, output, RunOptions(), None, asyncio.Event()) for _ in range(2)]
        assert any(
            getattr(end, "complete", False) for end in await asyncio.gather(*runs, return_exceptions=True)
        )
    assert list(map(answer, records(output))) == [f" r{n}" for n in range(50)]


async def test_stopping_keeps_finished_rows_and_frees_the_rest(redis_server, supervise, tmp_path):
    supervise(m=fake_model({"token_seconds": 0.01}, aliases=["gpt-4o-mini"]))
    source = jsonl(tmp_path / "a.jsonl", line("slow", max_tokens=10**5), line("quick"))
    stop, output = asyncio.Event(), tmp_path / "out.jsonl"
    async with RedisSession(redis_server.url) as session:
        for _ in range(2):  # the second finds `stop` set, and only gathers
            summary = await run_batch(
                session,
                source,
                output,
                RunOptions(batch_size=1),
                lambda now: now.ok and stop.set(),
                stop,
            )
            assert (summary.ok, summary.complete, column(output, "custom_id")) == (1, False, ["quick"])
        assert (await session.store.survey())[0].totals["cancelled"] == 1
