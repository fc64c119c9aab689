"""Test your app against a fleet with no GPU and no model. Needs `stokehold[testing]`."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from stokehold.background import blocking
from stokehold.client import Client
from stokehold.local import LocalStack, LocalSupervisor
from stokehold_core import extras
from stokehold_core.jobs.requests import Kind, PoolTask
from stokehold_core.jobs.status import Priority
from stokehold_core.jobs.validation import validated
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.webhooks import SECRET_VARIABLE, WebhookSettings, as_secret
from stokehold_worker.engine.fake import FakeOptions
from stokehold_worker.in_memory import MemoryWorkers

__all__ = ["FakeFleet", "MemoryFleet", "RecordedRequest", "ToolCall"]

extras.require("worker", part_of="testing")


@dataclass(frozen=True)
class ToolCall:
    """A reply that calls a tool."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RecordedRequest:
    """A request as its model got it: an embed's one text, for example, has become a list."""

    model: str
    kind: Kind
    input: Any
    params: dict[str, Any]
    tenant: str
    priority: Priority
    task: PoolTask | None = None


_Replies = Mapping[str, str | ToolCall | Sequence[ToolCall]]


class FakeFleet:
    """A real Redis and real workers around a fake engine, for the length of a `with` block.

    Each model does all three kinds of job. It answers a prompt that holds a phrase of `replies` with that
    reply, and any other by repeating it. Equal texts get equal vectors, and scores count shared words.
    An input that holds `fail_on` fails its job. `webhooks` are the URL prefixes that a job may name.
    """

    redis_url: str  # for a client of your own, or STOKEHOLD_REDIS_URL
    gateway_url: str  # with `gateway=True`
    client: Client

    def __init__(
        self,
        *models: str,
        replies: _Replies | None = None,
        dimensions: int = 8,
        token_seconds: float = 0,
        fail_on: str | None = None,
        webhooks: str | Iterable[str] = (),
        gateway: bool = False,
    ) -> None:
        if not models:
            raise TypeError(f"name at least one model, as in {type(self).__name__}('chat')")
        self.webhook_secret = os.environ.get(SECRET_VARIABLE) or as_secret(secrets.token_bytes(32))
        self._models, self._has_gateway = models, gateway
        self._webhooks = [webhooks] if isinstance(webhooks, str) else list(webhooks)
        self._engine = {
            "replies": {phrase: _as_setting(reply) for phrase, reply in (replies or {}).items()},
            "dimensions": dimensions,
            "token_seconds": token_seconds,
            "fail_on": fail_on,
        }
        validated(FakeOptions, self._engine)
        self._request_log: Path | None = None  # while the fleet runs
        self._requests: list[RecordedRequest] = []

    @property
    def requests(self) -> list[RecordedRequest]:
        """Every request that has reached a model, oldest first. It can still be read after the block."""
        if self._request_log:
            *lines, _unfinished = self._request_log.read_bytes().split(b"\n")
            self._requests = [RecordedRequest(**json.loads(line)) for line in lines]
        return self._requests

    def webhook_secret_of(self, tenant: str) -> str:
        """While the fleet runs. `webhook_secret` is that of jobs that name no tenant."""
        return as_secret(WebhookSettings().keys_of(tenant)[0])

    def __enter__(self) -> Self:
        with ExitStack() as parts:
            folder = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="stokehold-")))
            self._request_log = folder / "requests.jsonl"
            self._request_log.touch()
            parts.callback(self._stop_recording)
            if self._webhooks and not os.environ.get(SECRET_VARIABLE):
                os.environ[SECRET_VARIABLE] = self.webhook_secret
                parts.callback(os.environ.pop, SECRET_VARIABLE, None)
            self._start(parts, self._tables(), folder)
            self.client = parts.enter_context(Client(self.redis_url))
            self._parts = parts.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()

    def _start(self, parts: ExitStack, tables: dict[str, Any], folder: Path) -> None:
        """Sets `redis_url`, returns once the workers are ready, and leaves their stop to `parts`."""
        stack = parts.enter_context(LocalStack())
        self.redis_url = stack.add_redis(EmbeddedRedis(folder, settings={"appendfsync": "no"}))
        stack.add(LocalSupervisor(self.redis_url, tables, folder))
        if self._has_gateway:
            extras.require("gateway")
            from stokehold_gateway.local import LocalGateway

            self.gateway_url = stack.add(LocalGateway(self.redis_url, tables, folder)).wait_until_ready().url
        stack.wait_until_ready()

    def _tables(self) -> dict[str, Any]:
        engine = self._engine | {"request_log": self._request_log}
        model = {"model": "fake", "backend": "fake", "gpus": [], "drain_seconds": 0, "engine": engine}
        return {"models": dict.fromkeys(self._models, model), "webhooks": {"allow": self._webhooks}}

    def _stop_recording(self) -> None:
        self._requests, self._request_log = self.requests, None


class MemoryFleet(FakeFleet):
    """As FakeFleet, with no server and no child process. Only clients in this process can reach it."""

    def _start(self, parts: ExitStack, tables: dict[str, Any], folder: Path) -> None:
        if self._has_gateway:
            raise TypeError("a gateway is another process, which cannot reach a MemoryFleet: use FakeFleet")
        extras.require("testing")
        self.redis_url = f"memory://{secrets.token_hex(8)}"
        workers = MemoryWorkers(self.redis_url, validated(Fleet, tables))
        blocking(workers.start)
        parts.callback(blocking, workers.stop)


def _as_setting(reply: str | ToolCall | Sequence[ToolCall]) -> str | list[dict[str, Any]]:
    if isinstance(reply, str):
        return reply
    return [asdict(call) for call in ([reply] if isinstance(reply, ToolCall) else reply)]
