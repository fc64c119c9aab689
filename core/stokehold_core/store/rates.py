"""Tenants' request rates, which all gateways share."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from stokehold_core.connection import translating
from stokehold_core.store.scripts import Scripts
from stokehold_core.store.store import Store


class Spending(NamedTuple):
    tenant: str
    per_minute: int
    requests: int


class Rates:
    """A tenant may spend a minute's requests at once, and earns them back evenly."""

    def __init__(self, store: Store) -> None:
        self._run = Scripts(store.redis)

    @translating
    async def spend(self, spendings: Sequence[Spending]) -> list[float]:
        """For each, 0 if it may pass, or the seconds until it could."""
        waits = await self._run("rate", *chain.from_iterable(spendings))
        return [milliseconds / 1000 for milliseconds in waits]
