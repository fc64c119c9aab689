"""Opens documents, images and workbooks in a child process, so that a library's crash or hang ends only it.

The process loads this package by its path. Its modules import only each other, and nothing of Stokehold's.
"""

import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any


class UnreadableFile(Exception):
    """It fails its own row. The message is for the user."""


def extract(content: bytes, action: str, **arguments: Any) -> dict[str, Any]:
    """`action` is `module:function` within this package."""
    sys.setrecursionlimit(10_000)  # HTML is nested up to 512 deep
    return attempt(resolve_name(f"{__name__}.{action}"), content, **arguments)


def attempt(action: Callable[..., Any], *arguments: Any, **named: Any) -> dict[str, Any]:
    """Its `value`, or the `error` to tell the user."""
    try:
        return {"value": action(*arguments, **named)}
    except UnreadableFile as error:
        return {"error": str(error)}
    except MemoryError:
        raise  # the process ends, and a fresh one takes the next file
    except Exception as error:
        return {"error": f"it is damaged, or not of the kind that its ending says ({str(error)[:200]})"}
