"""A generator's quick tokeniser gives vLLM's tokens, and leaves to vLLM whatever it might get wrong."""

import logging
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from stokehold_core.jobs.params import GenerateParams
from tests.vllm.conftest import CHAT

pytestmark = pytest.mark.vllm
prompts = pytest.importorskip("stokehold_worker.engine.vllm.tokenizing.prompts")

WORDS = [
    "Bees",
    " make",
    "  honey.",
    "\n",
    " é,",
    " 東京",
    " 12",
    "<|im_end|>",
    " it's",
    " ",
    "</think>",
    " a",
]
# It reads a variable, changes the text of a message, and refuses some.
FUSSY = """{% for message in messages %}
{% if 'refuse me' in message.content %}{{ raise_exception('refused') }}{% endif %}
{{ bos_token }}{{ message.role }}: {{ message.content.split('</think>')[-1] | trim }}{% endfor %}
{% if add_generation_prompt %}assistant{% if enable_thinking is false %} at once{% endif %}:{% endif %}"""
IN_PARTS = (
    "{% for message in messages %}{% for part in message.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def llm():
    from vllm.config import ModelConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    config = VllmConfig(model_config=ModelConfig(CHAT, dtype="float32", max_model_len=2048))
    return SimpleNamespace(model_config=config.model_config, renderer=renderer_from_config(config))


@asynccontextmanager
async def tokenizing(llm, template=None):
    """Ours and vLLM's, as functions of inputs and parameters."""
    from vllm.renderers.online_renderer import OnlineRenderer

    options = {"request_logger": None, "chat_template": template, "chat_template_content_format": "auto"}
    renderer = OnlineRenderer(llm.model_config, llm.renderer, **options)
    handlers = SimpleNamespace(openai_serving_chat=SimpleNamespace(online_renderer=renderer))

    async def stock(chats, **params):
        requests = [prompts.ChatCompletionRequest(messages=chat, **params) for chat in chats]
        return [(await renderer.render_chat(request))[1][0]["prompt_token_ids"] for request in requests]

    async with prompts.prompt_tokenizer(prompts.Tokens(llm), handlers) as tokenizer:

        async def ours(inputs, reserved=0, may_cut=False, **params):
            encoded = await tokenizer.encode(inputs, GenerateParams(**params), reserved, 0, may_cut)
            return [ids.tolist() for ids in encoded.rows()]

        yield ours, stock


def texts(count):
    """They begin alike, up to a random place."""
    draw = random.Random(0)
    shared = draw.choices(WORDS, k=400)
    return ["".join(shared[: draw.randrange(400)] + draw.choices(WORDS, k=20)) for _ in range(count)]


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("template", [None, FUSSY, IN_PARTS], ids=["own", "fussy", "in-parts"])
async def test_conversations_get_the_tokens_that_vllm_gives(llm, template):
    chats = [[{"role": "system", "content": text}, *asking(text[::-1])] for text in texts(12)]
    settings = [{}, {"chat_template_kwargs": {"enable_thinking": False}}, {"add_generation_prompt": False}]
    async with tokenizing(llm, template) as (ours, stock):
        for params in [*settings, {"reasoning_effort": "none"}, {"add_special_tokens": True}]:
            assert await ours(chats, **params) == await stock(chats, **params)
        assert await ours([asking("Hi")]) == await stock([asking("Hi")])


async def test_texts_that_begin_alike_get_the_tokens_of_the_whole(llm):
    async with tokenizing(llm) as (ours, _):
        assert await ours(texts(100)) == llm.renderer.tokenizer(texts(100)).input_ids


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("keep", [-1, 20])
async def test_a_text_is_cut_as_on_the_ordinary_way(llm, keep, side):
    text, params = "".join(texts(20)), {"truncate_prompt_tokens": keep, "truncation_side": side}
    expected = prompts.Tokens(llm).fit(text, GenerateParams(**params), reserved=100)
    async with tokenizing(llm) as (ours, _):
        assert (await ours([text], 100, may_cut=True, **params), True) == ([expected.ids], expected.truncated)
        assert await ours([text], 100, **params) == [[]]


async def test_what_is_not_plain_or_does_not_fit_is_left_and_the_rest_keep_their_places(llm):
    in_parts, named = asking([{"type": "text", "text": "Hi"}]), [asking("Hi")[0] | {"name": "a"}]
    left = [asking("refuse me"), asking("word " * 2000), asking(""), in_parts, named, [5, 6]]
    async with tokenizing(llm, FUSSY) as (ours, stock):
        [expected] = await stock([asking("Hi")])
        assert await ours([*left, asking("Hi")], reserved=100) == [[]] * len(left) + [expected]
        for params in (
            {"truncate_prompt_tokens": len(expected) - 1},
            {"chat_template_kwargs": {"chat_template": "mine"}},
            {"reasoning_effort": "unheard of"},
            {"continue_final_message": True},
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
        ):
            assert await ours([asking("Hi")], **params) == [[]]


async def test_chats_stay_with_vllm_if_it_renders_them_otherwise(llm, monkeypatch, caplog):
    caplog.set_level(logging.INFO, prompts.__name__)
    apply = prompts.hf.safe_apply_chat_template
    monkeypatch.setattr(llm.renderer, "_apply_chat_template_async", _with_more(apply))
    async with tokenizing(llm) as (ours, _):
        assert await ours([asking("Hi")]) == [[]]
    assert "chats are rendered by vLLM" in caplog.text


def _with_more(apply):
    async def with_more(*args, **options):
        return apply(*args, **options) + "!"

    return with_more


def test_a_worker_renders_its_chats_itself(chat):
    assert "chats are rendered in processes" in chat.supervisor.log()
