"""Runs coroutines at once. Unlike a `TaskGroup`, it raises the first error as it is."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any


async def together(coroutines: Iterable[Coroutine[Any, Any, object]]) -> None:
    """An error cancels the others."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
