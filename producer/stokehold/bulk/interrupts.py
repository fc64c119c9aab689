"""Stopping a run cleanly."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from stokehold.background import blocking
from stokehold_core.coroutines import cancel

P = ParamSpec("P")
T = TypeVar("T")

_CLEANUP_SECONDS = 30


def shield(work: Awaitable[T]) -> asyncio.Future[T]:
    """asyncio's, but an error that comes after the caller was cancelled is dropped, not logged."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return asyncio.shield(future)


async def alongside(main: Awaitable[T], *others: Coroutine[Any, Any, None]) -> T:
    """The others run until `main` ends. The first error in any ends them all, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, others))
            try:
                return await main
            finally:
                await cancel(*tasks)
    except BaseExceptionGroup as errors:
        raise _first_of(errors) from None


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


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
