import asyncio
from contextlib import contextmanager, suppress

from stokehold.background import blocking


@contextmanager
def in_background(coroutine):
    """Runs it for the length of a `with` block, then cancels it. An error of its own fails the test."""

    async def start():
        return asyncio.create_task(coroutine)

    async def stop(task):
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    task = blocking(start)
    try:
        yield
    finally:
        blocking(stop, task)
