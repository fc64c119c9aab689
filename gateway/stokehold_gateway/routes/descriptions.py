"""The inference routes in the OpenAPI document.

A request's fields are those that its route accepts. The example reply is written by the route's own code.
"""

from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, create_model

from stokehold.openai_format import Route, generation, pooling, responses
from stokehold.openai_format.call import IGNORED, OPT_IN, Json
from stokehold_core.jobs.params import Text, Texts, TokenIds
from stokehold_core.jobs.status import Priority
from stokehold_core.jobs.token_tasks import TOKEN_TASKS
from stokehold_gateway.apis import anthropic, cohere
from stokehold_gateway.http.openapi import EXAMPLE_MODELS, documented

_Prompts = Text | TokenIds | list[Text | TokenIds]

# The keys that routes read for themselves. One that is not here takes any JSON.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("inputs", "messages", "tools"), list[Json]),
    **dict.fromkeys(
        ("chat_template_kwargs", "output_config", "reasoning", "stream_options", "text", "thinking"), Json
    ),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), bool),
    **dict.fromkeys(("return_documents", "return_token_strs", "stream"), bool),
    **dict.fromkeys(("max_output_tokens", "max_tokens", "output_dimension"), Annotated[int, Field(ge=1)]),
    **dict.fromkeys(("stop_sequences", "texts"), Texts),
    **dict.fromkeys(pooling.PAIR_KEYS, Text | Texts),
    "documents": Text | Texts | list[Json],
    "embed_dtype": Literal["float32", "float16"],
    "embedding_types": list[Literal["float", "base64", "binary", "ubinary"]],
    "encoding_format": Literal["float", "base64"],
    "endianness": Literal["native", "little", "big"],
    "include": list[str],
    "input": _Prompts | list[Json],
    "input_type": str,
    "instructions": str,
    "prompt": _Prompts,
    "system": str | list[Json],
    "task": Literal["embed", "classify", "token_embed", "token_classify", "plugin"],
    "tokens": TokenIds,
    "tool_choice": Literal["none", "auto", "required"] | Json,
    "truncate": Literal["END", "START", "NONE"],
    "truncation": Literal["auto", "disabled"],
}


class _Example(NamedTuple):
    name: str
    summary: str
    body: Json
    result: Json  # as a worker would store it


_HELLO = [{"role": "user", "content": "Hello"}]
_PAIR = {"query": "What do bees make?", "documents": ["Bees make honey."]}
_ANSWER = {"choices": [{"index": 0, "text": "Hi!", "finish_reason": "stop"}]}
_CLASS = {"task": "classify", "data": [{"label": "positive", "probs": [0.25, 0.75]}]}
_TOKENS = {"data": {"count": 1, "max_model_len": 4096, "tokens": [42], "token_strs": None}}
_EXAMPLES = {
    generation.CHAT: _Example("Chat", "Continue a conversation", {"messages": _HELLO}, _ANSWER),
    generation.COMPLETIONS: _Example(
        "Completion", "Continue a prompt", {"prompt": "Hello", "max_tokens": 20}, _ANSWER
    ),
    responses.RESPONSES: _Example(
        "Response", "Make a response, which is not stored", {"input": "Hello"}, _ANSWER
    ),
    pooling.EMBEDDINGS: _Example("Embeddings", "Embed texts", {"input": ["cat"]}, {"vectors": [[0.0, 1.0]]}),
    pooling.POOLING: _Example("Pooling", "Pool texts, or run a plugin on data", {"input": ["cat"]}, _CLASS),
    pooling.CLASSIFY: _Example("Classify", "Classify texts", {"input": ["I like it"]}, _CLASS),
    pooling.SCORE: _Example("Score", "Score pairs of texts", _PAIR, {"data": [0.9]}),
    pooling.RERANK: _Example(
        "Rerank", "Rank documents by a query", _PAIR, {"data": [{"index": 0, "score": 0.9}]}
    ),
    pooling.COHERE_RERANK: _Example(
        "CohereRerank", "Rank documents, as at Cohere", _PAIR, {"data": [{"index": 0, "score": 0.9}]}
    ),
    anthropic.MESSAGES: _Example(
        "Message", "Continue a conversation, as at Anthropic", {"messages": _HELLO, "max_tokens": 20}, _ANSWER
    ),
    anthropic.COUNT_TOKENS: _Example("Count", "Count a message's tokens", {"messages": _HELLO}, _TOKENS),
    cohere.EMBED: _Example(
        "Embed",
        "Embed texts, as at Cohere",
        {"texts": ["cat"], "input_type": "search_query"},
        {"vectors": [[0.0, 1.0]]},
    ),
    pooling.TOKENIZE: _Example("Tokenize", "Tokenise a text or a conversation", {"prompt": "Hello"}, _TOKENS),
    pooling.DETOKENIZE: _Example(
        "Detokenize", "Turn token ids into text", {"tokens": [42]}, {"data": {"prompt": "Hello"}}
    ),
}


@cache
def describe_route(route: Route) -> dict[str, Any]:
    """The route's `openapi_extra`."""
    example = _EXAMPLES[route]
    call = route.parse({"model": "MODEL"} | example.body, None, ())
    kind = "generate" if getattr(call.request, "task", None) in TOKEN_TASKS else call.request.kind
    shown: Json = {"examples": [call.body | {"model": EXAMPLE_MODELS[kind]}]}
    config = ConfigDict(extra="forbid", defer_build=True, json_schema_extra=shown)
    body = create_model(f"{example.name}Request", __config__=config, **_fields(route))
    reply = call.reply("0", example.result | {"usage": {"prompt_tokens": 5}})
    return documented(body=body, example_reply=reply, events=bool(route.encoder)) | {
        "summary": example.summary
    }


def _fields(route: Route) -> dict[str, Any]:
    params = route.params.model_fields
    fields: dict[str, Any] = {
        "model": (str | None, Field(None, description="Required unless the fleet has only one.")),
        "priority": (int | Priority | None, Field(None, description="Below 0 is `high`, above 0 `low`.")),
    }
    fields |= {key: (field.annotation, field) for key, field in params.items()}
    fields |= {key: fields[name] for key, name in route.params.synonyms.items()}
    fields |= {key: (_TYPES.get(key, Any) | None, None) for key in route.own}
    fields |= {key: (Any, Field(None, description="Ignored.")) for key in (*IGNORED, *route.ignored)}
    fields |= {
        key: (Any, Field(None, description="Only if the model's allow_extra lists it.")) for key in OPT_IN
    }
    for key, harmless in route.unsupported.items():
        only = {"enum": [None, *harmless]}
        fields[key] = (Any, Field(None, description="Not supported.", json_schema_extra=only))  # type: ignore[arg-type]
    return fields
