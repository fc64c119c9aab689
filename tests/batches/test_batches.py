import base64

import numpy as np
import pytest
from openai import BadRequestError, NotFoundError
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from stokehold import Client
from stokehold.background import blocking
from stokehold.local import survey
from stokehold_core.connection import connect
from stokehold_core.store import Store
from tests.batches.support import (
    CHAT,
    answers,
    chat_line,
    ended,
    jsonl,
    line,
    once,
    records,
    sdk,
    start,
    upload,
)
from tests.support import eventually


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def partly_held(count=200):
    """Lines of which the last cannot finish while the gate is shut."""
    return [chat_line(f"r{n}", f"held {n}" if n == count - 1 else f"row {n}") for n in range(count)]


def test_answers_and_failures_land_in_separate_files_under_the_callers_tenant(openai, stack):
    lines = [
        chat_line("hi", "hi there", model="gpt-4o-mini"),
        chat_line("long", "word " * 200),
        chat_line("bye", "bye now", max_completion_tokens=1),
        chat_line("broken", "break"),
    ]
    created = start(openai, lines, metadata={"job": "<nightly> é/1"})
    assert created.status == "validating"
    batch = ended(openai, created)

    assert (batch.status, counts(batch), batch.errors) == ("completed", (4, 2, 2), None)
    assert batch.metadata == {"job": "<nightly> é/1"}
    assert batch.in_progress_at <= batch.finalizing_at <= batch.completed_at < batch.expires_at
    assert answers(openai, batch) == {"hi": "hi there", "bye": "bye"}
    answer = records(openai, batch.output_file_id)["hi"]
    assert set(answer) == {"id", "custom_id", "response", "error"}
    assert ChatCompletion.model_validate(answer["response"]["body"]).model == "gpt-4o-mini"

    failures = {id: record["response"] for id, record in records(openai, batch.error_file_id).items()}
    assert {id: response["status_code"] for id, response in failures.items()} == {"long": 400, "broken": 500}
    assert "200" in failures["long"]["body"]["error"]["message"]

    outputs = openai.files.list(purpose="batch_output")
    assert {file.id: file.bytes for file in outputs} == {
        id: len(openai.files.content(id).content) for id in (batch.output_file_id, batch.error_file_id)
    }
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.usage.total_tokens) == (4, 3, 7)
    charged = {used.tenant: used.completion_tokens for used in blocking(usage, stack.redis_url)}
    assert charged[openai.api_key] == 3
    eventually(lambda: not (stack.storage / batch.id).exists())


async def usage(redis_url):
    async with Store(redis_url) as store:
        return await store.usage()


def test_responses_and_embeddings_lines_get_their_own_routes_bodies(openai, stack):
    replies = start(openai, [line("r", "/v1/responses", model="chat", input="say so")], "/v1/responses")
    texts = {"floats": {"input": ["a", "b"]}, "packed": {"input": "b", "encoding_format": "base64"}}
    lines = [line(id, "/v1/embeddings", model="chat", **body) for id, body in texts.items()]
    vectors = ended(openai, start(openai, lines, "/v1/embeddings"))

    reply = records(openai, ended(openai, replies).output_file_id)["r"]["response"]["body"]
    assert Response.model_validate(reply).output_text.strip() == "say so"
    assert vectors.error_file_id is None
    bodies = {
        id: record["response"]["body"] for id, record in records(openai, vectors.output_file_id).items()
    }
    with Client(stack.redis_url) as client:
        expected = client.embed("chat", ["a", "b"]).result().vectors
    floats = [item.embedding for item in CreateEmbeddingResponse.model_validate(bodies["floats"]).data]
    assert np.array_equal(np.float32(floats), expected)
    assert base64.b64decode(bodies["packed"]["data"][0]["embedding"]) == expected[1].tobytes()


def test_bad_lines_fail_validation_by_number_before_any_work(openai, stack):
    lines = [
        chat_line("a", "good"),
        chat_line("b", "hi") | {"url": "/v1/nowhere"},
        chat_line("c", "hi", stream=True),
        "",
        '{"custom_id":',
        chat_line("d", "good"),
        chat_line("a", "again"),
        chat_line("e", "hi", model="gpt-5"),
        line("f", "/v1/embeddings", model="chat", input="another endpoint"),
    ]
    batch = ended(openai, start(openai, lines))
    assert (batch.status, batch.output_file_id, batch.in_progress_at) == ("failed", None, None)
    assert batch.failed_at
    causes = {2: "/v1/nowhere", 3: "stream", 5: "JSON", 7: "custom_id", 8: "gpt-5", 9: "/v1/embeddings"}
    assert [error.line for error in batch.errors.data] == list(causes)
    assert all(causes[error.line] in error.message for error in batch.errors.data)
    assert openai.api_key not in {used.tenant for used in blocking(usage, stack.redis_url)}


@pytest.mark.parametrize("content", [b"", b"\r\n\r\n", b"PAR1\x00\xff\xfe" * 100, b"[" * 100_000])
def test_a_file_with_no_requests_fails_validation(openai, stack, content):
    batch = ended(openai, start(openai, content))
    assert batch.status == "failed"
    assert batch.errors.data[0].code != "server_error"
    assert str(stack.storage) not in batch.errors.data[0].message


