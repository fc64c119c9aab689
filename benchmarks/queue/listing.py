"""Redis's longest call while jobs are listed and cancelled by filter, in a very deep queue.

Redis's own slow log times the calls. Upkeep runs throughout, as it does in any fleet.
"""

import argparse
import asyncio
import json
import time
import uuid
from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

import pybase64
import uvloop

from benchmarks.queue.scale import Bench, bench
from benchmarks.support.common import Report
from stokehold_core.celery.messages import JobOptions, make_order
from stokehold_core.jobs.requests import GenerateRequest
from stokehold_core.store.keys import inbox_keys

T = TypeVar("T")

_AT_ONCE = 2000
_LOGGED_MICROSECONDS = 1000


async def fill(fleet: Bench, count: int, tenant: str, prompt: str) -> None:
    """Through the store, since a client's handles would take most of the time."""
    [model], request = await fleet.store.models(), GenerateRequest.parse(prompt)
    options = JobOptions(tenant=tenant)
    for start in range(0, count, _AT_ONCE):
        orders = [make_order(model, request, options) for _ in range(min(_AT_ONCE, count - start))]
        await fleet.store.submit(orders, "")


async def fill_as_plain_producer(fleet: Bench, count: int, prompt: str) -> None:
    body = pybase64.b64encode_as_string(json.dumps([[prompt], {}, {}]).encode())

    def message() -> str:
        headers = {"task": "stokehold.generate", "id": str(uuid.uuid4()), "argsrepr": repr((prompt,))}
        return json.dumps({"body": body, "headers": headers, "properties": {"body_encoding": "base64"}})

    for start in range(0, count, _AT_ONCE):
        messages = [message() for _ in range(min(_AT_ONCE, count - start))]
        await fleet.store.redis.lpush(inbox_keys("chat")[0], *messages)


async def keep_up(fleet: Bench) -> None:
    while True:
        await fleet.store.upkeep(15)
        await asyncio.sleep(0.5)


async def slow_calls(fleet: Bench) -> list[tuple[float, str, int]]:
    """Milliseconds, command and Unix time. A slow command in a script is listed beside that script."""
    entries = await fleet.store.redis.slowlog_get(-1)
    calls = [(e["duration"] / 1e3, e["command"].split()[0].decode(), e["start_time"]) for e in entries]
    return [call for call in calls if call[1] != "SLOWLOG"]  # emptying the log is this benchmark's own work


async def measure(plan: argparse.Namespace, report: Report) -> None:
    async with bench(plan.fsync) as fleet:
        client, redis, prompt = fleet.client, fleet.store.redis, "coal " * (plan.prompt_bytes // 5)

        async def timed(name: str, call: Awaitable[T]) -> T:
            await redis.slowlog_reset()
            await redis.config_resetstat()
            start, cpu = time.perf_counter(), await fleet.cpu()
            answer = await call
            report.add(f"{name}: seconds", time.perf_counter() - start)
            # The slow log also counts time in which Redis had no core. Its CPU time does not.
            scripts = (await redis.info("commandstats"))["cmdstat_evalsha"]["calls"]
            report.add(f"{name}: Redis CPU, mean ms a call", (await fleet.cpu() - cpu) / scripts / 1e3)
            calls = await slow_calls(fleet)
            report.add(f"{name}: longest call, ms", max(calls, default=["under 1"])[0])
            report.add(f"{name}: calls over 10 ms", [call for call in calls if call[0] > 10])
            return answer

        plain = newer = plan.depth // 10
        older = plan.depth - plain - newer
        await fill_as_plain_producer(fleet, plain, prompt)
        await fill(fleet, older, "heavy", prompt)
        await asyncio.sleep(0.1)
        parted_at = time.monotonic()
        await asyncio.sleep(0.1)
        await fill(fleet, newer, "heavy", prompt)

        def newest() -> dict[str, object]:
            return {"tenant": "heavy", "newer_than": time.monotonic() - parted_at}

        async def first_of_the_newest() -> list[object]:
            page = await client.jobs(priority="normal", **newest())
            while page.next and not page.jobs:  # an age counts from each call
                page = await client.jobs(after=page.next, priority="normal", **newest())
            return list(page.jobs)

        await redis.config_set("slowlog-log-slower-than", _LOGGED_MICROSECONDS, "slowlog-max-len", 10**6)
        upkeep = asyncio.create_task(keep_up(fleet))
        assert len((await timed("the first page", client.jobs())).jobs) == 100
        assert await timed("a page from the far end", first_of_the_newest())
        assert (
            await timed("count all", client.cancel_jobs(model="chat", dry_run=True))
        ).cancelled == plan.depth
        assert (await timed("cancel the newest tenth", client.cancel_jobs(**newest()))).cancelled == newer
        assert (await timed("cancel the rest", client.cancel_jobs(model="chat"))).cancelled == older + plain
        assert (await fleet.store.survey())[0].waiting == 0
        upkeep.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=1_000_000, help="queued jobs; a tenth are plain ones")
    parser.add_argument(
        "--prompt-bytes", type=int, default=600, help="a longer queue is slower to reach into"
    )
    parser.add_argument("--fsync", choices=["always", "everysec"], default="everysec", help="appendfsync")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    uvloop.run(measure(arguments, Report(arguments.output)))


if __name__ == "__main__":
    main()
