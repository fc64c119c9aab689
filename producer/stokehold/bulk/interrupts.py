"""A blocking call that has tidied up by the time Ctrl-C reaches its caller."""

import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from stokehold.link import blocking

T = TypeVar("T")

_TIDYING_SECONDS = 30


def blocking_to_the_end(coroutine: Coroutine[Any, Any, T]) -> T:
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await coroutine
        finally:
            ended.set()

    try:
        return blocking(watched())
    finally:
        ended.wait(_TIDYING_SECONDS)
