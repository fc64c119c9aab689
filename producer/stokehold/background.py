"""Runs async code for a caller that blocks, on an event loop in a thread of its own."""

import asyncio
import os
import queue
import selectors
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id


def blocking(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` on this process's background loop, and wait. Ctrl-C cancels the call.

    Ctrl-C can stop this thread between any two steps. So it makes no coroutine, which could be left
    unawaited, and waits on no `concurrent.futures.Future`, whose lock could be left held.
    """
    loop = _background_loop()
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    running: set[asyncio.Task[None]] = set()

    async def call() -> None:
        try:
            outcomes.put((await function(*args, **kwargs), None))
        except BaseException as error:
            outcomes.put((None, error))

    def start() -> None:
        task = loop.create_task(call())
        running.add(task)
        task.add_done_callback(running.discard)

    def cancel() -> None:
        for task in running:
            task.cancel()

    try:
        loop.call_soon_threadsafe(start)
        result, error = outcomes.get()
    except BaseException:
        loop.call_soon_threadsafe(cancel)
        raise
    if error is not None:
        raise error
    return cast("T", result)


def _background_loop() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is not None:
        return loop
    # An epoll set would be shared with a forked child, which could then unhook our sockets.
    new = asyncio.SelectorEventLoop(selectors.PollSelector())
    listed: queue.SimpleQueue[asyncio.AbstractEventLoop] = queue.SimpleQueue()

    def list_and_run() -> None:
        # Listed by its own thread, so that Ctrl-C cannot leave a loop that nothing runs.
        first = _loops.setdefault(os.getpid(), new)
        listed.put(first)
        if first is new:
            _run_for_ever(new)
        else:
            new.close()

    threading.Thread(target=list_and_run, name="stokehold", daemon=True).start()
    return listed.get()


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio stops when a user's callback raises these. They still reach the caller that waits.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