def test_files_as_windows_saves_them_and_shared_custom_ids_get_their_own_answers(openai):
    clean, saved = (jsonl([chat_line("a", text), chat_line("b", "two")]) for text in ("first", "second"))
    saved = b"\xef\xbb\xbf" + saved.replace(b"\n", b"\r\n\r\n").rstrip()
    batches = [start(openai, content) for content in (clean, saved)]
    assert [answers(openai, ended(openai, batch)) for batch in batches] == [
        {"a": "first", "b": "two"},
        {"a": "second", "b": "two"},
    ]


@pytest.mark.slow
def test_fifty_thousand_lines_each_get_their_answer(openai):
    batch = ended(openai, start(openai, (chat_line(f"r{n}", f"row {n}") for n in range(50_000))), timeout=400)
    assert counts(batch) == (50_000, 50_000, 0)
    assert answers(openai, batch) == {f"r{n}": f"row {n}" for n in range(50_000)}


def check_stopped(openai, stack, batch, finished, code):
    done, unfinished = answers(openai, batch), records(openai, batch.error_file_id)
    assert len(done) >= finished
    assert all(text == f"row {id[1:]}" for id, text in done.items())
    assert sorted([*done, *unfinished]) == sorted(each["custom_id"] for each in partly_held())
    assert {(record["response"], record["error"]["code"]) for record in unfinished.values()} == {(None, code)}
    assert counts(batch) == (200, len(done), len(unfinished))
    eventually(lambda: (model := survey(stack.redis_url)["chat"]).running == model.waiting == 0)


def test_cancelling_keeps_finished_rows_and_frees_the_fleet(openai, stack, gate):
    running = once(openai, start(openai, partly_held()), lambda seen: seen.request_counts.completed)
    assert (running.status, running.model) == ("in_progress", "chat")
    assert openai.batches.cancel(running.id).status == "cancelling"
    batch = ended(openai, running)
    assert batch.status == "cancelled"
    assert batch.cancelling_at <= batch.cancelled_at
    assert openai.batches.cancel(batch.id) == batch
    check_stopped(openai, stack, batch, running.request_counts.completed, "batch_cancelled")


def test_expiry_keeps_finished_rows_and_frees_the_fleet(openai, stack, gate):
    batch = start(openai, partly_held())
    running = once(openai, batch, lambda seen: seen.request_counts.completed)
    with connect(stack.redis_url) as redis:  # a day passes
        redis.hincrby(f"stokehold:batch:{batch.id}", "expires_at", -86_400)
    batch = ended(openai, batch)
    assert batch.status == "expired"
    assert batch.expired_at >= batch.expires_at
    check_stopped(openai, stack, batch, running.request_counts.completed, "batch_expired")


def test_a_batch_outlives_the_deletion_of_its_input(openai, stack, gate):
    batch = start(openai, [chat_line("a", "held up")])
    openai.files.delete(batch.input_file_id)
    with pytest.raises(NotFoundError):
        openai.files.retrieve(batch.input_file_id)
    gate.unlink()
    assert answers(openai, ended(openai, batch)) == {"a": "held up"}
    eventually(lambda: not (stack.storage / f"{batch.input_file_id}.jsonl").exists())


def test_one_tenants_many_batches_neither_block_another_nor_their_own_cancel(openai, stack, gate):
    held = [start(openai, [chat_line("a", "held")]) for _ in range(9)]
    other = sdk(stack.gateway, next(stack.unused_tenants))
    assert ended(other, start(other, [chat_line("a", "hi")])).status == "completed"
    assert openai.batches.retrieve(held[-1].id).status == "validating"
    openai.batches.cancel(held[-1].id)
    assert ended(openai, held[-1]).status == "cancelled"
    gate.unlink()
    assert {ended(openai, batch).status for batch in held[:-1]} == {"completed"}
    assert [batch.id for batch in openai.batches.list(limit=4)] == [batch.id for batch in held[::-1]]


def test_a_request_that_cannot_be_met_is_refused_by_its_cause(openai):
    expiry = {"anchor": "created_at", "seconds": 3600}
    batch = ended(openai, start(openai, [chat_line("a", "hi")], window="90m", output_expires_after=expiry))
    output = openai.files.retrieve(batch.output_file_id)
    assert (batch.expires_at - batch.created_at, output.expires_at - output.created_at) == (5400, 3600)
    with pytest.raises(BadRequestError, match="already completed"):
        openai.batches.cancel(batch.id)

    good = {"input_file_id": upload(openai).id, "endpoint": CHAT, "completion_window": "24h"}
    for wrong, cause in (
        ({"endpoint": "/v1/moderations"}, "unknown endpoint"),
        ({"completion_window": "soon"}, "completion_window"),
        ({"completion_window": "31d"}, "the longest is 30d"),
        ({"metadata": {str(n): "" for n in range(17)}}, "at most 16"),
        ({"input_file_id": batch.output_file_id}, "not an input"),
    ):
        with pytest.raises(BadRequestError, match=cause):
            openai.batches.create(**good | wrong)
