"""Chores that every supervisor and gateway runs, so that they go on with no worker up."""

import asyncio
import logging
from collections.abc import Callable

from stokehold_core.jobs.errors import StoreError, Unavailable
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store import Store
from stokehold_core.store.records import Registration

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.5  # upkeep.lua takes a silence of over twice this for an outage


async def register(store: Store, fleet: Fleet) -> None:
    """Make the fleet's models known to clients."""
    await store.register(registrations(fleet))


def registrations(fleet: Fleet) -> list[Registration]:
    return [
        Registration(
            name=model.name,
            source=model.model,
            aliases=model.aliases,
            max_backlog=model.max_backlog,
            result_seconds=model.result_seconds,
            allow_extra=model.allow_extra,
            allow_webhooks=fleet.webhooks.allow,
        )
        for model in fleet.models.values()
    ]


async def keep_up(store: Store, current: Callable[[], Fleet]) -> None:
    """Run until cancelled, through any outage of Redis. One that is too old or a cluster ends it."""
    async with asyncio.TaskGroup() as chores:
        chores.create_task(_tend_jobs(store, current))
        while True:
            settings, sending = current().webhooks, None
            if settings.allow:
                # Imported late, because its libraries are not part of the light client.
                from stokehold_core.services.webhooks import Sender

                sending = chores.create_task(Sender(store, settings).run())
            while current().webhooks == settings:
                await asyncio.sleep(_INTERVAL_SECONDS)
            if sending:
                sending.cancel()  # a webhook that was under way is sent again


async def _tend_jobs(store: Store, current: Callable[[], Fleet]) -> None:
    default = ModelSettings.model_fields["lease_seconds"].default
    connected: bool | None = None
    last_error = ""
    while True:
        fleet = current()
        lease_seconds = max((model.lease_seconds for model in fleet.models.values()), default=default)
        try:
            await register(store, fleet)  # every time, since Redis may have been wiped
            returned = await store.upkeep(lease_seconds)
            if returned:
                logger.warning("a worker fell silent; %d of its jobs went back to the queue", returned)
            if not connected:
                for risk in await store.risks():
                    logger.warning("%s", risk)
            connected, last_error = True, ""
        except StoreError as error:
            if str(error) != last_error:
                logger.error("%s", error)
            last_error = str(error)
        except Unavailable as error:
            if connected is not False:
                logger.warning("%s; waiting for it", error)
            connected = False
        await asyncio.sleep(_INTERVAL_SECONDS)
