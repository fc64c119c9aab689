"""Whether Redis answers, can run the store, and keeps what it accepts."""

import asyncio
import os
from pathlib import Path

from stokehold_cli.doctor import Finding
from stokehold_cli.terminal import without_login
from stokehold_core.connection import find_redis_url
from stokehold_core.jobs.errors import StokeholdError, Unavailable
from stokehold_core.processes.embedded import find_server
from stokehold_core.store import Store, server
from stokehold_core.store.reports import EVICTS_KEYS


def check_redis(given_url: str | None, data_dir: Path | None) -> list[Finding]:
    is_named = bool(given_url or os.environ.get("STOKEHOLD_REDIS_URL"))
    try:
        return asyncio.run(_check_server(find_redis_url(given_url, data_dir)))
    except Unavailable as error:
        if not is_named:
            return [_check_program()]
        return [Finding("problem", "Redis", f"{error}; start it, or correct its URL and password")]
    except StokeholdError as error:
        return [Finding("problem", "Redis", str(error))]


def _check_program() -> Finding:
    try:
        return Finding("ok", "Redis", f"none is named or running; `stokehold up` will start {find_server()}")
    except Unavailable as error:
        return Finding("problem", "Redis", f"{error}; or name a running one in STOKEHOLD_REDIS_URL")


async def _check_server(url: str) -> list[Finding]:
    async with Store(url) as store:
        await store.models()  # fails on a server that is too old, or a cluster
        findings = [
            Finding("problem" if risk == EVICTS_KEYS else "warning", "Redis", risk)
            for risk in await store.risks()
        ]
        if full := await store.why_full():
            findings.append(Finding("problem", "Redis", full))
        facts = await server.info(store.redis, "server")
    release = facts.get("valkey_version") or facts.get("redis_version", "unknown")
    return [Finding("ok", "Redis", f"{without_login(url)} answers; its release is {release}"), *findings]
