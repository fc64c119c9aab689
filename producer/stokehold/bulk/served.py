"""What only the fleet can tell of a step's model: its task, its chat template and how it counts tokens."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stokehold.bulk.interrupts import alongside
from stokehold.bulk.options import PARAMS, ModelOptions, RunOptions
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.steps.model.prompts import as_chat
from stokehold.bulk.steps.split import TokenBudget
from stokehold.bulk.steps.split.splitter import Splitter
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.session import Session
from stokehold_core.extras import require_modules
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.requests import Kind, RowsRequest
from stokehold_core.store.records import Registration

_TASK_OF_KINDS: dict[tuple[str, ...], Kind] = {
    ("generate",): "generate",
    ("embed", "pool"): "embed",
    ("pool",): "pool",
}
_ANSWER_SHARE = 4  # with no max_tokens, one part in so many of the model's length is left for the answer
_CHAT_MARGIN = 8  # tokens: a text's ends may be split otherwise inside a chat template, which may hold a date
_SHAPE_A_CHAT = ("tools", "chat_template_kwargs", "add_generation_prompt", "add_special_tokens", "lora")
_PROBE = "a"
_PATIENCE_SECONDS = 5

Models = Mapping[Any, Registration]  # a stack's, by name and alias, and by what the steps call them


@dataclass(frozen=True)
class Served:
    """How a step is served. Batch lines may have no model and no task."""

    model: Registration | None = None
    task: Kind | None = None
    is_chat: bool = False
    budget: TokenBudget | None = None  # for the step whose texts are cut into chunks
    revision: str | None = None
    slots: int = 0  # of all the workers that are up
    is_guess: bool = False  # the model is not up, and may have another task


def expected(options: RunOptions, models: Models, earlier: Origin | None) -> dict[str, Served]:
    """Before the models are up. A task follows from an earlier run, or else from the parameters."""
    served = {}
    for name, step in options.model_steps.items():
        model, was = models.get(step.model), earlier.settings_of(name) if earlier else {}
        tasks = [step.task]
        if model and not step.task:
            tasks = [task for task in PARAMS if (was.get("model"), was.get("task")) == (model.name, task)]
            tasks = tasks or [task for task in PARAMS if _takes(task, step)] or [*PARAMS]
        is_chat = was.get("chat") if _leaves_chat_open(options, name, tasks[0]) else step.chat
        served[name] = Served(model, tasks[0], bool(is_chat), is_guess=len(tasks) > 1)
    return served


def _takes(task: Kind, step: ModelOptions) -> bool:
    try:
        PARAMS[task].join(*step.params)
    except InvalidRequest:
        return False
    return True


def _leaves_chat_open(options: RunOptions, name: str, task: Kind | None) -> bool:
    """A plain run's media are always in a message, and only a plain text can be echoed."""
    step = options.model_steps[name]
    if task != "generate" or step.chat is not None or step.system:
        return False
    has_media = options.images or options.image_column or options.audio
    return not ((has_media and not name) or GenerateParams.join(*step.params).echoes)


