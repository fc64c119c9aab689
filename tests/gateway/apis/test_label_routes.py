"""`labels` on each route that takes them, on the fake engine. tests/vllm/ has them on a real model."""

import json

import httpx
import pytest

from tests.gateway.support import said
from tests.support import PATIENCE

LABELS = {"model": "chat", "labels": ["bug", "billing"]}


@pytest.fixture
def post(keyed_gateway):
    options = {"headers": {"Authorization": "Bearer acme-new"}, "timeout": PATIENCE}
    return lambda path, body: httpx.post(keyed_gateway.url + path, json=body, **options)


@pytest.mark.parametrize(
    ("path", "input"),
    [("/v1/completions", {"prompt": "billing"}), ("/v1/chat/completions", {"messages": said("billing")})],
)
def test_a_choice_has_the_label_its_probabilities_and_their_coverage_streamed_or_not(post, path, input):
    [whole] = post(path, LABELS | input).json()["choices"]
    assert whole["label"] == (whole.get("text") or whole["message"]["content"]) == "billing"
    assert list(whole["probs"]) == LABELS["labels"] and whole["coverage"] == pytest.approx(0.91)
    last_chunk = post(path, LABELS | input | {"stream": True}).text.split("data: ")[-2]
    [last] = json.loads(last_chunk)["choices"]
    assert all(last[name] == whole[name] for name in ("label", "probs", "coverage", "finish_reason"))
    assert "label" not in post(path, {"model": "chat"} | input).json()["choices"][0]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"n": 2}, "n cannot be combined with labels"),
        ({"logprobs": 0}, "logprobs cannot"),
        ({"exclude_input_in_output": False}, "echo cannot"),
        ({"response_format": {"type": "json_object"}}, "response_format cannot"),
        ({"labels": ["a"]}, "2 to 1000 labels"),
        ({"labels": ["a", "a"]}, "each once"),
        ({"labels": list(map(str, range(1001)))}, "2 to 1000 labels"),
        ({"labels": ["a", " b"]}, "no space at its ends"),
        ({"labels": ["a", "b\nc"]}, "printable"),
        ({"labels": ["a", "b" * 1001]}, "limit of 1000 characters"),
    ],
)
def test_what_does_not_go_with_labels_is_refused(post, more, cause):
    reply = post("/v1/completions", LABELS | {"prompt": "a"} | more)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
