"""Where a run goes: to the running stack if that has the model, or else to a stack that the client starts."""

import asyncio
import os
from collections import ChainMap
from typing import Any

from stokehold.bulk.builder import sink_for
from stokehold.bulk.builder.inputs import Sink, parse_options
from stokehold.bulk.interrupts import until_either_ends
from stokehold.bulk.options import RunOptions
from stokehold.bulk.preflight import check_run
from stokehold.bulk.run import Run
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.link import Link
from stokehold.session import Session
from stokehold.temporary import TemporaryStack, TemporaryStacks
from stokehold_core import extras
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError, Unavailable, UnknownModel
from stokehold_core.jobs.validation import unknown
from stokehold_core.logs import note
from stokehold_core.services.upkeep import registrations
from stokehold_core.settings.fleet import Fleet, load_fleet
from stokehold_core.store.registry import by_name

Names = dict[str | None, str | None]  # a stack's name for each model that the steps name


async def run_dataset(
    link: Link,
    stacks: TemporaryStacks,
    data: Any,
    output: Any,
    on_progress: OnProgress,
    given: dict[str, Any],
) -> RunSummary:
    fleet_file = given.pop("fleet", None)
    options = await asyncio.to_thread(parse_options, data, given)
    if output is None and not options.preview:
        raise InvalidRequest("name the output, or ask for a preview")
    sink = await asyncio.to_thread(sink_for, output, options)
    return await Launch(data, sink, options, fleet_file, on_progress).to_the_end(link, stacks)


class Launch:
    run: Run  # once it has begun

    def __init__(
        self, data: Any, sink: Sink, options: RunOptions, fleet_file: Any, on_progress: OnProgress
    ) -> None:
        self._data, self._sink, self._options, self._on_progress = data, sink, options, on_progress
        self._has_fleet_file = fleet_file is not None
        self._given = list(dict.fromkeys(step.model for step in options.model_steps.values()))
        own = _startable(self._given, fleet_file)
        self._names: Names = {name: min(models) if len(models) == 1 else None for name, models in own.items()}
        self._fleet = Fleet(models=dict(ChainMap(*reversed(own.values())))) if own else None
        self._are_folders = all(name and os.path.exists(name) for name in self._given)
        are_sources = all(name and ("/" in name or os.path.exists(name)) for name in self._given)
        self._are_sources = self._has_fleet_file or are_sources

    async def to_the_end(self, link: Link, stacks: TemporaryStacks) -> RunSummary:
        if self._fleet and stacks.is_warm(self._fleet):
            return await self._on_temporary_stack(stacks, self._fleet, None)
        try:
            session = link.session()
            names = {name: await self._find_in(session, name) for name in self._given}
        except (Unavailable, UnknownModel) as error:
            # Beside a running stack, a plain word is a misspelt name.
            may_start = not link.is_named if isinstance(error, Unavailable) else self._are_sources
            if not (self._fleet and may_start):
                raise
            return await self._on_temporary_stack(stacks, self._fleet, error)
        return await self._on(session, names)

    async def _find_in(self, session: Session, name: str | None) -> str | None:
        """The running stack's name for the model. Batch lines may need none."""
        models = self._fleet.models if self._fleet else {}
        if self._has_fleet_file:
            for model in models.values():  # the name alone would not do: another `chat` may be another model
                if (await session.model(model.name)).source != model.model:
                    raise UnknownModel(f"the running stack's {model.name} is not {model.model}")
            return self._names[name]
        try:
            return name and (await session.model(name)).name
        except UnknownModel:
            own = models.get(self._names[name] or "") if models else None
            for running in await session.store.models():
                if running.source in (name, own and own.model):
                    return running.name
            raise

    async def _on_temporary_stack(
        self, stacks: TemporaryStacks, fleet: Fleet, absence: StokeholdError | None
    ) -> RunSummary:
        """`absence` is why the running stack would not do, if it was asked."""
        options, models = self._with_models(self._names), by_name(registrations(fleet))
        workloads = await asyncio.to_thread(check_run, self._data, self._sink, options, models)
        async with stacks.using(fleet, workloads) as stack:
            if not stack.is_sound:
                await self._start(stack, absence)
            working = asyncio.create_task(self._on(stack.link.session(), self._names))
            await until_either_ends(working, watching := asyncio.create_task(stack.watch()))
            if not watching.cancelled():
                if not working.cancelled():
                    working.exception()  # it follows from the stack's end, which is the better cause
                watching.result()
            return working.result()

    async def _start(self, stack: TemporaryStack, absence: StokeholdError | None) -> None:
        is_beside_a_stack = isinstance(absence, UnknownModel)
        reason = "the running stack lacks it" if is_beside_a_stack else "no stack is running"
        try:
            extras.require("worker", part_of="vllm")
            if stack.runs == 1:
                note(f"starting {', '.join(stack.fleet.models)} here, since {reason}")
            await stack.wait_until_warm()
        except StokeholdError as error:
            may_be_a_name = not (self._has_fleet_file or self._are_folders)
            if absence and may_be_a_name and (is_beside_a_stack or not self._are_sources):
                raise type(absence)(f"{absence}\nnor could it be started here: {error}") from error
            raise

    async def _on(self, session: Session, names: Names) -> RunSummary:
        self.run = Run(session, self._sink, self._with_models(names), self._on_progress)
        return await self.run.to_the_end(self._data)

    def _with_models(self, names: Names) -> RunOptions:
        """The options, with each step's model under the stack's own name for it."""
        steps = self._options.model_steps.items()
        renamed = {name: step.model_copy(update={"model": names[step.model]}) for name, step in steps}
        return self._options.model_copy(update={"steps": {**self._options.steps, **renamed}})


def _startable(names: list[str | None], fleet_file: Any) -> dict[str | None, dict[str, Any]]:
    """The settings of the models that each name stands for. It is empty if any cannot be started."""
    if fleet_file is not None:
        fleet = load_fleet(fleet_file)
        return {name: _chosen(fleet, name) for name in names}
    try:
        return {name: _chosen(load_fleet(name or ""), None) for name in names}
    except InvalidRequest:  # it can still be a running stack's name or alias
        return {}


def _chosen(fleet: Fleet, name: str | None) -> dict[str, Any]:
    """The fleet's one model of this name, alias or source; with no name, all its models."""
    if not fleet.models:
        raise InvalidRequest('the fleet has no model: add a table such as [models.chat] with model = "..."')
    if not name:
        return fleet.models
    known = registrations(fleet)
    names = {model.source: model for model in known} | by_name(known)
    if name not in names:
        raise UnknownModel(f"{unknown('model', name, names)} (the fleet file has: {', '.join(fleet.models)})")
    return {names[name].name: fleet.models[names[name].name]}
