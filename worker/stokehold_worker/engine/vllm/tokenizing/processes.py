"""Tokenising in other processes, so that it takes neither the worker's event loop nor its GIL."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import orjson

from stokehold_worker.engine.vllm.tokenizing import text
from stokehold_worker.engine.vllm.tokenizing.text import FRAME, Inputs, Options, TextRules, Tokens, frame

_TRIES = 2  # a chunk survives the death of one process
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false"}


@dataclass(order=True, slots=True)
class _Chunk:
    priority: int
    arrival: int
    inputs: Inputs = field(compare=False)
    options: Options = field(compare=False)
    result: asyncio.Future[Tokens] = field(compare=False)
    tries: int = field(default=0, compare=False)


class TokenizerPool:
    """Starts processes as a backlog forms, up to `size`. The most urgent chunk goes first."""

    def __init__(self, rules: TextRules, size: int) -> None:
        self._rules = rules
        self._size = size
        self._waiting: asyncio.PriorityQueue[_Chunk] = asyncio.PriorityQueue()
        self._arrivals = itertools.count()
        self._servers: set[asyncio.Task[None]] = set()

    async def encode(self, inputs: Inputs, options: Options, priority: int) -> Tokens:
        result: asyncio.Future[Tokens] = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait(_Chunk(priority, next(self._arrivals), inputs, options, result))
        self._grow()
        return await result

    async def close(self) -> None:
        self._size = 0
        for server in self._servers:
            server.cancel()
        await asyncio.gather(*self._servers, return_exceptions=True)
        self._fail_waiting(RuntimeError("the tokenisers are closed"))

    def start_one(self) -> None:
        server = asyncio.create_task(self._serve())
        self._servers.add(server)
        server.add_done_callback(self._ended)

    def _grow(self) -> None:
        if len(self._servers) < min(self._size, self._waiting.qsize()):
            self.start_one()

    def _ended(self, server: asyncio.Task[None]) -> None:
        self._servers.remove(server)
        if server.cancelled():
            return
        if not (error := server.exception()):
            self._grow()
        elif not self._servers:
            self._fail_waiting(RuntimeError(f"no tokeniser process could be started: {error!r}"))

    def _fail_waiting(self, error: Exception) -> None:
        while not self._waiting.empty():
            if not (result := self._waiting.get_nowait().result).done():
                result.set_exception(error)

    async def _serve(self) -> None:
        """Feed one process until it dies. Raises if it does not start."""
        async with _process() as ask:
            await ask(self._rules)
            while True:
                chunk = await self._waiting.get()
                if chunk.result.done():
                    continue
                try:
                    answer = await ask([chunk.inputs, chunk.options])
                except (OSError, EOFError):
                    chunk.tries += 1
                    return
                else:
                    if not chunk.result.done():
                        chunk.result.set_result(answer)
                finally:
                    self._put_back(chunk)

    def _put_back(self, chunk: _Chunk) -> None:
        if chunk.result.done():
            return
        if chunk.tries < _TRIES:
            self._waiting.put_nowait(chunk)
        else:
            chunk.result.set_exception(RuntimeError("the tokeniser process died on this input"))


@contextlib.asynccontextmanager
async def _process() -> AsyncIterator[Callable[[object], Awaitable[Tokens]]]:
    ours, theirs = socket.socketpair()
    # Not the loop's own subprocess call: uvloop's forks the whole worker, which stalls it.
    with ours, theirs:
        command = [sys.executable, "-P", text.__file__]
        child = subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=theirs.fileno(), env=os.environ | _ONE_THREAD
        )
        theirs.close()
        with contextlib.ExitStack() as stack:
            stack.callback(child.wait)
            stack.callback(child.kill)
            reader, writer = await asyncio.open_unix_connection(sock=ours.dup(), limit=2**22)
            stack.callback(writer.close)

            async def ask(message: object) -> Tokens:
                writer.write(frame(message))
                json_size, raw_size = FRAME.unpack(await reader.readexactly(FRAME.size))
                counts = orjson.loads(await reader.readexactly(json_size))
                return Tokens(await reader.readexactly(raw_size), *counts)

            yield ask
