"""Cuts waiting texts into batches by tokens, and keeps the device fed. There is no timer."""

import asyncio
import heapq
import itertools
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stokehold_worker.engine.vllm.packed.tokens import ID_BYTES

MAX_TEXTS = 1024  # in one batch

# Starts a batch (ids and lengths as int32; both may be empty). If asked to collect, it then waits for
# the oldest batch on the device and returns its float32 vectors and the seconds that it took.
Step = Callable[[bytes, bytes, bool], Awaitable[tuple[bytes, float]]]


@dataclass(frozen=True, slots=True)
class Pace:
    """An urgent text waits for at most `depth` batches, each of which takes up to `seconds`."""

    depth: int  # batches on the device; with too few, it idles whenever the event loop is busy
    seconds: float
    min_tokens: int  # below this, the cost of starting a batch outweighs its work
    max_tokens: int  # bounds the memory of activations


GPU_PACE = Pace(depth=3, seconds=0.03, min_tokens=4096, max_tokens=65_536)
CPU_PACE = Pace(depth=1, seconds=0.08, min_tokens=128, max_tokens=4096)


@dataclass(order=True, slots=True)
class _Texts:
    priority: int
    arrival: int
    ids: bytes = field(compare=False)
    lengths: list[int] = field(compare=False)
    starts: list[int] = field(compare=False)
    vectors: NDArray[np.float32] = field(compare=False)
    finished: asyncio.Future[None] = field(compare=False)
    sent: int = field(default=0, compare=False)


@dataclass(slots=True)
class _Batch:
    spans: list[tuple[_Texts, int, int]] = field(default_factory=list)
    texts: int = 0
    tokens: int = 0

    def payload(self) -> tuple[bytes, bytes]:
        ids, lengths = [], array("i")
        for texts, first, end in self.spans:
            ids.append(texts.ids[texts.starts[first] * ID_BYTES : texts.starts[end] * ID_BYTES])
            lengths.extend(texts.lengths[first:end])
        return b"".join(ids), lengths.tobytes()


class Batcher:
    def __init__(self, step: Step, width: int, pace: Pace) -> None:
        self.batches = self.tokens = 0
        self.device_seconds = 0.0
        self.failure: Exception | None = None
        self._step = step
        self._width = width
        self._pace = pace
        self._budget = pace.min_tokens
        self._waiting: list[_Texts] = []
        self._running: deque[_Batch] = deque()
        self._arrivals = itertools.count()
        self._driver: asyncio.Task[None] | None = None

    async def run(self, ids: bytes, lengths: list[int], priority: int) -> NDArray[np.float32]:
        """One pooled vector for each length. If cancelled, texts that still wait are never run."""
        if self.failure:
            raise self.failure.with_traceback(None)
        vectors = np.empty((len(lengths), self._width), np.float32)
        if lengths:
            starts = list(itertools.accumulate(lengths, initial=0))
            finished = asyncio.get_running_loop().create_future()
            texts = _Texts(priority, next(self._arrivals), ids, lengths, starts, vectors, finished)
            heapq.heappush(self._waiting, texts)
            if self._driver is None:
                self._driver = asyncio.create_task(self._drive())
            await finished
        return vectors

    def fail(self, error: Exception) -> None:
        """End all work with this error, now and from now on."""
        self.failure = self.failure or error
        if self._driver:
            self._driver.cancel()
        running = [texts for batch in self._running for texts, _, _ in batch.spans]
        for texts in self._waiting + running:
            if not texts.finished.done():
                texts.finished.set_exception(error)
        self._waiting.clear()
        self._running.clear()

    async def _drive(self) -> None:
        try:
            while (batch := self._cut()).spans or self._running:
                if batch.spans:
                    self._running.append(batch)
                collect = not self._waiting or len(self._running) >= self._pace.depth
                vectors, seconds = await self._step(*batch.payload(), collect)
                if collect:
                    self._deliver(self._running[0], vectors)
                    self._record(self._running.popleft(), seconds)
        except Exception as error:
            self._driver = None
            self.fail(error)
        finally:
            self._driver = None

    def _cut(self) -> _Batch:
        batch = _Batch()
        while self._waiting:
            texts = self._waiting[0]
            if not texts.finished.cancelled():
                first, starts = texts.sent, texts.starts
                fitting = bisect_right(starts, starts[first] + self._budget - batch.tokens) - 1
                # A text longer than the budget runs alone.
                end = min(
                    fitting if batch.spans else max(fitting, first + 1), first + MAX_TEXTS - batch.texts
                )
                if end > first:
                    batch.spans.append((texts, first, end))
                    batch.texts += end - first
                    batch.tokens += starts[end] - starts[first]
                    texts.sent = end
                if texts.sent < len(texts.lengths):
                    break
            heapq.heappop(self._waiting)
        return batch

    def _deliver(self, batch: _Batch, data: bytes) -> None:
        vectors, row = np.frombuffer(data, np.float32).reshape(batch.texts, self._width), 0
        for texts, first, end in batch.spans:
            texts.vectors[first:end] = vectors[row : row + end - first]
            row += end - first
            if end == len(texts.lengths) and not texts.finished.done():
                texts.finished.set_result(None)

    def _record(self, batch: _Batch, seconds: float) -> None:
        self.batches += 1
        self.tokens += batch.tokens
        self.device_seconds += seconds
        pace = self._pace
        # A small, quick batch is mostly fixed cost, and says little about a full one.
        if seconds > pace.seconds or 2 * batch.tokens >= self._budget:
            affordable = int(batch.tokens * pace.seconds / max(seconds, 1e-6))
            # Few distinct sizes let the device's allocator reuse its blocks.
            rounded = 1 << max(0, affordable.bit_length() - 1)
            self._budget = min(max(rounded, pace.min_tokens), pace.max_tokens)
