"""An HTTP port for an orchestrator's probes and for Prometheus."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import web
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.services.metrics import CONTENT_TYPE, as_text, fleet_metrics
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.replica import Replica


class Probes:
    def __init__(self, replicas: Sequence[Replica], context: Context) -> None:
        self._replicas, self._context = replicas, context

    @asynccontextmanager
    async def at(self, address: tuple[str, int]) -> AsyncIterator[None]:
        runner = web.ServerRunner(web.Server(self._answer, access_log=None), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, *address).start()
        except OSError as error:
            host, port = address
            raise InvalidRequest(f"probes cannot listen on {host}:{port}: {error.strerror}") from None
        try:
            yield
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        match request.path:
            case "/alive":  # an answer shows that the supervisor's loop runs; it restarts workers itself
                return _verdict([])
            case "/started":
                return _verdict(self._problems(lambda r: r.engine or r.failed or r.asleep))
            case "/ready":
                away = [] if self._context.redis_answers else ["Redis does not answer"]
                return _verdict(away + self._problems(lambda r: r.status().state in ("ready", "asleep")))
            case "/metrics":
                return web.Response(body=await self._metrics(), headers={"Content-Type": CONTENT_TYPE})
        raise web.HTTPNotFound(text="the paths are /started, /ready, /alive and /metrics\n")

    def _problems(self, good: Callable[[Replica], object]) -> list[str]:
        """Names the workers of each model for which no replica is `good`."""
        served = {replica.model.name for replica in self._replicas if good(replica)}
        return [f"{r.name} is {r.status().state}" for r in self._replicas if r.model.name not in served]

    async def _metrics(self) -> bytes:
        children = {replica.name: replica.warm for replica in self._replicas if replica.warm}
        fleet = asyncio.create_task(fleet_metrics(self._context.store, with_tenants=False))  # no key is asked
        texts = await asyncio.gather(*(child.metrics() for child in children.values()))
        engines = await asyncio.to_thread(_by_worker, dict(zip(children, texts, strict=True)))
        return await fleet + engines


def _verdict(problems: list[str]) -> web.Response:
    status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
    return web.Response(status=status, text="".join(f"{line}\n" for line in problems or ["ok"]))


def _by_worker(texts: Mapping[str, str]) -> bytes:
    """Several workers' metrics as one set, since Prometheus takes each family only once."""
    families: dict[str, Metric] = {}
    for worker, text in texts.items():
        for family in text_string_to_metric_families(text):
            samples, family.samples = family.samples, []
            joined = families.setdefault(family.name, family)
            joined.samples += [one._replace(labels=one.labels | {"worker": worker}) for one in samples]
    return as_text(*families.values())
