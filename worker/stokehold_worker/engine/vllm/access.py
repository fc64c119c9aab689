"""The only code that opens a URL or path named in a request. vLLM and its plugins get bytes from here."""

import asyncio
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit, urlunsplit

import aiohttp
import pybase64

from stokehold_core.allowlist import url_is_listed
from stokehold_core.http_client import as_written, new_client, proxy_for
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import Conversation
from stokehold_core.settings.model import ModelSettings

MAX_FILE_BYTES = 256 * 2**20
MAX_MEDIA_BYTES = 64 * 2**20  # in all the files of one conversation
_FETCH_SECONDS = 30  # under a model's hang_seconds, since the engine shows no progress meanwhile


class Access:
    def __init__(self, model: ModelSettings) -> None:
        self._prefixes = model.allow_urls
        self._folders = [Path(folder).expanduser().resolve() for folder in model.allow_paths]
        self._http = new_client(timeout=aiohttp.ClientTimeout(_FETCH_SECONDS))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    def path(self, name: object) -> Path:
        """The real place of an allowed path, with links followed."""
        try:
            path = Path(name).resolve() if isinstance(name, str) and name.startswith("/") else None
        except (OSError, ValueError, RuntimeError):
            path = None
        if path is None or not any(path.is_relative_to(folder) for folder in self._folders):
            raise InvalidRequest(f"the path {name!r:.200} is not under the model's allow_paths")
        return path

    async def read(self, name: object, limit: int = MAX_FILE_BYTES) -> bytes:
        return await asyncio.to_thread(_read, self.path(name), limit)

    async def fetch(self, address: str, limit: int = MAX_FILE_BYTES) -> bytes:
        shown = _shown(address)
        if not url_is_listed(address, self._prefixes):
            raise InvalidRequest(f"the URL {shown} is not under the model's allow_urls")
        body = bytearray()
        try:
            url, proxy = as_written(address), proxy_for(address)
            async with self._http.get(url, proxy=proxy, allow_redirects=False) as reply:
                if not 200 <= reply.status < 300:
                    note = ", and redirects are not followed" if reply.status < 400 else ""
                    raise InvalidRequest(f"{shown} answered {reply.status}{note}")
                async for chunk in reply.content.iter_any():
                    body += chunk
                    if len(body) > limit:
                        raise InvalidRequest(f"{shown} is over the limit of {limit} bytes")
        except (aiohttp.ClientError, OSError) as error:
            raise InvalidRequest(f"{shown} could not be fetched: {type(error).__name__}") from None
        return bytes(body)

    async def inline_media(self, conversation: Conversation) -> Conversation:
        """A copy in which every image, sound and video is a data: URL."""
        room = MAX_MEDIA_BYTES

        async def inline(address: Any) -> Any:
            nonlocal room
            if isinstance(address, dict):
                return address | {"url": await inline(address.get("url"))}
            if not isinstance(address, str):
                raise InvalidRequest("a media part needs a URL")
            if address[:5].lower() == "data:":
                return address
            if address[:5].lower() == "file:":
                data = await self.read(unquote(urlsplit(address).path), room)
            else:
                data = await self.fetch(address, room)
            room -= len(data)
            return f"data:application/octet-stream;base64,{pybase64.b64encode_as_string(data)}"

        async def checked(part: Any) -> Any:
            if not isinstance(part, dict):
                return part
            # vLLM finds media by these keys, whatever the part's type says. It takes `uuid` as
            # a cache key, with which one request could read or replace the image of another.
            return {
                key: await inline(value) if key.endswith("_url") else value
                for key, value in part.items()
                if key != "uuid" and value is not None
            }

        copy = []
        for index, message in enumerate(conversation):
            content = message.get("content")
            if isinstance(content, list):
                copy.append(message | {"content": [await checked(part) for part in content]})
            elif content is None or isinstance(content, str):
                copy.append(dict(message))
            else:
                raise InvalidRequest(f"input[{index}].content must be a string or a list of parts")
        return copy


def _shown(address: str) -> str:
    """Without the password or signature that it may hold."""
    try:
        parts = urlsplit(address)
    except ValueError:
        raise InvalidRequest(f"{address!r:.200} is not a URL") from None
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))[:200]


def _read(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise InvalidRequest(f"{path} is not a file")
        if path.stat().st_size > limit:
            raise InvalidRequest(f"{path} is over the limit of {limit} bytes")
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"{path} could not be read: {error.strerror}") from None
