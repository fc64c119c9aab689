"""The tasks tokenize and detokenize, on vLLM's own handler."""

from typing import Any

from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import PoolRequest
from stokehold_worker.engine.interface import Context, Pooling
from stokehold_worker.engine.vllm.call import Call, accepted
from stokehold_worker.engine.vllm.serving import Serving
from stokehold_worker.engine.vllm.speech.recordings import check_recordings
from stokehold_worker.engine.vllm.tokens import chat_texts


async def run_token_task(serving: Serving, request: PoolRequest, context: Context) -> Pooling:
    if serving.tokens.tokenizer is None:
        raise InvalidRequest(f"this model has no tokenizer, so it cannot {request.task}")
    call, handler = Call(serving, request.params, context), serving.handlers.serving_tokenization
    with call.refusals():
        if request.task == "tokenize":
            create, body = handler.create_tokenize, await _tokenize_body(call, request)
        else:
            serving.tokens.check_decodable(request.input["tokens"])
            create, body = handler.create_detokenize, call.body(DetokenizeRequest, request.input)
        async with call.tokenizer_slot():
            response = accepted(await create(body, None))
    return Pooling(str(request.task), response.model_dump(), prompt_tokens=[0])  # the model read none


async def _tokenize_body(call: Call, request: PoolRequest) -> Any:
    fields, serving = dict(request.input), call.serving
    if request.params.add_special_tokens is not None:
        fields["add_special_tokens"] = request.params.add_special_tokens
    if "prompt" in fields:
        serving.tokens.check_size([fields["prompt"]])
        return call.body(TokenizeCompletionRequest, fields)
    messages = fields["messages"] = await serving.access.inline_media(fields["messages"])
    await check_recordings(serving, messages)
    serving.tokens.check_size(chat_texts(messages, fields.get("tools"), fields.get("chat_template_kwargs")))
    if fields.get("continue_final_message"):
        fields.setdefault("add_generation_prompt", False)
    return call.body(TokenizeChatRequest, fields)
