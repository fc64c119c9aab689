"""OpenAI's and vLLM's requests, replies and streams, for the gateway and for batch lines. Free of I/O.

call = parse("/v1/chat/completions", body)   # call.model, call.request
call.reply(job_id, result)                   # the route's JSON, from the result's
"""

from collections.abc import Collection

from stokehold.openai_format.call import Call, Route
from stokehold.openai_format.errors import error_body, error_reply
from stokehold.openai_format.generation import CHAT, COMPLETIONS
from stokehold.openai_format.pooling import CLASSIFY, COHERE_RERANK, EMBEDDINGS, POOLING, RERANK, SCORE
from stokehold.openai_format.responses import RESPONSES
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown

__all__ = ["ROUTES", "Call", "Route", "error_body", "error_reply", "parse"]

ROUTES: dict[str, Route] = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": RESPONSES,
    "/v1/embeddings": EMBEDDINGS,
    "/pooling": POOLING,
    "/classify": CLASSIFY,
    "/score": SCORE,
    "/v1/score": SCORE,
    "/rerank": RERANK,
    "/v1/rerank": RERANK,
    "/v2/rerank": COHERE_RERANK,
}


def parse(
    url: object, body: object, *, default_model: str | None = None, allow_extra: Collection[str] = ()
) -> Call:
    """The call that a batch line stands for, or InvalidRequest. Keys in `allow_extra` move into `extra`."""
    if not isinstance(url, str) or url not in ROUTES:
        raise InvalidRequest(f"{unknown('url', url, ROUTES)} (urls: {', '.join(ROUTES)})")
    call = ROUTES[url].parse(body, default_model, allow_extra)
    if len(call.requests) > 1:
        raise InvalidRequest("prompt holds several prompts; give each a line of its own")
    return call
