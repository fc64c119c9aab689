"""Tells receivers that their jobs have ended: at least once, signed in the Standard Webhooks format."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
import orjson
from standardwebhooks import Webhook

from stokehold_core.allowlist import url_is_listed
from stokehold_core.coroutines import wait_at_most
from stokehold_core.http_client import as_written, new_client
from stokehold_core.jobs.errors import StoreError, Unavailable
from stokehold_core.settings.webhooks import WebhookSettings
from stokehold_core.store import Store
from stokehold_core.store.webhooks import Delivery, Outbox

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_PER_RECEIVER = 16  # tries in flight from one sender
_MAX_RETRY_AFTER_SECONDS = 8 * 3600  # as long as the longest pause of the default schedule


class _Problem(NamedTuple):
    cause: str
    is_final: bool = False
    retry_after: float = 0  # seconds, if the receiver asked for a pause


@contextmanager
def _outlasting_redis() -> Iterator[None]:
    try:
        yield
    except Unavailable:
        pass  # upkeep reports the outage
    except StoreError as error:
        logger.error("%s", error)


class Sender:
    def __init__(self, store: Store, settings: WebhookSettings) -> None:
        self._outbox = Outbox(store.redis, settings)
        self._settings = settings
        self._in_flight: Counter[str] = Counter()
        self._room_made = asyncio.Event()

    async def run(self) -> None:
        """Run until cancelled, through any outage of Redis."""
        self._http = new_client(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)
        async with self._http, asyncio.TaskGroup() as tries:
            while True:
                self._room_made.clear()
                with _outlasting_redis():
                    due = await self._outbox.claim(self._in_flight, _PER_RECEIVER)
                    if due.dropped:
                        logger.error(
                            "%d webhooks were dropped: too many waited, or for too long", due.dropped
                        )
                    for delivery in due.deliveries:
                        self._in_flight[delivery.receiver] += 1
                        tries.create_task(self._try(delivery))
                    if due.more:
                        continue
                await wait_at_most(_POLL_SECONDS, self._room_made)

    async def _try(self, delivery: Delivery) -> None:
        problem = await self._post(delivery)
        pauses = self._settings.retry_seconds[delivery.tries :]
        retry_in = None
        if problem and pauses and not problem.is_final:
            retry_in = max(pauses[0] * random.uniform(0.9, 1.1), problem.retry_after)
        if problem:
            logger.log(
                logging.WARNING if retry_in else logging.ERROR,
                "the webhook of job %s to %s failed: %s; %s",
                delivery.id,
                delivery.receiver,
                problem.cause,
                f"trying again in {retry_in:.0f} s" if retry_in else "giving up",
            )
        with _outlasting_redis():  # if this fails, it is sent again
            await self._outbox.settle(delivery, retry_in)
        self._in_flight -= Counter([delivery.receiver])
        self._room_made.set()

    async def _post(self, delivery: Delivery) -> _Problem | None:
        if not url_is_listed(delivery.url, self._settings.allow):
            return _Problem("[webhooks] allow does not list it")
        body, timeout = _event(delivery), aiohttp.ClientTimeout(self._settings.timeout_seconds)
        headers = self._signed_headers(delivery, body)
        try:
            async with self._http.post(
                as_written(delivery.url), data=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as reply:
                if 200 <= reply.status < 300:  # the rest of the reply does not matter
                    return None
                pause = _retry_after(reply.headers.get("retry-after", ""))
                return _Problem(f"HTTP {reply.status}", reply.status == HTTPStatus.GONE, pause)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return _Problem(type(error).__name__)  # its text holds the URL, which may hold a secret

    def _signed_headers(self, delivery: Delivery, body: str) -> dict[str, str]:
        message_id, now = f"msg_{delivery.id}", datetime.now(UTC)
        keys = self._settings.keys_of(delivery.tenant)
        return {
            "content-type": "application/json",
            "user-agent": "Stokehold",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(Webhook(key).sign(message_id, now, body) for key in keys),
        }


def _retry_after(header: str) -> float:
    """The header holds seconds or a date. One that cannot be read asks for nothing."""
    try:
        date = parsedate_tz(header)
        seconds = mktime_tz(date) - time.time() if date else int(header)
    except (ValueError, OverflowError):
        return 0
    return min(seconds, _MAX_RETRY_AFTER_SECONDS)


def _event(delivery: Delivery) -> str:
    job: dict[str, object] = {
        "id": delivery.id,
        "state": delivery.state,
        "model": delivery.model,
        "kind": delivery.task.removeprefix("stokehold."),
        "tenant": delivery.tenant,
        "error": delivery.error and delivery.error.model_dump(),
    }
    if delivery.metadata:
        job["metadata"] = orjson.Fragment(delivery.metadata)
    ended = datetime.fromtimestamp(delivery.ended_at, UTC)
    return orjson.dumps({"type": f"job.{delivery.state}", "timestamp": ended, "data": job}).decode()
