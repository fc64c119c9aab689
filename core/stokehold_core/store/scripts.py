"""The Lua scripts, each joined with the parts that they share."""

from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

# A script that Redis stopped halfway would lose a message, and a full Redis must still drain.
# So all may write past maxmemory, and `submit` refuses well before it.
_FLAGS = "#!lua flags=allow-oom\n"
_SHARED = ("prelude", "lanes", "outcomes", "leases")


@cache
def _source(name: str) -> str:
    folder = files(__package__) / "lua"
    return _FLAGS + "\n".join((folder / f"{part}.lua").read_text("utf-8") for part in (*_SHARED, name))


class Scripts:
    """Runs scripts by name. With an async client, a call returns an awaitable."""

    def __init__(self, redis: Redis | AsyncRedis) -> None:
        self._redis = redis
        self._database = redis.connection_pool.connection_kwargs.get("db", 0)
        self._registered: dict[str, Any] = {}

    def __call__(self, name: str, *arguments: object) -> Any:
        if name not in self._registered:
            self._registered[name] = self._redis.register_script(_source(name))
        return self._registered[name](args=(self._database, datetime.now(UTC).isoformat(), *arguments))
