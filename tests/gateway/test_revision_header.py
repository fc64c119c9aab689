"""Every reply of a model names the revision that gave it."""

import pytest

HI = [{"role": "user", "content": "hi"}]
WHOLE_OR_STREAMED = {
    "/v1/chat/completions": {"model": "chat", "messages": HI},
    "/v1/completions": {"model": "chat", "prompt": ["a", "b"]},
    "/v1/responses": {"model": "chat", "input": "hi"},
    "/v1/messages": {"model": "chat", "messages": HI, "max_tokens": 5},
}
CALLS = [
    *(
        (path, body | {"stream": stream})
        for path, body in WHOLE_OR_STREAMED.items()
        for stream in (False, True)
    ),
    ("/v1/embeddings", {"model": "chat", "input": "hi"}),
    ("/v2/rerank", {"model": "chat", "query": "a", "documents": ["a"]}),
    ("/v2/models/chat/generate", {"text_input": "hi"}),
    ("/v2/models/chat/generate_stream", {"text_input": "hi", "stream": True}),
]


@pytest.mark.parametrize(("path", "body"), CALLS)
def test_a_reply_names_its_revision(http, path, body):
    reply = http.post(path, json=body)
    assert (reply.status_code, reply.headers["x-model-revision"]) == (200, "fake")
