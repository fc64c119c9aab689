"""HTTP load for any OpenAI-style server. It comes from several processes, so that it is not the limit.

Each function takes the server's base URL, without /v1.
"""

import asyncio
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import aiohttp
import orjson
import uvloop

Json = dict[str, Any]

_TAIL_BYTES = 4096  # of a stream, which holds its usage


class Rate(NamedTuple):
    per_second: float
    count: int
    load_cpu: float  # the busiest load process's share of a core; near 1, it was the limit


def chat_tokens(
    url: str,
    model: str,
    work: Sequence[tuple[str, int]],
    *,
    concurrency: int | None = None,
    processes: int = 4,
) -> Rate:
    """Output tokens of streamed chats, over (text, max_tokens) pairs. By default all are in flight."""
    bodies = [_chat(model, text, tokens) for text, tokens in work]
    return _spread(f"{url}/v1/chat/completions", bodies, concurrency or len(bodies), processes)


def reply_tokens(url: str, route: str, bodies: list[Json], *, processes: int = 4) -> Rate:
    """Output tokens of these requests, all in flight."""
    return _spread(f"{url}{route}", bodies, len(bodies), processes)


def completion_tokens(
    url: str,
    model: str,
    work: Sequence[tuple[Any, int]],
    *,
    concurrency: int | None = None,
    processes: int = 4,
) -> Rate:
    """Output tokens of completions that are not streamed. A prompt is text or token ids."""
    bodies = [
        {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        for prompt, tokens in work
    ]
    return _spread(f"{url}/v1/completions", bodies, concurrency or len(bodies), processes)


def embedding_requests(
    url: str,
    model: str,
    texts: Sequence[str],
    *,
    seconds: float = 5,
    concurrency: int = 256,
    processes: int = 4,
) -> Rate:
    """Requests of one text each, in base64 as OpenAI's SDK asks for them."""
    bodies = [{"model": model, "input": text, "encoding_format": "base64"} for text in texts]
    return _spread(f"{url}/v1/embeddings", bodies, concurrency, processes, seconds)


def first_token_seconds(url: str, model: str, texts: Sequence[str]) -> float:
    """The median time to a chat's first text, one request at a time. The first few only warm up."""

    async def first_token(session: aiohttp.ClientSession, text: str) -> float:
        started = time.perf_counter()
        async with await _post(session, f"{url}/v1/chat/completions", _chat(model, text, 4)) as response:
            async for line in response.content:
                choices = orjson.loads(line[6:])["choices"] if line.startswith(b"data: {") else ()
                if any(choice["delta"].get("content") or choice.get("finish_reason") for choice in choices):
                    break
            seconds = time.perf_counter() - started
            await response.read()
        await asyncio.sleep(0.02)  # the server is idle again
        return seconds

    async def measure() -> list[float]:
        async with _session() as session:
            return [await first_token(session, text) for text in texts]

    return statistics.median(uvloop.run(measure())[len(texts) // 10 :])


def _chat(model: str, text: str, tokens: int) -> Json:
    return {
        "model": model,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _spread(
    url: str, bodies: list[Json], concurrency: int, processes: int, seconds: float | None = None
) -> Rate:
    processes = min(processes, len(bodies), concurrency)
    with ExitStack() as running:
        children = []
        for _ in range(processes):
            child = subprocess.Popen(
                [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            children.append(running.enter_context(child))
            running.callback(child.kill)
        for number, child in enumerate(children):
            callers = len(range(number, concurrency, processes))
            child.stdin.write(orjson.dumps([url, bodies[number::processes], callers, seconds]) + b"\n")
            child.stdin.flush()
        for child in children:
            child.stdout.readline()
        started = time.perf_counter()
        for child in children:
            child.stdin.close()  # the signal to go
        replies = [child.stdout.readline() for child in children]
        elapsed = time.perf_counter() - started
    if not all(replies):
        raise RuntimeError(f"the load on {url} failed; the cause is above")
    counts, cpu_seconds = zip(*map(orjson.loads, replies), strict=True)
    return Rate(sum(counts) / (seconds or elapsed), sum(counts), max(cpu_seconds) / elapsed)


async def _load(url: str, bodies: list[Json], callers: int, seconds: float | None) -> int:
    """Output tokens of all the bodies; or with `seconds`, replies in that time, after a second's warm-up."""
    waiting, count = itertools.cycle(bodies) if seconds else iter(bodies), 0
    counting_from = time.perf_counter() + 1

    async def call(session: aiohttp.ClientSession) -> None:
        nonlocal count
        for body in waiting:
            async with await _post(session, url, body) as response:
                if not seconds:
                    tokens = await _output_tokens(response, body)
                    count += tokens
                    continue
                await response.read()
            if (counted_for := time.perf_counter() - counting_from) > seconds:
                return
            count += counted_for > 0

    async with _session() as session, asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(call(session))
            await asyncio.sleep(0)
    return count


async def _output_tokens(response: aiohttp.ClientResponse, body: Json) -> int:
    if not body.get("stream"):
        return orjson.loads(await response.read())["usage"]["completion_tokens"]
    tail = b""
    async for piece in response.content.iter_any():
        tail = tail[-_TAIL_BYTES:] + piece
    last = orjson.loads(tail.split(b"\n\n")[-3].removeprefix(b"data: "))  # before [DONE]
    if "error" in last:
        raise RuntimeError(last["error"])
    return last["usage"]["completion_tokens"]


def _session() -> aiohttp.ClientSession:
    # vLLM closes a connection that is idle for five seconds, so we give it up sooner.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    headers = {"Content-Type": "application/json"}
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(1800))


async def _post(session: aiohttp.ClientSession, url: str, body: Json) -> aiohttp.ClientResponse:
    response = await session.post(url, data=orjson.dumps(body))
    if not response.ok:
        raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
    return response


def _child() -> None:
    share = orjson.loads(sys.stdin.buffer.readline())
    print("ready", flush=True)
    sys.stdin.buffer.read()
    before = time.process_time()
    count = uvloop.run(_load(*share))
    print([count, time.process_time() - before], flush=True)


if __name__ == "__main__":
    _child()
