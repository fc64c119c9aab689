"""A worker's engine in a process of its own, so that two can load at once."""

import asyncio
import itertools

from stokehold_core.jobs.requests import GenerateRequest
from stokehold_core.jobs.status import PRIORITY_STEPS
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import Context


class Engine:
    def __init__(self, table):
        self._loop, self._ids = asyncio.new_event_loop(), map(str, itertools.count())
        self._engine = self._loop.run_until_complete(start_engine(ModelSettings(name="test", **table)))

    def generate(self, requests):
        """All at once, as bulk work. Each is a prompt and its parameters."""

        async def all_of_them():
            parsed = [GenerateRequest.parse(*request) for request in requests]
            contexts = [Context(next(self._ids), PRIORITY_STEPS["bulk"]) for _ in parsed]
            return await asyncio.gather(*map(self._engine.generate, parsed, contexts))

        return self._loop.run_until_complete(all_of_them())

    def counts(self):
        """How often each way to decode faster has been used, and how many requests were preempted."""
        from vllm.v1.metrics.reader import get_metrics_snapshot

        [counts] = self._loop.run_until_complete(self._engine._llm.collective_rpc("decode_counts"))
        [preempted] = [one.value for one in get_metrics_snapshot() if one.name == "vllm:num_preemptions"]
        return counts | {"preempted": preempted}
