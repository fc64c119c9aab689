"""Which models exist, which of them owns a name, and which queues belong to none."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

import orjson

from stokehold_core.connection import text, translating
from stokehold_core.jobs.status import UnownedQueue
from stokehold_core.store.records import Registration
from stokehold_core.store.scripts import Scripts


class Registry:
    run: Scripts
    # By model: its registration, and when this store first sent that.
    _last_registered: Mapping[str, tuple[str, str]] = MappingProxyType({})

    @translating
    async def register(self, models: Iterable[Registration]) -> None:
        """Repeating a registration does not make it newer: it takes no alias back, and undoes no removal."""
        entries = {}
        for model in models:
            registration = model.model_dump_json()
            last, since = self._last_registered.get(model.name, ("", ""))
            entries[model.name] = registration, since if registration == last else ""
        now = text(await self.run("register", orjson.dumps(entries)))
        self._last_registered = {name: (sent, since or now) for name, (sent, since) in entries.items()}

    @translating
    async def models(self) -> list[Registration]:
        """Sorted by name. Each lists only the aliases that no newer registration has taken."""
        return parse_registrations(*await self.run("models"))

    @translating
    async def unowned_queues(self) -> list[UnownedQueue]:
        """Up to 100 of those found so far. Each call searches some more of Redis's keys."""
        found = await self.run("unowned")
        return [UnownedQueue(model=model.decode(errors="replace"), waiting=n) for model, n in sorted(found)]


def parse_registrations(stored: list[bytes], oldest_first: list[bytes]) -> list[Registration]:
    """From the values of the key `models`, and the members of `registered`."""
    recency = {text(name): rank for rank, name in enumerate(oldest_first)}
    models = sorted(map(Registration.model_validate_json, stored), key=lambda model: model.name)
    owners: dict[str, str] = {}
    for model in sorted(models, key=lambda model: recency.get(model.name, -1)):
        owners |= dict.fromkeys([model.name, *model.aliases], model.name)
    return [
        model.model_copy(update={"aliases": [name for name in model.aliases if owners[name] == model.name]})
        for model in models
    ]


def by_name(models: list[Registration]) -> dict[str, Registration]:
    """The model that each name or alias stands for, from what `Registry.models` returns."""
    # An alias that is also a model's name is still listed only if it is the newer of the two.
    aliases = {alias: model for model in models for alias in model.aliases}
    return {model.name: model for model in models} | aliases