@dataclass
class Inquiry:
    """`check` refuses what the run would refuse, and comes before a long wait for a worker."""

    session: Session
    options: RunOptions
    earlier: Origin | None
    check: Callable[[], object]
    on_progress: OnProgress

    async def of_steps(self, models: Models) -> dict[str, Served]:
        steps = self.options.model_steps
        served = {name: await self._of(name, step, models.get(step.model)) for name, step in steps.items()}
        name, first = next(iter(served.items()))
        if self.options.chunk_tokens and first.model and first.task:
            budget = await self._budget(first.model.name, first.task, steps[name], is_chat=first.is_chat)
            served[name] = replace(first, budget=budget)
        return served

    async def _of(self, name: str, step: ModelOptions, model: Registration | None) -> Served:
        if not model:
            return Served(task=step.task)
        [status] = await self.session.store.survey(model.name)
        kinds = tuple(status.engine.kinds) if status.engine else ()
        task = step.task or _TASK_OF_KINDS.get(kinds)
        if task and kinds and task not in kinds:
            raise InvalidRequest(f"model {model.name} cannot {task}; it can {' and '.join(kinds)}")
        # The model's last known engine would not do: its name may have been given to another model since.
        engines = [worker.engine for worker in status.workers if worker.engine]
        is_chat = bool(step.chat)
        if _leaves_chat_open(self.options, name, task):
            is_chat = await self._is_chat(name, model, {each.has_chat_template for each in engines} - {None})
        revision = status.engine.revision if status.engine else None
        return Served(model, task, is_chat, None, revision, sum(engine.slots for engine in engines))

    async def _is_chat(self, step: str, model: Registration, known: set[bool | None]) -> bool:
        """An output goes on as it began. A new one, or one with another model, follows the model."""
        earlier = self.earlier.settings_of(step) if self.earlier else {}
        if earlier.get("task") == "generate" and earlier["model's source"] == model.source:
            # A run that asked in vain for a chat must not bind the next one.
            return bool(earlier["chat"] or earlier["system"]) and all(known)
        if known:
            return all(known)
        await asyncio.to_thread(self.check)
        # As a task, since a backlog is what wakes a model or scales it from zero.
        fault = f"model {model.name} did not say if it has a chat template, so give chat or no-chat"
        return bool((await self._ask(model.name, RowsRequest("engine", [""]), fault))["has_chat_template"])

    async def _budget(self, model: str, task: Kind, step: ModelOptions, *, is_chat: bool) -> TokenBudget:
        """The run needs none of the model's files."""
        require_modules("tokenizers")
        params = PARAMS[task].join(*step.params).given()
        if "input_type" in params:
            raise InvalidRequest("a chunk leaves room for its prompt, so give prompt_name, not input_type")
        fault = f"cannot cut chunks for model {model}"
        facts = await self._ask(model, RowsRequest("tokenizer", [""], params), fault)
        splitter = await asyncio.to_thread(Splitter, facts["tokenizer"], facts["lower_case"])
        tokens = facts["max_model_len"]
        if task == "generate":
            tokens -= params.get("max_tokens") or tokens // _ANSWER_SHARE
        if params.get("truncate_prompt_tokens", -1) > 0:
            tokens = min(tokens, params["truncate_prompt_tokens"])
        if is_chat or step.system:  # less the shortest conversation, as the engine itself writes it
            shaping = {name: params[name] for name in _SHAPE_A_CHAT if name in params} | {"max_tokens": 1}
            chat = RowsRequest("generate", [as_chat(_PROBE, step.system)], shaping)
            tokens -= (
                (await self._ask(model, chat, fault))["prompt_tokens"] - splitter.count(_PROBE) + _CHAT_MARGIN
            )
        elif params.get("add_special_tokens") is not False:
            tokens -= splitter.count(_PROBE, special=True) - splitter.count(_PROBE)
        if tokens < 1:
            raise InvalidRequest(
                f"model {model} has no room for a chunk: lower max_tokens, or shorten the prompt"
            )
        return TokenBudget(facts["tokenizer"], tokens, facts["prefix"], facts["lower_case"])

    async def _ask(self, model: str, request: RowsRequest, fault: str) -> dict[str, Any]:
        """The output of its one row."""

        async def say_why_it_waits() -> None:
            await asyncio.sleep(_PATIENCE_SECONDS)
            if self.on_progress:
                waiting = f"no worker is ready for model {model}"
                self.on_progress(RunSummary(seconds=_PATIENCE_SECONDS, waiting=waiting))

        dispatcher = Dispatcher(self.session, self.options.tenant)
        try:
            result = await alongside(dispatcher.answer(model, request), say_why_it_waits())
            for failure in result.errors.values():
                raise InvalidRequest(failure.message)
        except InvalidRequest as error:
            raise InvalidRequest(f"{fault}: {error}") from None
        finally:
            await dispatcher.close()
        [output] = filter(None, result.outputs or ())
        return output | {"prompt_tokens": result.prompt_tokens[0]}
