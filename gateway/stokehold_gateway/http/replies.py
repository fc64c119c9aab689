"""Replies: JSON, and server-sent events."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any

import orjson
from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from stokehold_core.jobs.errors import StokeholdError
from stokehold_gateway.http.errors import error_for_route, status_and_body

logger = logging.getLogger(__name__)

Endpoint = Callable[[Request], Awaitable[Response]]
Write = Callable[[bytes], Awaitable[None]]

_PIECE_BYTES = 2**18  # of a long reply; other calls are served between pieces
_JOB_HEADERS = "stokehold.job_headers"  # a key of the ASGI scope
_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)


def set_request_id(scope: Scope, job_id: str) -> None:
    """Whatever reply this request gets, an error too, will carry the job's id."""
    scope[_JOB_HEADERS] = [(b"x-request-id", job_id.encode())]


def set_revisions(scope: Scope, answers: Iterable[Mapping[str, Any]]) -> None:
    """From each job's result, or its stream's first delta. A call of several jobs may meet two in a roll."""
    if revisions := sorted({answer["revision"] for answer in answers if answer.get("revision")}):
        scope[_JOB_HEADERS].append((b"x-model-revision", ", ".join(revisions).encode()))


def with_request_id(scope: Scope, response: Response) -> Response:
    response.raw_headers += scope.get(_JOB_HEADERS, ())
    return response


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.raw_headers += scope.get(_JOB_HEADERS, ())
        await super().__call__(scope, receive, send)


async def error_response(request: Request, error: Exception) -> Response:
    return JsonResponse(*error_for_route(request.scope["path"], error))


def listing_response(scope: Scope, body: dict[str, Any]) -> Response:
    """A JSON reply in which one value may be an iterator. A long one is encoded and sent in pieces."""
    pieces = _pieces(body)
    first, second = next(pieces), next(pieces, None)
    if second is None:
        response = Response(first, media_type="application/json")
    else:
        response = StreamingResponse(chain([first, second], pieces), media_type="application/json")
    return with_request_id(scope, response)


def _pieces(body: dict[str, Any]) -> Iterator[bytes]:
    key = next((key for key, value in body.items() if isinstance(value, Iterator)), None)
    if key is None:
        yield orjson.dumps(body)
        return
    others = {name: value for name, value in body.items() if name != key}
    piece = bytearray(orjson.dumps(others | {key: []}).removesuffix(b"]}"))
    for index, item in enumerate(body[key]):
        if len(piece) > _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
        if index:
            piece += b","
        piece += orjson.dumps(item)
    yield bytes(piece + b"]}")


class EventStream(Response):
    """Runs `produce`, which writes events and returns the last ones.

    Nothing is sent before its first write, so until then an error is an ordinary reply with its own status.
    After that, `encode_error` makes the last event of its status and body.
    """

    def __init__(
        self, produce: Callable[[Write], Awaitable[bytes]], encode_error: Callable[..., bytes]
    ) -> None:
        self._produce, self._encode_error = produce, encode_error
        self.background = None
        self.raw_headers = list(_EVENT_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def write(events: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                headers = [*self.raw_headers, *scope.get(_JOB_HEADERS, ())]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": events, "more_body": more})

        try:
            last = await self._produce(write)
        except Exception as error:
            if not started:
                raise
            if not isinstance(error, StokeholdError | ClientDisconnect):
                logger.exception("a stream failed")
            last = self._encode_error(*status_and_body(error))
        await write(last, more=False)


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Ends its block with ClientDisconnect when the caller hangs up. Read the body first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if limit.expired():
            raise ClientDisconnect from None
        raise
