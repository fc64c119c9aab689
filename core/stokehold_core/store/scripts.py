"""Runs the Lua scripts. Each is sent to Redis as one text, after the files in lua/shared/."""

import re
from collections.abc import Awaitable
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

from redis import Redis, ResponseError
from redis.asyncio import Redis as AsyncRedis

from stokehold_core.connection import is_in_memory, translate
from stokehold_core.jobs.errors import StoreError
from stokehold_core.jobs.listing import BATCH_RUN, MAX_ENDED_LISTED
from stokehold_core.jobs.status import DEFAULT_TENANT, HISTOGRAM_SECONDS, PRIORITY_STEPS

_STORE = "stokehold_core.store"
_SHARED = ("prelude", "memory", "queues", "outcomes", "leases")
_CONSTANTS = f"""local DEFAULT_TENANT = '{DEFAULT_TENANT}'
local BATCH_RUN, MAX_ENDED_LISTED = '{BATCH_RUN}', {MAX_ENDED_LISTED}
local STEPS = {{{", ".join(map(str, PRIORITY_STEPS.values()))}}}
local HISTOGRAM_SECONDS = {{{", ".join(map(str, HISTOGRAM_SECONDS))}}}"""


@cache
def _lines(package: str, name: str) -> list[tuple[str, str]]:
    """Each line of a whole script but its first: where it was written, and its text."""
    parts = {"constants": _CONSTANTS}
    for owner, part in [*((_STORE, shared) for shared in _SHARED), (package, name)]:
        [file] = Path(str(files(owner))).glob(f"lua/**/{part}.lua")
        parts[file.name] = file.read_text("utf-8")
    return [
        (f"{file}:{number}", line)
        for file, source in parts.items()
        for number, line in enumerate(source.splitlines(), 1)
    ]


class Scripts:
    """Runs a package's scripts by name. With an async client, a call returns an awaitable."""

    def __init__(self, redis: Redis | AsyncRedis, package: str = _STORE, *, when_full: bool = True) -> None:
        """A full Redis must still drain, so scripts run there, unless `when_full` is false."""
        # With this first line, Redis checks its memory before a script starts, and never stops one halfway.
        flags = "#!lua flags=no-cluster" + (",allow-oom" if when_full else "")
        self._first_line = "" if is_in_memory(redis) else flags  # fakeredis would read it as Lua
        self._redis, self._package = redis, package
        self._database = redis.connection_pool.connection_kwargs.get("db", 0)
        self._registered: dict[str, Any] = {}

    def __call__(self, name: str, *arguments: object) -> Any:
        if name not in self._registered:
            lines = [self._first_line, *(line for _, line in _lines(self._package, name))]
            self._registered[name] = self._redis.register_script("\n".join(lines))
        try:
            reply = self._registered[name](args=(self._database, datetime.now(UTC).isoformat(), *arguments))
        except ResponseError as error:
            self._raise(name, error)
        return reply if isinstance(self._redis, Redis) else self._awaited(name, reply)

    async def _awaited(self, name: str, reply: Awaitable[Any]) -> Any:
        try:
            return await reply
        except ResponseError as error:
            self._raise(name, error)

    def _raise(self, name: str, error: ResponseError) -> NoReturn:
        """Redis counts lines through the whole text, so a script's own error is given its file and line."""
        if not isinstance(translate(error), StoreError):
            raise error
        places = ["flags:1", *(place for place, _ in _lines(self._package, name))]
        message = re.sub(r"@?user_script:(\d+)", lambda line: places[int(line[1]) - 1], str(error))
        raise StoreError(f"Redis is up, but the script {name}.lua failed: {message}") from None
