"""A generator's prompts and conversations to token ids, on many cores and with none of vLLM's Python."""

import inspect
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.platforms import current_platform
from vllm.renderers import hf

from stokehold_core.jobs.params import GenerateParams
from stokehold_worker.engine.vllm.tokenizing.batch import LONGEST_TEXT, SAMPLES, BatchTokenizer
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded
from stokehold_worker.engine.vllm.tokenizing.text import ChatTemplate, Inputs, Options
from stokehold_worker.engine.vllm.tokens import Tokens

logger = logging.getLogger(__name__)

_ROLES = ("system", "user", "assistant")
_TEMPLATE_PARAMS = ("add_generation_prompt", "chat_template_kwargs", "reasoning_effort")
_SAMPLE_ROLES = [["user"], ["system", "user"], ["user", "assistant", "user"]]


class PromptTokenizer:
    """It takes plain inputs that fit, and may cut a text. `Tokens.fit` and `prepare_chat` get the rest."""

    def __init__(self, tokens: Tokens, renderer: Any) -> None:
        """`renderer` is what vLLM's chat handler renders with."""
        self._tokens, self._renderer = tokens, renderer
        self._batches = BatchTokenizer(tokens, on_gpu=not current_platform.is_cpu(), for_generator=True)
        self._template_for = lru_cache(maxsize=16)(self._template)
        self._renders_chats = False

    async def start(self) -> None:
        """Renders conversations from now on, if it gives vLLM's tokens for the samples."""
        plain_renderer = type(self._renderer.renderer) is hf.HfRenderer and not self._renderer.use_harmony
        self._renders_chats = plain_renderer and not self._renderer.model_config.is_multimodal_model
        chats = [
            [{"role": role, "content": SAMPLES[turn]} for turn, role in enumerate(roles)]
            for roles in _SAMPLE_ROLES
        ]
        rendered = await self.encode(chats, GenerateParams(), reserved=0, priority=0)
        ours = [(chat, ids.tolist()) for chat, ids in zip(chats, rendered.rows(), strict=True) if len(ids)]
        self._renders_chats = bool(ours) and all([ids == await self._stock_ids(chat) for chat, ids in ours])
        logger.info("chats are rendered %s", "in processes" if self._renders_chats else "by vLLM, on threads")

    async def encode(
        self, inputs: list[Any], params: GenerateParams, reserved: int, priority: int, may_cut: bool = False
    ) -> Encoded:
        """An input that it leaves gets no tokens. `reserved` is the room to leave for an answer."""
        room = self._tokens.room(reserved)
        keep = room if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        template = self._chat_template(params) if any(isinstance(one, list) for one in inputs) else None
        is_plain = _is_plain_chat if template else _is_plain_text
        taken_at = np.flatnonzero([self._batches.is_quick and is_plain(one) for one in inputs])
        lengths = np.zeros(len(inputs), np.int32)
        if not len(taken_at):
            return Encoded(np.zeros(0, np.int32), lengths, lengths)
        # A chat template writes its own special tokens.
        special = not template if params.add_special_tokens is None else params.add_special_tokens
        cut_to = keep if may_cut and not template else None  # a conversation is cut by its turns
        options = Options(cut_to, params.truncation_side, special, self._tokens.lower_case, chat=template)
        plain = Inputs([inputs[index] for index in taken_at])
        encoded = await self._batches.encode_quickly(plain, options, priority)
        fits = encoded.lengths <= min(room, keep or room)
        lengths[taken_at] = encoded.lengths * fits
        return Encoded(encoded.only(fits).ids, lengths, lengths, taken_at[encoded.truncated].tolist())

    async def close(self) -> None:
        await self._batches.close()

    def _chat_template(self, params: GenerateParams) -> ChatTemplate | None:
        needs_vllm = params.tools or params.tool_choice or params.continue_final_message or params.extra
        if needs_vllm or not self._renders_chats:
            return None
        given = {name: value for name in _TEMPLATE_PARAMS if (value := getattr(params, name)) is not None}
        try:
            return self._template_for(orjson.dumps(given))
        except (TypeError, ValueError):  # a bad parameter, which vLLM then names, or a newer vLLM
            return None

    def _template(self, given: bytes) -> ChatTemplate | None:
        renderer, tokenizer = self._renderer, self._tokens.tokenizer
        request, model = ChatCompletionRequest(messages=[], **orjson.loads(given)), renderer.model_config
        own = renderer.default_chat_template_kwargs | (request.chat_template_kwargs or {})
        text = hf.resolve_chat_template(tokenizer, renderer.chat_template, None, model_config=model)
        # A name that transformers takes for itself is no variable of the template.
        if not text or own.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys():
            return None
        params = request.build_chat_params(text, "auto").with_defaults(renderer.default_chat_template_kwargs)
        variables = hf.resolve_chat_template_kwargs(tokenizer, text, params.chat_template_kwargs)
        form = hf.resolve_chat_template_content_format(
            text, None, renderer.chat_template_content_format, tokenizer, model_config=model
        )
        return ChatTemplate(text, tokenizer.special_tokens_map | variables, takes_parts=form == "openai")

    async def _stock_ids(self, chat: list[dict[str, str]]) -> list[int]:
        _, [prompt] = await self._renderer.render_chat(ChatCompletionRequest(messages=chat))
        return list(prompt["prompt_token_ids"])


@asynccontextmanager
async def prompt_tokenizer(tokens: Tokens, handlers: Any) -> AsyncIterator[PromptTokenizer]:
    prompts = PromptTokenizer(tokens, handlers.openai_serving_chat.online_renderer)
    try:
        await prompts.start()
        yield prompts
    finally:
        await prompts.close()


def _is_plain_text(input: object) -> bool:
    return isinstance(input, str) and 0 < len(input) <= LONGEST_TEXT


def _is_plain_chat(input: object) -> bool:
    return (
        isinstance(input, list)
        and all(
            isinstance(message, dict)
            and len(message) == 2
            and message.get("role") in _ROLES
            and _is_plain_text(message.get("content"))
            for message in input
        )
        and 0 < sum(len(message["content"]) for message in input) <= LONGEST_TEXT
    )
