"""A small request costs little, and a large one holds no other call up.

The gateway runs under a cap on its memory. Time is its CPU time, so a busy machine changes nothing.
"""

import json
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from stokehold import InvalidRequest
from stokehold_core.jobs.requests import parse_request
from stokehold_gateway.local import LocalGateway
from tests.gateway.support import said
from tests.support import PATIENCE, fake_model

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can cap another process")

MIB = 2**20
CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HUGE = "x" * MIB


class Capped:
    def __init__(self, gateway):
        self.process = psutil.Process(gateway.process.pid)
        self.url = gateway.url

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    @contextmanager
    def within(self, mebibytes, cpu_seconds):
        """Past the cap an allocation fails, and with it the request."""
        _, ceiling = self.process.rlimit(resource.RLIMIT_DATA)
        self.process.rlimit(
            resource.RLIMIT_DATA, (self.process.memory_info().data + mebibytes * MIB, ceiling)
        )
        before = self.cpu_seconds()
        try:
            yield
        finally:
            self.process.rlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
        assert self.cpu_seconds() - before < cpu_seconds

    def post(self, path, body):
        content = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":"))
        return httpx.post(self.url + path, content=content, timeout=5 * PATIENCE)

    def longest_stall(self, work):
        """What `work` returns, and the most CPU time that the gateway spent between two answers to others."""
        longest = 0
        with ThreadPoolExecutor(1) as thread, httpx.Client(timeout=PATIENCE) as other:
            working = thread.submit(work)
            while not working.done():
                before = self.cpu_seconds()
                other.get(f"{self.url}/v2/health/live").raise_for_status()
                longest = max(longest, self.cpu_seconds() - before)
        return working.result(), longest


@pytest.fixture(scope="module")
def capped(stack):
    with LocalGateway(
        stack.redis_url, {"models": {"chat": stack.models["chat"]}}, stack.folder / "capped"
    ) as gateway:
        capped = Capped(gateway.wait_until_ready())
        capped.post(COMPLETE, {"prompt": "a"}).raise_for_status()
        yield capped


def biases(count, bias=1):
    return dict.fromkeys(range(count), bias)


