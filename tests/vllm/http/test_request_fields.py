"""Every field of vLLM's and OpenAI's request models is taken, or the manual says why it is not."""

import inspect
import re
from typing import get_args

import pytest
from openai import types
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponseParams
from pydantic import BaseModel

from stokehold import InvalidRequest
from stokehold.openai_format import ROUTES, parse
from stokehold.openai_format.call import IGNORED, OPT_IN
from stokehold_gateway.apis import JSON_ROUTES, audio
from stokehold_gateway.batches.objects import NewBatch, NewFile
from tests.gateway.support import said
from tests.manual import ROOT

pytestmark = pytest.mark.vllm

PAIR = {"query": "a", "documents": ["b"]}
SMALLEST = {
    "/v1/chat/completions": {"messages": said("a")},
    "/v1/completions": {"prompt": "a"},
    "/score": PAIR,
    "/rerank": PAIR,
}
SDK_PARAMS = {
    "/v1/chat/completions": ChatParams,
    "/v1/completions": CompletionParams,
    "/v1/responses": ResponseParams,
    "/v1/embeddings": types.EmbeddingCreateParams,
}
URLS = [*SDK_PARAMS, "/pooling", "/classify", "/score", "/rerank"]


def vllm_fields(url):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.pooling.classify.protocol import ClassificationRequest
    from vllm.entrypoints.pooling.embed.protocol import EmbeddingRequest
    from vllm.entrypoints.pooling.pooling.protocol import PoolingRequest
    from vllm.entrypoints.pooling.scoring.protocol import RerankRequest, ScoreRequest

    requests = [ChatCompletionRequest, CompletionRequest, ResponsesRequest, EmbeddingRequest]
    requests += [PoolingRequest, ClassificationRequest, ScoreRequest, RerankRequest]
    return fields_in(requests[URLS.index(url)])


def fields_in(model_or_union):
    if isinstance(model_or_union, type) and issubclass(model_or_union, BaseModel):
        return model_or_union.model_fields
    return {name: field for member in get_args(model_or_union) for name, field in fields_in(member).items()}


def reasons_in_the_manual():
    section = (ROOT / "docs/gateway.md").read_text().split("### Fields that have no effect or are refused")[1]
    rows = re.findall(r"^\| (`.*?) \| (.+) \|$", section.split("\n#")[0], re.MULTILINE)
    return {field: reason for fields, reason in rows for field in re.findall(r"`(\w+)`", fields)}


def smallest(url):
    return {"model": "m"} | SMALLEST.get(url, {"input": "a"})


@pytest.mark.parametrize("url", URLS)
def test_every_field_is_read_or_the_manual_gives_the_reason(url):
    theirs = {*vllm_fields(url), *(SDK_PARAMS[url].__annotations__ if url in SDK_PARAMS else ())}
    route, reasons = ROUTES[url], reasons_in_the_manual()
    read = {"model", "priority", *route.own, *route.params.model_fields, *route.params.synonyms}
    assert len(theirs & read) > 5
    assert theirs - read - reasons.keys() == set()
    for field in theirs - read - set(IGNORED):  # what is not honoured is never dropped in silence
        with pytest.raises(InvalidRequest, match=f"^{field}"):
            parse(url, smallest(url) | {field: "something"})


@pytest.mark.parametrize("url", URLS)
def test_a_client_may_send_every_field_at_its_default(url):
    defaults = dict.fromkeys(SDK_PARAMS[url].__annotations__ if url in SDK_PARAMS else ())
    for name, field in vllm_fields(url).items():
        defaults[name] = None if field.is_required() else field.get_default(call_default_factory=True)
    if url == "/pooling":
        del defaults["task"]  # its default depends on the input
    assert parse(url, defaults | smallest(url)).request.size == 1


def test_files_and_batches_take_every_field_of_the_sdk():
    assert types.BatchCreateParams.__annotations__.keys() <= NewBatch.model_fields.keys()
    assert types.FileCreateParams.__annotations__.keys() <= {"file", *NewFile.model_fields}


def test_every_field_of_the_other_apis_is_read_or_their_page_names_it():
    import cohere
    from anthropic.types import MessageCountTokensParams
    from anthropic.types.message_create_params import MessageCreateParamsStreaming
    from openai.types.audio.transcription_create_params import TranscriptionCreateParamsStreaming
    from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
    from vllm.entrypoints.pooling.embed.protocol import CohereEmbedRequest
    from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeRequest
    from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest

    cohere_fields = inspect.signature(cohere.ClientV2.embed).parameters.keys() - {"self", "request_options"}
    theirs = {
        "/v1/messages": {*MessageCreateParamsStreaming.__annotations__, *fields_in(AnthropicMessagesRequest)},
        "/v1/messages/count_tokens": {
            *MessageCountTokensParams.__annotations__,
            *fields_in(AnthropicCountTokensRequest),
        },
        "/v2/embed": {*cohere_fields, *fields_in(CohereEmbedRequest)},
        "/tokenize": {*fields_in(TokenizeRequest)},
        "/detokenize": {*fields_in(DetokenizeRequest)},
    }
    named = {*re.findall(r"`(\w+)`", (ROOT / "docs/other-apis.md").read_text()), *reasons_in_the_manual()}
    for url, fields in theirs.items():
        route = JSON_ROUTES[url]
        read = {"model", "priority", *route.own, *route.params.model_fields}
        assert fields - read <= named & {*route.ignored, *route.unsupported, *IGNORED, *OPT_IN}, url
    form_fields = {*TranscriptionCreateParamsStreaming.__annotations__, *fields_in(TranscriptionRequest)}
    assert form_fields - {"file", *audio.AudioForm.model_fields} == audio.UNSUPPORTED.keys() & named
