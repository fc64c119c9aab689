"""Stopping a run cleanly."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from stokehold.background import blocking

P = ParamSpec("P")
T = TypeVar("T")

_CLEANUP_SECONDS = 30


def shield(work: Awaitable[T]) -> asyncio.Future[T]:
    """asyncio's, but an error that comes after the caller was cancelled is dropped, not logged."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return asyncio.shield(future)


async def until_either_ends(*tasks: asyncio.Future[Any]) -> None:
    """The other is cancelled, and has cleaned up."""
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def blocking_to_the_end(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `blocking`, but it has cleaned up by the time Ctrl-C reaches its caller."""
    running = asyncio.Lock()

    async def call() -> T:
        async with running:
            return await function(*args, **kwargs)

    async def wait_for_its_end() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(running.acquire(), _CLEANUP_SECONDS)

    try:
        return blocking(call)
    finally:
        blocking(wait_for_its_end)