COSTLY = {
    "prompts times biases": (
        COMPLETE,
        {"prompt": ["a"] * 2048, "logit_bias": biases(10_000)},
        "fewer prompts",
    ),
    "prompts times n": (COMPLETE, {"prompt": ["a"] * 2048, "n": 128}, "262144 choices"),
    "echo times n": (COMPLETE, {"prompt": HUGE * 3, "n": 128, "echo": True}, "echo repeats"),
    "echoes times n": (COMPLETE, {"prompt": [HUGE] * 3, "n": 128, "echo": True}, "echo repeats"),
    "a query times documents": ("/rerank", {"query": HUGE, "documents": ["a"] * 9000}, "query repeats"),
    "a megabyte of stop": (COMPLETE, {"prompt": "a", "stop": [1] * 500_000}, "limit of 300000"),
    "many stop strings": (COMPLETE, {"prompt": "a", "stop": ["x"] * 2000}, "at most 1024"),
    "wrong stop strings": (COMPLETE, {"prompt": "a", "stop": [1] * 290_000}, "stop"),
    "wrong bad words": (COMPLETE, {"prompt": "a", "bad_words": [1] * 290_000}, "bad_words.0"),
    "wrong token ids": (
        COMPLETE,
        {"prompt": "a", "allowed_token_ids": [-1] * 290_000},
        "allowed_token_ids.0",
    ),
    "wrong biases": (COMPLETE, {"prompt": "a", "logit_bias": biases(290_000, 999)}, "logit_bias.0"),
    "wrong tools": (CHAT, {"messages": said("a"), "tools": [1] * 290_000}, "tools"),
    "many tools": (
        RESPOND,
        {"input": "a", "tools": [{"type": "function", "name": "a"}] * 2000},
        "at most 1024",
    ),
    "a vast schema": (
        CHAT,
        {"messages": said("a"), "response_format": {"enum": [1] * 500_000}},
        "limit of 300000",
    ),
    "many messages": (CHAT, {"messages": said("") * 40_000}, "limit of 100000"),
    "many parts": (RESPOND, {"input": said([{"type": "text", "text": ""}] * 40_000)}, "limit of 100000"),
    "a job": (
        "/v1/jobs",
        {"model": "chat", "kind": "generate", "input": "a", "params": {"stop": [1] * 290_000}},
        "stop",
    ),
    "triton": ("/v2/models/chat/generate", {"text_input": "a", "stop": [1] * 290_000}, "stop"),
    "a batch": (
        "/v1/batches",
        {"input_file_id": "a", "endpoint": CHAT, "metadata": biases(290_000)},
        "metadata",
    ),
    "a long key": (COMPLETE, {"prompt": "a", HUGE: 1}, "unknown key"),
    "a long value": (COMPLETE, {"prompt": "a", "suffix": HUGE}, "suffix"),
    "a long token id": (COMPLETE, {"prompt": "a", "logit_bias": {HUGE: 1}}, "logit_bias"),
    "a long model": (COMPLETE, {"prompt": "a", "model": HUGE}, "unknown model"),
    "a long task": ("/pooling", {"input": "a", "task": HUGE}, "unknown pooling task"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_what_would_cost_much_is_refused_first_and_briefly(capped, case):
    path, body, cause = COSTLY[case]
    with capped.within(mebibytes=120, cpu_seconds=1.5):
        reply = capped.post(path, body)
    assert reply.status_code in (400, 404)
    assert cause in reply.text
    assert len(reply.content) < 1000


@pytest.mark.parametrize(
    ("item", "count"), [(b"[],", 7_000_000), (b'"ab",', 4_000_000), (b"1,", 10_000_001)], ids=str
)
def test_a_body_of_countless_values_is_refused_before_it_is_parsed(capped, item, count):
    with capped.within(mebibytes=200, cpu_seconds=2):
        reply = capped.post(COMPLETE, b'{"prompt": "a", "metadata": [%b 1]}' % (item * count))
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "body_too_large")


def test_many_thinking_blocks_cost_no_more_than_their_size(capped):
    thoughts = {"role": "assistant", "content": [{"type": "thinking", "thinking": "x" * 100}] * 60_000}
    with capped.within(mebibytes=300, cpu_seconds=2):
        reply = capped.post("/v1/messages", {"messages": [*said("a"), thoughts, *said("b")], "max_tokens": 1})
    assert reply.json()["content"][0]["text"] == " b"


def test_punctuation_in_a_text_is_not_counted_as_values(capped):
    reply = capped.post(COMPLETE, {"prompt": "a", "user": '[{"\\,' * 1_100_000})
    assert reply.json()["choices"][0]["text"] == " a"


def test_the_most_prompts_with_large_parameters_run_and_hold_no_one_up(capped):
    body = {"prompt": [f"p{number}" for number in range(2048)], "logit_bias": biases(300)}
    with capped.within(mebibytes=120, cpu_seconds=15):
        reply, stall = capped.longest_stall(lambda: capped.post(COMPLETE, body))
    assert [choice["text"].strip() for choice in reply.json()["choices"]] == body["prompt"]
    assert stall < 0.5


@pytest.mark.slow
def test_the_largest_embedding_reply_holds_no_one_up(supervise, start_gateway):
    wide = fake_model({"dimensions": 1024})
    supervise(wide=wide)
    gateway = Capped(start_gateway(wide=wide))

    def count_vectors():
        body = {"input": [f"text {number}" for number in range(16_384)], "encoding_format": "float"}
        with httpx.stream("POST", f"{gateway.url}/v1/embeddings", json=body, timeout=5 * PATIENCE) as reply:
            return sum(piece.count(b"[") for piece in reply.raise_for_status().iter_raw()) - 1

    # Most of this is address space that the JSON parser reserves for the stored result, and never touches.
    with gateway.within(mebibytes=2000, cpu_seconds=30):
        vectors, stall = gateway.longest_stall(count_vectors)
    assert vectors == 16_384
    assert stall < 1.5


def test_a_reply_sent_in_pieces_is_whole(capped):
    texts = [f"text {number}" for number in range(4000)]
    long, short = (capped.post("/v1/embeddings", {"input": input}) for input in (texts, texts[-1]))
    assert ("content-length" in long.headers, "content-length" in short.headers) == (False, True)
    assert [item["index"] for item in long.json()["data"]] == list(range(4000))
    assert long.json()["data"][-1]["embedding"] == short.json()["data"][0]["embedding"]
    assert long.json()["id"] == f"embd-{long.headers['x-request-id']}"


def test_a_bias_on_every_token_of_a_large_vocabulary_is_within_the_limit():
    assert len(parse_request("generate", "a", {"logit_bias": biases(262_144)}).params.logit_bias) == 262_144
    with pytest.raises(InvalidRequest, match="over the limit"):
        parse_request("generate", "a", {"logit_bias": biases(300_000)})
