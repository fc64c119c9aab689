"""Calls to a gateway over HTTP. Users meet our own errors, never those of aiohttp."""

import asyncio
import io
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from stokehold.remote.refusals import error_of_reply
from stokehold_core.http_client import proxy_for
from stokehold_core.jobs.errors import AccessDenied, InvalidRequest, Unavailable
from stokehold_core.json_codec import dump_given, load_result

PREFIX = "/v1/client"
KEEP_ALIVE_SECONDS = 5  # between the gateway's signs of life on a stream
SUBSCRIBED = b"[]"  # the first of a stream's notifications

_CONNECTIONS = 5  # one of which carries the notifications
_IDLE_SECONDS = 50  # shorter than gateways and load balancers keep an idle connection
_BUFFER_BYTES = 2**20
_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=5, sock_read=30)
_SLOW_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5)
_STREAM_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=3 * KEEP_ALIVE_SECONDS)
_HEADERS = {
    "user-agent": "Stokehold",
    "content-type": "application/json",
    "accept-encoding": "identity",  # compressing vectors would take a proxy longer than sending them
}


class Connection:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.has_answered = False
        self._url = _checked_url(url)
        self._headers = _HEADERS | _authorization(api_key)
        self._keeper: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if keeper := self._keeper:
            self._keeper = None
            await self._http.close()
            keeper.cancel()
            await asyncio.wait([keeper])

    async def call(self, name: str, /, *, is_slow: bool = False, **arguments: Any) -> Any:
        """The reply's JSON. A call that `is_slow` may take any time."""
        timeout = _SLOW_TIMEOUT if is_slow else _TIMEOUT
        async with self._post(name, arguments, timeout, "application/json") as response:
            return load_result(await response.read())

    async def events(self, name: str, /, **arguments: Any) -> AsyncGenerator[bytes, None]:
        """The data of a call's server-sent events, until the gateway ends them."""
        async with self._post(name, arguments, _STREAM_TIMEOUT, "text/event-stream") as response:
            unfinished = b""
            async for chunk in response.content.iter_any():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: "):
                        yield line.removeprefix(b"data: ")

    @asynccontextmanager
    async def _post(
        self, name: str, arguments: dict[str, Any], timeout: aiohttp.ClientTimeout, reply_type: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, body = f"{self._url}{PREFIX}/{name}", dump_given(arguments)
        data = io.BytesIO(body) if len(body) > _BUFFER_BYTES else body  # aiohttp sends a file in pieces
        try:
            async with self._client().post(
                url, data=data, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status == 401 and "authorization" not in self._headers:
                    raise AccessDenied(
                        f"{self._url} needs an API key: set STOKEHOLD_API_KEY, or pass api_key"
                    )
                if response.status != 200 or response.content_type != reply_type:
                    raise error_of_reply(self._url, response.status, response.reason, await response.read())
                self.has_answered = True
                yield response
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"the gateway at {self._url} is unavailable: {cause}") from error

    def _client(self) -> aiohttp.ClientSession:
        if self._keeper is None:
            self._http = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=_CONNECTIONS, keepalive_timeout=_IDLE_SECONDS),
                headers=self._headers,
                proxy=proxy_for(self._url),
                read_bufsize=_BUFFER_BYTES,
            )
            self._keeper = asyncio.create_task(_close_when_cancelled(self._http))
        return self._http


async def _close_when_cancelled(http: aiohttp.ClientSession) -> None:
    """asyncio.run cancels this at its end, so aiohttp does not complain of a client that was left open."""
    async with http:
        await asyncio.sleep(math.inf)  # a timer keeps a task from being collected, and an event does not


def _checked_url(url: str) -> str:
    """Without the /v1 that OpenAI's SDKs need."""
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidRequest(
            "the gateway's URL must be like https://host:port; its key goes in api_key or STOKEHOLD_API_KEY"
        )
    return url.rstrip("/").removesuffix("/v1")


def _authorization(api_key: str | None) -> dict[str, str]:
    if not api_key:
        return {}
    if not (isinstance(api_key, str) and api_key.strip().isprintable()):
        raise InvalidRequest("the API key must be printable text")
    return {"authorization": f"Bearer {api_key.strip()}"}
