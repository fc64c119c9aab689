"""Turns a conversation into a prompt that fits the model, with vLLM's own code for chat templates."""

from dataclasses import dataclass, replace
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.inputs import tokens_input
from vllm.renderers.hf import ChatTemplateResolutionError

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import Conversation
from stokehold_worker.engine.truncation import Truncation
from stokehold_worker.engine.vllm.call import Call, accepted
from stokehold_worker.engine.vllm.generating.sampling import sampling_fields
from stokehold_worker.engine.vllm.speech.recordings import check_recordings
from stokehold_worker.engine.vllm.tokens import chat_texts


class NoChatTemplate(InvalidRequest):
    pass


class _UncutRequest(ChatCompletionRequest):  # type: ignore[misc]
    def build_tok_params(self, model_config: Any) -> Any:
        """vLLM stops counting at the model's limit, and we need to know how much to cut."""
        return replace(super().build_tok_params(model_config), max_total_tokens=2**31)


@dataclass(slots=True)
class Chat:
    body: Any  # vLLM's request
    rendered: Any  # what its handler's `render_chat_request` gives
    truncated: bool = False

    @property
    def prompt(self) -> Any:
        return self.rendered[1][0]

    @property
    def length(self) -> int:
        return len(self.prompt["prompt_token_ids"])


async def prepare_chat(call: Call, params: GenerateParams, conversation: Conversation, reserved: int) -> Chat:
    """`reserved` is the room to leave for an answer."""
    serving, tokens = call.serving, call.serving.tokens
    if tokens.tokenizer is None:
        raise NoChatTemplate("this model has no tokenizer, so it takes no conversation")
    room = tokens.room(reserved)
    keep = room if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
    messages = await serving.access.inline_media(conversation)
    await check_recordings(serving, messages)
    tokens.check_size(chat_texts(messages, params.tools, params.chat_template_kwargs))

    async def measure(messages: Conversation) -> int:
        return (await _render(call, params, messages)).length

    async def encode(text: str) -> list[int]:
        return await tokens.run(call.context.priority, len(text), tokens.plain_ids, text)

    chat = await _render(call, params, messages)
    if keep is not None and chat.length > keep:
        keeps_end = params.truncation_side != "right"
        truncation = Truncation(keep, keeps_end, measure, encode, tokens.tokenizer.decode)
        chat = await _render(call, params, await truncation.cut(messages, chat.length))
        chat.truncated = True
    if chat.length > room:
        raise tokens.too_long(f"{chat.length} tokens", reserved)
    return chat


async def _render(call: Call, params: GenerateParams, messages: Conversation) -> Chat:
    body = call.body(_UncutRequest, sampling_fields(params, chat=True) | {"messages": messages})
    renderer = call.serving.handlers.openai_serving_chat.online_renderer
    # vLLM lets a reasoning parser adjust the request while it renders.
    is_parsed = renderer.parser and renderer.parser.reasoning_parser_cls
    if not is_parsed and (ids := (await call.quick_ids(messages, params, reserved=0)).ids):
        return Chat(body, (messages, [tokens_input(ids, cache_salt=call.salt)]))
    table = f"[models.{call.serving.model.name}.engine]"
    try:
        async with call.tokenizer_slot():
            # The cache of images assumes that the engine gets every prompt, and this one may yet be cut.
            rendered = await renderer.render_chat(body, skip_mm_cache=bool(params.truncate_prompt_tokens))
        return Chat(body, accepted(rendered))
    except ChatTemplateResolutionError:
        raise NoChatTemplate(
            f"this model has no chat template: send a prompt, or set chat_template in {table}"
        ) from None
    except Exception as error:
        if "--tool-call-parser" not in str(error):
            raise
        raise InvalidRequest(
            f"this model has no parser for tool calls: set tool_call_parser, "
            f"and enable_auto_tool_choice = true, in {table}"
        ) from None
