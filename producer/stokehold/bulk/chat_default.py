"""Whether a run that does not say so sends its texts as chats."""

import asyncio
from typing import Any

from stokehold.bulk.dispatch import Dispatcher
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preflight import check_run, earlier_settings
from stokehold.bulk.write.output import Output
from stokehold.session import Session
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.store.registry import by_name


async def with_chat_default(
    session: Session, dispatcher: Dispatcher, data: Any, output: Output, options: RunOptions
) -> RunOptions:
    """An output goes on as it began. A new one, or one with another model, follows the model."""
    if not (options.model and options.leaves_chat_open):
        return options
    model = await session.model(options.model)
    # The model's last known engine would not do: its name may have been given to another model since.
    workers = [worker for status in await session.store.survey(model.name) for worker in status.workers]
    known = {worker.engine.has_chat_template for worker in workers if worker.engine} - {None}
    earlier = await asyncio.to_thread(earlier_settings, output, options)
    if earlier.get("task") == "generate" and earlier["model's source"] == model.source:
        # A run that asked in vain for a chat must not bind the next one.
        is_chat = bool(earlier["chat"] or earlier["system"]) and all(known)
    elif known:
        is_chat = all(known)
    else:
        models = by_name(await session.store.models())
        await asyncio.to_thread(check_run, data, output.place, options, models)  # before a long wait
        is_chat = await _ask_a_worker(dispatcher, model.name)
    return options.model_copy(update={"chat_by_default": is_chat})


async def _ask_a_worker(dispatcher: Dispatcher, model: str) -> bool:
    """As a task, since a backlog is what wakes a model or scales it from zero."""
    result = await dispatcher.answer(model, RowsRequest("engine", [""]))
    await dispatcher.free_read()
    if not (result.outputs and result.outputs[0]):
        raise InvalidRequest(f"model {model} did not say if it has a chat template: give chat or no-chat")
    return bool(result.outputs[0]["has_chat_template"])
