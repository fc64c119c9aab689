"""Ways to run, wait for and stop coroutines that asyncio lacks."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def together(coroutines: Iterable[Coroutine[Any, Any, object]]) -> None:
    """An error cancels the others. Unlike a `TaskGroup`, it raises that error as it is."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def first_to_end(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Its result or its error. The others are cancelled, and have cleaned up."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def cancel(*tasks: asyncio.Task[None] | None) -> None:
    """Returns once they have ended. It asks repeatedly, since a library may swallow one cancellation."""
    while running := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(running, timeout=0.1)


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
