import asyncio
from contextlib import suppress

import pytest

from stokehold.bulk.interrupts import alongside


async def test_a_watcher_that_swallows_a_cancellation_still_ends_with_the_work():
    async def watch():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    assert await alongside(asyncio.sleep(0, "done"), watch()) == "done"


async def test_a_watchers_error_is_raised_as_it_is_once_the_work_has_cleaned_up():
    cleaned = []

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def watch():
        async with asyncio.TaskGroup():
            raise LookupError

    with pytest.raises(LookupError):
        await alongside(work(), watch())
    assert cleaned
