"""Cuts waiting inputs into batches by tokens, and keeps the device fed. There is no timer."""

import asyncio
import heapq
import itertools
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded

MAX_INPUTS = 1024  # in one batch
VALUES_IN_A_BATCH = 2**25  # tokens times the model's width, which keeps activations near 1 GB

# With no CUDA graph, a GPU waits for the host unless a batch lasts well beyond its launch.
_LAUNCH_MARGIN, _MAX_STRETCHED_SECONDS = 1.5, 0.1


class Head(NamedTuple):
    """What a request asks of the model's pooler."""

    use_activation: bool
    dimensions: int | None = None


class Finished(NamedTuple):
    """A batch that has left the device."""

    outputs: bytes = b""  # float32, end to end
    seconds: float = 0  # from its first kernel to its last
    launch_seconds: float = 0  # what the host took to queue those kernels


# A batch's runs of inputs that ask the same of the pooler: how many inputs, then the fields of a Head.
Heads = list[tuple[int, bool, int | None]]
# Starts a batch (ids, lengths and boundaries as int32; all may be empty). If asked to collect, it then waits
# for the oldest batch on the device.
Step = Callable[[bytes, bytes, bytes, Heads, bool], Awaitable[Finished]]


@dataclass(frozen=True, slots=True)
class Pace:
    """An urgent input waits for at most `depth` batches, each of which takes up to `seconds`."""

    depth: int  # full batches on the device; with one, it idles while the next is on its way
    seconds: float
    min_tokens: int  # below this, the cost of starting a batch outweighs its work
    max_tokens: int  # bounds the memory of activations

    def within(self, tokens: int) -> "Pace":
        return replace(self, min_tokens=min(self.min_tokens, tokens), max_tokens=min(self.max_tokens, tokens))

    @property
    def sizes(self) -> list[int]:
        """The budgets that a batch may have, in tokens. They are few, so that each can have a CUDA graph."""
        doublings = range(self.max_tokens.bit_length())
        ladder = [self.min_tokens * halves * 2**doubling // 2 for doubling in doublings for halves in (2, 3)]
        return [size for size in ladder if size < self.max_tokens] + [self.max_tokens]


GPU_PACE = Pace(depth=2, seconds=0.02, min_tokens=2048, max_tokens=65_536)
CPU_PACE = Pace(depth=1, seconds=0.08, min_tokens=128, max_tokens=4096)


@dataclass(order=True, slots=True)
class _Request:
    priority: int
    arrival: int
    encoded: Encoded = field(compare=False)
    head: Head = field(compare=False)
    starts: list[int] = field(compare=False)  # of each input among the ids, and the end of the last
    outputs: NDArray[np.float32] = field(compare=False)
    finished: asyncio.Future[None] = field(compare=False)
    sent: int = field(default=0, compare=False)


@dataclass(slots=True)
class _Batch:
    budget: int = 0  # in tokens
    spans: list[tuple[_Request, int, int]] = field(default_factory=list)  # each with its first and end input
    inputs: int = 0
    tokens: int = 0
    is_full: bool = False  # at least half

    def payload(self) -> tuple[bytes, bytes, bytes, Heads]:
        ids, lengths, boundaries = [], [], []
        for request, first, end in self.spans:
            ids.append(request.encoded.ids[request.starts[first] : request.starts[end]].data)
            lengths.append(request.encoded.lengths[first:end].data)
            boundaries.append(request.encoded.boundaries[first:end].data)
        heads = [
            (sum(end - first for _, first, end in spans), head.use_activation, head.dimensions)
            for head, spans in itertools.groupby(self.spans, key=lambda span: span[0].head)
        ]
        return b"".join(ids), b"".join(lengths), b"".join(boundaries), heads


class Batcher:
    def __init__(self, step: Step, width: int, pace: Pace) -> None:
        self.batches = self.tokens = 0
        self.device_seconds = 0.0
        self.failure: Exception | None = None
        self._step = step
        self._width = width
        self._pace = pace
        self._budget = pace.min_tokens
        self._waiting: list[_Request] = []
        self._running: deque[_Batch] = deque()
        self._arrivals = itertools.count()
        self._driver: asyncio.Task[None] | None = None

    async def run(self, encoded: Encoded, head: Head, priority: int) -> NDArray[np.float32]:
        """One output for each input. If cancelled, inputs that still wait are never run."""
        if self.failure:
            raise self.failure.with_traceback(None)
        outputs = np.empty((len(encoded.lengths), head.dimensions or self._width), np.float32)
        if len(outputs):
            starts = list(itertools.accumulate(encoded.lengths.tolist(), initial=0))
            finished = asyncio.get_running_loop().create_future()
            request = _Request(priority, next(self._arrivals), encoded, head, starts, outputs, finished)
            heapq.heappush(self._waiting, request)
            if self._driver is None:
                self._driver = asyncio.create_task(self._drive())
            await finished
        return outputs

    def fail(self, error: Exception) -> None:
        """End all work with this error, now and from now on."""
        self.failure = self.failure or error
        if self._driver:
            self._driver.cancel()
        running = [request for batch in self._running for request, _, _ in batch.spans]
        for request in self._waiting + running:
            if not request.finished.done():
                request.finished.set_exception(error)
        self._waiting.clear()
        self._running.clear()

    async def _drive(self) -> None:
        try:
            while True:
                batch = self._cut() if self._may_start() else _Batch()
                if batch.spans:
                    self._running.append(batch)
                if not self._running:
                    return
                collect = not (self._waiting and self._may_start())
                finished = await self._step(*batch.payload(), collect)
                if collect:
                    self._deliver(self._running[0], finished.outputs)
                    self._record(self._running.popleft(), finished)
        except Exception as error:
            self._driver = None
            self.fail(error)
        finally:
            self._driver = None

    def _may_start(self) -> bool:
        """A small batch does not count towards the depth: it ends before the next could be on the device."""
        depth = self._pace.depth
        if len(self._running) >= depth and not self._running[0].is_full:
            return False  # its outputs are ready, and should not wait for a launch
        full_batches = sum(batch.is_full for batch in self._running)
        return full_batches < depth and len(self._running) <= depth

    def _cut(self) -> _Batch:
        """Of one priority, so that urgent inputs do not wait for others in their own batch."""
        batch = _Batch(self._budget)
        while self._waiting:
            request = self._waiting[0]
            if batch.spans and request.priority != batch.spans[0][0].priority:
                break
            if not request.finished.cancelled():
                first, starts = request.sent, request.starts
                end = bisect_right(starts, starts[first] + batch.budget - batch.tokens) - 1
                if not batch.spans:
                    end = max(end, first + 1)  # an input longer than the budget runs alone
                end = min(end, first + MAX_INPUTS - batch.inputs)
                if end > first:
                    batch.spans.append((request, first, end))
                    batch.inputs += end - first
                    batch.tokens += starts[end] - starts[first]
                    request.sent = end
                if request.sent < len(request.outputs):
                    break
            heapq.heappop(self._waiting)
        batch.is_full = 2 * batch.tokens >= batch.budget or batch.inputs == MAX_INPUTS
        return batch

    def _deliver(self, batch: _Batch, data: bytes) -> None:
        values = np.frombuffer(data, np.float32)
        for request, first, end in batch.spans:
            rows = request.outputs[first:end]
            rows[:] = values[: rows.size].reshape(rows.shape)
            values = values[rows.size :]
            if end == len(request.outputs) and not request.finished.done():
                request.finished.set_result(None)

    def _record(self, batch: _Batch, finished: Finished) -> None:
        self.batches += 1
        self.tokens += batch.tokens
        self.device_seconds += finished.seconds
        pace = self._pace
        allowed = max(pace.seconds, min(_LAUNCH_MARGIN * finished.launch_seconds, _MAX_STRETCHED_SECONDS))
        # A small, quick batch is mostly fixed cost, and says little about a full one.
        if finished.seconds > allowed or batch.is_full:
            # While the device waits for the launch, more tokens are free. The whole budget then counts,
            # or it would never grow to hold a second long input.
            is_launch_bound = batch.is_full and finished.launch_seconds > 0.9 * finished.seconds
            tokens = max(batch.tokens, batch.budget) if is_launch_bound else batch.tokens
            affordable = tokens * allowed / max(finished.seconds, 1e-6)
            self._budget = min(pace.sizes, key=lambda size: abs(math.log(size / affordable)))
