"""Asks the fleet how a model counts tokens, so that a run needs none of the model's files to cut chunks."""

import asyncio
from typing import Any

from stokehold.bulk.dispatch import Dispatcher
from stokehold.bulk.options import PARAMS, RunOptions
from stokehold.bulk.read.prompts import as_chat
from stokehold.bulk.read.splitter import Splitter
from stokehold.bulk.read.splitters import ModelRoom
from stokehold_core.extras import require_modules
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import RowsResult

_ANSWER_SHARE = 4  # with no max_tokens, one part in so many of the model's length is left for the answer
_CHAT_MARGIN = 8  # tokens: a text's ends may be split otherwise inside a chat template, which may hold a date
_SHAPE_A_CHAT = ("tools", "chat_template_kwargs", "add_generation_prompt", "add_special_tokens", "lora")
_PROBE = "a"


async def ask_for_room(dispatcher: Dispatcher, model: str, options: RunOptions) -> ModelRoom:
    require_modules("tokenizers")
    assert options.task
    params = PARAMS[options.task].join(*options.params).given()
    if "input_type" in params:
        raise InvalidRequest("a chunk must leave room for its prompt, so give prompt_name, not input_type")
    result = await _ask(dispatcher, model, RowsRequest("tokenizer", [""], params))
    facts = result.outputs and result.outputs[0]
    assert facts
    splitter = await asyncio.to_thread(Splitter, facts["tokenizer"], facts["lower_case"])
    room = facts["max_model_len"]
    if options.task == "generate":
        room -= params.get("max_tokens") or room // _ANSWER_SHARE
    if params.get("truncate_prompt_tokens", -1) > 0:
        room = min(room, params["truncate_prompt_tokens"])
    if options.wraps_texts:
        room -= await _chat_tokens(dispatcher, model, options, params) - splitter.count(_PROBE) + _CHAT_MARGIN
    elif params.get("add_special_tokens") is not False:
        room -= splitter.count(_PROBE, special=True) - splitter.count(_PROBE)
    if room < 1:
        raise InvalidRequest(
            f"model {model} has no room for a chunk: lower max_tokens, or shorten the prompt"
        )
    return ModelRoom(facts["tokenizer"], room, facts["prefix"], facts["lower_case"])


async def _chat_tokens(
    dispatcher: Dispatcher, model: str, options: RunOptions, params: dict[str, Any]
) -> int:
    """The length of the shortest conversation, as the engine itself writes it."""
    shaping = {name: params[name] for name in _SHAPE_A_CHAT if name in params}
    request = RowsRequest("generate", [as_chat(_PROBE, options.system)], shaping | {"max_tokens": 1})
    return (await _ask(dispatcher, model, request)).prompt_tokens[0]


async def _ask(dispatcher: Dispatcher, model: str, request: RowsRequest) -> RowsResult:
    refusal = f"cannot cut chunks for model {model}"
    try:
        result = await dispatcher.answer(model, request)
    except InvalidRequest as error:
        raise InvalidRequest(f"{refusal}: {error}") from None
    await dispatcher.free_read()
    if result.errors:
        raise InvalidRequest(f"{refusal}: {result.errors[0].message}")
    return result
