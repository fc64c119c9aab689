"""Options that several commands share. A dataclass among a command's parameters stands for its fields."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from stokehold_cli.terminal import show, show_json
from stokehold_core.jobs.errors import InvalidRequest

if TYPE_CHECKING:
    from stokehold import Client
    from stokehold.session import Session

T = TypeVar("T")


def _not_a_gateway(url: str | None) -> str | None:
    if url and url.lower().startswith(("http://", "https://")):
        raise InvalidRequest("the Redis URL is not valid: a gateway's URL goes in STOKEHOLD_URL")
    return url


RedisUrl = Annotated[
    str | None,
    typer.Option(
        "--redis-url",
        metavar="URL",
        callback=_not_a_gateway,
        help="The fleet's Redis. By default STOKEHOLD_REDIS_URL, then the stack that `up` runs. "
        "To be a gateway's client instead, set STOKEHOLD_URL and STOKEHOLD_API_KEY.",
    ),
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        "--data-dir",
        metavar="FOLDER",
        file_okay=False,
        help="Where `up` keeps its state. By default STOKEHOLD_DATA_DIR, then ~/.stokehold.",
    ),
]
Priority = Literal["high", "normal", "low", "bulk"]  # importing the core's would slow every command's start
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", min=0, help="Stop waiting after this long. The job goes on."),
]


@dataclass(kw_only=True)
class Remote:
    """The fleet that a command asks, and the form in which it prints the answer."""

    as_json: AsJson = False
    redis_url: RedisUrl = None
    data_dir: DataDir = None

    def client(self) -> "Client":
        from stokehold import Client

        return Client(self.redis_url, data_dir=self.data_dir)

    def ask(self, question: Callable[["Session"], Awaitable[T]]) -> T:
        import asyncio

        from stokehold.link import Link

        async def asked() -> T:
            async with Link(self.redis_url, self.data_dir).open_session() as session:
                return await question(session)

        return asyncio.run(asked())

    def show(self, json: object, text: str) -> None:
        show_json(json) if self.as_json else show(text)


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer must have it, with each dataclass's fields in its place."""
    groups, flat = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
        flat += inspect.signature(group).parameters.values() if name in groups else [parameter]

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    run.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in flat}
    return run
