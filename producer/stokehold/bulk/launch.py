"""Where a run goes: to the running stack if that has the model, or else to a stack that the client starts."""

import asyncio
import os
from collections import ChainMap
from typing import Any

from stokehold.bulk.builder import sink_for
from stokehold.bulk.builder.inputs import parse_options
from stokehold.bulk.interrupts import alongside
from stokehold.bulk.run import Run
from stokehold.bulk.served import Models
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
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store.records import Registration
from stokehold_core.store.registry import by_name

Settings = dict[str, ModelSettings]


async def run_dataset(
    link: Link,
    stacks: TemporaryStacks,
    data: Any,
    output: Any,
    on_progress: OnProgress,
    given: dict[str, Any],
) -> RunSummary:
    options = await asyncio.to_thread(parse_options, data, given)
    sink = await asyncio.to_thread(sink_for, output, options)
    return await launch(Run(data, sink, options, on_progress), link, stacks)


async def launch(run: Run, link: Link, stacks: TemporaryStacks) -> RunSummary:
    given = list(dict.fromkeys(step.model for step in run.options.model_steps.values()))
    own, has_file = _startable(given, run.options.fleet), bool(run.options.fleet)
    fleet, absence = Fleet(models=dict(ChainMap(*reversed(own.values())))), None
    are_folders = has_file or all(name and os.path.exists(name) for name in given)
    are_sources = has_file or all(name and ("/" in name or os.path.exists(name)) for name in given)
    if not (own and stacks.is_warm(fleet)):
        try:
            session = link.session()
            names = {name: await _running_name(session, name, own.get(name, {}), has_file) for name in given}
        except (Unavailable, UnknownModel) as error:
            # Beside a running stack, a plain word is a misspelt name.
            if not (own and (are_sources if isinstance(error, UnknownModel) else not link.is_named)):
                raise
            absence = error
        else:
            return await run.on(session, _also_called(names, await session.store.models()))

    models = _also_called({name: _only(chosen) for name, chosen in own.items()}, registrations(fleet))
    async with stacks.using(fleet, await asyncio.to_thread(run.check, models)) as stack:
        try:
            await _start(stack, absence)
        except StokeholdError as error:
            if absence and not (are_folders if isinstance(absence, UnknownModel) else are_sources):
                raise type(absence)(f"{absence}\nnor could it be started here: {error}") from error
            raise
        return await alongside(run.on(stack.link.session(), models), stack.watch())


async def _running_name(session: Session, name: str | None, own: Settings, has_file: bool) -> str | None:
    """The running stack's name for the model. Batch lines may need none."""
    if has_file:
        for model in own.values():  # the name alone would not do: another `chat` may be another model
            if (await session.model(model.name)).source != model.model:
                raise UnknownModel(f"the running stack's {model.name} is not {model.model}")
        return _only(own)
    try:
        return name and (await session.model(name)).name
    except UnknownModel:
        for running in await session.store.models():
            if running.source in (name, *(model.model for model in own.values())):
                return running.name
        raise


async def _start(stack: TemporaryStack, absence: StokeholdError | None) -> None:
    """`absence` is why the running stack would not do, if it was asked."""
    if stack.is_sound:
        return
    extras.require("worker", part_of="vllm")
    if stack.runs == 1:
        reason = "the running stack lacks it" if isinstance(absence, UnknownModel) else "no stack is running"
        note(f"starting {', '.join(stack.fleet.models)} here, since {reason}")
    await stack.wait_until_warm()


def _also_called(names: dict[str | None, str | None], models: list[Registration]) -> Models:
    known = by_name(models)
    return known | {name: known[own] for name, own in names.items() if own in known}


def _only(models: Settings) -> str | None:
    return min(models) if len(models) == 1 else None


def _startable(names: list[str | None], fleet_file: Any) -> dict[str | None, Settings]:
    """The models that each name stands for. It is empty if any cannot be started."""
    if fleet_file:
        fleet = load_fleet(fleet_file)
        return {name: _chosen(fleet, name) for name in names}
    try:
        return {name: _chosen(load_fleet(name or ""), None) for name in names}
    except InvalidRequest:  # it can still be a running stack's name or alias
        return {}


def _chosen(fleet: Fleet, name: str | None) -> Settings:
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
