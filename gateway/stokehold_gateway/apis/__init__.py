"""The APIs that only the gateway serves, a file for each. Those of batch lines are in `openai_format`."""

from stokehold.openai_format import ROUTES, Route
from stokehold.openai_format.pooling import DETOKENIZE, TOKENIZE
from stokehold_gateway.apis.anthropic import COUNT_TOKENS, MESSAGES
from stokehold_gateway.apis.cohere import EMBED

JSON_ROUTES: dict[str, Route] = {
    **ROUTES,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": COUNT_TOKENS,
    "/v2/embed": EMBED,
    "/tokenize": TOKENIZE,
    "/detokenize": DETOKENIZE,
}
