"""Cutting a conversation, for a model whose tokens are characters and whose template adds 10 to a message."""

import copy

import pytest

from stokehold import InvalidRequest
from stokehold_worker.engine.truncation import Truncation

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def chat(*messages):
    return [{"role": role, "content": content} for role, content in messages]


async def measure(messages):
    contents = [message["content"] or "" for message in messages]
    parts = [part for one in contents for part in ([one] if isinstance(one, str) else one)]
    return 10 * len(messages) + sum(
        len(one if isinstance(one, str) else one.get("text", "")) for one in parts
    )


async def cut(messages, keep, keeps_end=True):
    async def encode(text):
        return list(text)

    before = copy.deepcopy(messages)
    shortened = await Truncation(keep, keeps_end, measure, encode, "".join).cut(
        messages, await measure(messages)
    )
    assert messages == before and await measure(shortened) <= keep
    return shortened


SYSTEM, LAST = ("system", "rules"), ("user", "56789")
TALK = chat(SYSTEM, ("user", "abcde"), ("assistant", "fghij"), LAST)


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (58, [SYSTEM, ("user", "cde"), ("assistant", "fghij"), LAST]),
        (55, [SYSTEM, LAST]),
        (30, [SYSTEM, LAST]),
        (27, [SYSTEM, ("user", "89")]),
    ],
)
async def test_the_oldest_turn_is_cut_and_then_leaves(keep, kept):
    assert await cut(TALK, keep) == chat(*kept)


async def test_a_long_history_keeps_as_many_turns_as_fit_and_every_system_message():
    turns = [(role, f"{number:04}") for number in range(1000) for role in ("user", "assistant")]
    kept = await cut(chat(SYSTEM, *turns[:2], SYSTEM, *turns[2:], LAST), 45 + 3 * 28)
    assert kept == chat(SYSTEM, SYSTEM, *turns[-6:], LAST)


async def test_a_tools_long_result_is_cut_before_the_question_and_a_prefill_stays():
    def asked(result):
        return chat(("user", "why?"), ("assistant", None), ("tool", result), ("assistant", "Because it is"))

    assert await cut(asked("abcdefghijklmnop"), 63, keeps_end=False) == asked("abcdef")


async def test_images_and_short_parts_stay():
    def asked(document):
        return chat(("user", [{"type": "text", "text": document}, IMAGE, {"type": "text", "text": "why?"}]))

    assert await cut(asked("abcdefghij"), 20) == asked("efghij")


async def test_it_is_refused_if_none_of_the_users_text_would_be_left():
    with pytest.raises(InvalidRequest, match="cannot be cut to 25 tokens"):
        await cut(TALK, 25)
