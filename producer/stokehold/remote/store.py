"""The store, as far as a key may use it."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from typing import NoReturn

from stokehold.remote.connection import Connection
from stokehold_core.jobs.errors import AccessDenied, InvalidRequest
from stokehold_core.jobs.status import FailedJob, ModelStatus, TenantUsage, UnownedQueue
from stokehold_core.store import Store
from stokehold_core.store.records import Registration, Snapshot

SUBSCRIBED = b"[]"  # the first of a stream's notifications
MAX_IDS = 1000  # in one call

_DENIED_PAUSE_SECONDS = 5  # a refused key seldom becomes good, so do not ask often


class GatewayStore(Store):
    """Each method here is one call to the gateway. Those of Store that are left out refuse to run."""

    def __init__(self, gateway: Connection) -> None:
        self.tenant = ""  # the key's, once `models` has been called
        self._gateway = gateway
        self._call = gateway.call

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("url", "redis", "_run", "_memory"):
            raise InvalidRequest("this cannot be done through a gateway: give the URL of the fleet's Redis")
        raise AttributeError(name)

    async def close(self) -> None:
        await self._gateway.close()

    async def models(self) -> list[Registration]:
        reply = await self._call("models")
        self.tenant = reply["tenant"]
        return list(map(Registration.model_validate, reply["models"]))

    async def survey(self, *names: str) -> list[ModelStatus]:
        return list(map(ModelStatus.model_validate, await self._call("survey", names=names)))

    async def read(self, jobs: Sequence[tuple[str, bool]], watcher: str = "") -> list[Snapshot | None]:
        found: list[Snapshot | None] = []
        while len(found) < len(jobs):  # a reply ends early rather than grow too large
            reply = await self._call("read", jobs=jobs[len(found) :], watcher=watcher)
            found += [job and Snapshot(job["record"], job["outcome"], job["deltas"]) for job in reply]
        return found

    async def listen(
        self, watcher: str, on_subscribed: Callable[[], None], on_message: Callable[[bytes], None]
    ) -> None:
        try:
            async with aclosing(self._gateway.events("listen", watcher=watcher)) as messages:
                async for message in messages:
                    on_subscribed() if message == SUBSCRIBED else on_message(message)
        except AccessDenied:
            on_subscribed()  # so that those who wait read their jobs, and are refused too
            await asyncio.sleep(_DENIED_PAUSE_SECONDS)

    async def cancel(self, job_id: str, call_name: str = "") -> bool:
        return bool(await self._call("cancel", id=job_id, call_name=call_name))

    async def forget(self, job_ids: Iterable[str], *, keep_failed: bool = False) -> None:
        ids = list(job_ids)
        for start in range(0, len(ids), MAX_IDS):
            await self._call("forget", ids=ids[start : start + MAX_IDS], keep_failed=keep_failed)

    async def failed(self, limit: int = 100) -> list[FailedJob]:
        return list(map(FailedJob.model_validate, await self._call("failed", limit=limit)))

    # The rest need an operator's key.

    async def usage(self, days: int = 30) -> list[TenantUsage]:
        return list(map(TenantUsage.model_validate, await self._call("usage", days=days)))

    async def unowned_queues(self) -> list[UnownedQueue]:
        return list(map(UnownedQueue.model_validate, await self._call("unowned_queues")))
