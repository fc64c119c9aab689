"""Where a run goes: to the running stack if that has the model, or else to a stack that the client starts."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypeVar

from stokehold.bulk.options import RunOptions
from stokehold.link import Link
from stokehold.session import Session
from stokehold.temporary import TemporaryStack, TemporaryStacks
from stokehold_core import extras
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError, Unavailable, UnknownModel
from stokehold_core.jobs.requests import Kind
from stokehold_core.jobs.validation import unknown
from stokehold_core.logs import note
from stokehold_core.services.upkeep import registrations
from stokehold_core.settings.fleet import Fleet, load_fleet
from stokehold_core.settings.model import Workload
from stokehold_core.store.records import Registration
from stokehold_core.store.registry import by_name

T = TypeVar("T")

Check = Callable[[RunOptions, Mapping[str, Registration]], Workload | None]

_IMPLY_GENERATE = (
    "ask",
    "chat",
    "system",
    "labels",
    "schema",
    "json_schema",
    "images",
    "image_column",
    "audio",
)
_TASK_OF_KINDS: dict[tuple[str, ...], Kind] = {
    ("generate",): "generate",
    ("embed", "pool"): "embed",
    ("pool",): "pool",
}


class Launch(Generic[T]):
    """`work` is the run. `check` refuses what it would refuse, before a model is loaded for nothing."""

    def __init__(
        self, given: dict[str, Any], check: Check, work: Callable[[Session, RunOptions], Awaitable[T]]
    ) -> None:
        self._check, self._work = check, work
        given = dict(given)
        fleet_file = given.pop("fleet", None)
        given["task"] = given.get("task") or _task_implied_by(given)
        if isinstance(given.get("model"), os.PathLike):
            given["model"] = os.fspath(given["model"])
        self._options = RunOptions.of(given)
        self._name = self._options.model
        self._has_fleet_file = fleet_file is not None
        self._fleet = _chosen(load_fleet(fleet_file), self._name) if self._has_fleet_file else None

    async def run(self, link: Link, stacks: TemporaryStacks) -> T:
        fleet = self._fleet or self._fleet_of_named_model()
        if fleet and stacks.is_warm(fleet):
            return await self._on_temporary_stack(stacks, fleet, None)
        try:
            session = link.session()
            model = await self._find_in(session, fleet)
        except (Unavailable, UnknownModel) as error:
            if not (fleet and self._may_start(link, error)):
                raise
            return await self._on_temporary_stack(stacks, fleet, error)
        return await self._on(session, model)

    def _fleet_of_named_model(self) -> Fleet | None:
        try:
            return _chosen(load_fleet(self._name), None) if self._name else None
        except InvalidRequest:  # it can still be a running stack's name or alias
            return None

    async def _find_in(self, session: Session, fleet: Fleet | None) -> str | None:
        """The running stack's name for the model. Batch lines may need none."""
        if self._has_fleet_file and fleet:
            return await _find_fleet(session, fleet)
        if not self._name:
            return None
        try:
            return (await session.model(self._name)).name
        except UnknownModel:
            sources = {self._name, *(model.model for model in fleet.models.values())} if fleet else ()
            for running in await session.store.models():
                if running.source in sources:
                    return running.name
            raise

    def _may_start(self, link: Link, error: StokeholdError) -> bool:
        if isinstance(error, Unavailable):
            return not link.is_named
        return self._is_source  # beside a running stack, a plain word is a misspelt name

    @property
    def _is_source(self) -> bool:
        name = self._name or ""
        return self._has_fleet_file or "/" in name or os.path.exists(name)

    async def _on_temporary_stack(
        self, stacks: TemporaryStacks, fleet: Fleet, absence: StokeholdError | None
    ) -> T:
        """`absence` is why the running stack would not do, if it was asked."""
        model = _only_model(fleet)
        options = self._options.model_copy(update={"model": model})
        workload = await asyncio.to_thread(self._check, options, by_name(registrations(fleet)))
        async with stacks.using(fleet, dict.fromkeys(fleet.models, workload) if workload else None) as stack:
            if not stack.is_sound:
                await self._start(stack, absence)
            return await _until_either_ends(self._on(stack.link.session(), model), stack.watch())

    async def _start(self, stack: TemporaryStack, absence: StokeholdError | None) -> None:
        is_beside_a_stack = isinstance(absence, UnknownModel)
        reason = "the running stack lacks it" if is_beside_a_stack else "no stack is running"
        try:
            extras.require("worker", part_of="vllm")
            if stack.runs == 1:
                note(f"starting {', '.join(stack.fleet.models)} here, since {reason}")
            await stack.wait_until_warm()
        except StokeholdError as error:
            may_be_a_name = not (self._has_fleet_file or os.path.exists(self._name or ""))
            if absence and may_be_a_name and (is_beside_a_stack or not self._is_source):
                raise type(absence)(f"{absence}\nnor could it be started here: {error}") from error
            raise

    async def _on(self, session: Session, model: str | None) -> T:
        task = self._options.task
        if model and not task:
            engines = [status.engine for status in await session.store.survey(model) if status.engine]
            task = _TASK_OF_KINDS.get(tuple(engines[0].kinds)) if engines else None
        return await self._work(session, self._options.model_copy(update={"model": model, "task": task}))


def _task_implied_by(given: Mapping[str, Any]) -> Kind | None:
    if any(given.get(name) for name in _IMPLY_GENERATE):
        return "generate"
    return "embed" if given.get("dtype") == "float16" else None


def _chosen(fleet: Fleet, name: str | None) -> Fleet:
    """The fleet's one model of this name, alias or source; with no name, all its models."""
    if not fleet.models:
        raise InvalidRequest('the fleet has no model: add a table such as [models.chat] with model = "..."')
    if not name:
        return Fleet(models=fleet.models)
    known = registrations(fleet)
    names = {model.source: model for model in known} | by_name(known)
    if name not in names:
        raise UnknownModel(f"{unknown('model', name, names)} (the fleet file has: {', '.join(fleet.models)})")
    chosen = fleet.models[names[name].name]
    return Fleet(models={chosen.name: chosen})


def _only_model(fleet: Fleet) -> str | None:
    return next(iter(fleet.models)) if len(fleet.models) == 1 else None


async def _find_fleet(session: Session, fleet: Fleet) -> str | None:
    """The name alone would not do: another fleet's `chat` may be another model."""
    for model in fleet.models.values():
        if (await session.model(model.name)).source != model.model:
            raise UnknownModel(f"the running stack's {model.name} is not {model.model}")
    return _only_model(fleet)


async def _until_either_ends(work: Awaitable[T], watch: Awaitable[None]) -> T:
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(watch)
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait((working, watching))
    if not watching.cancelled():
        if not working.cancelled():
            working.exception()  # it follows from the stack's end, which is the better cause
        watching.result()
    return working.result()
