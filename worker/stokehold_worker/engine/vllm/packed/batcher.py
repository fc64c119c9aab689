"""Cuts waiting inputs into batches by tokens, and keeps the device fed. There is no timer."""

import asyncio
import heapq
import itertools
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stokehold_worker.engine.prefixes import common_length
from stokehold_worker.engine.vllm.packed.forest import Ints
from stokehold_worker.engine.vllm.tokenizing.encoded import Encoded

MAX_INPUTS = 1024  # in one batch
VALUES_IN_A_BATCH = 2**25  # tokens times the model's width, which keeps activations near 1 GB

# With no CUDA graph, a GPU waits for the host unless a batch lasts well beyond its launch.
_LAUNCH_MARGIN, _MAX_STRETCHED_SECONDS = 1.5, 0.1
_MUCH = 8  # a prefix counts once it is an eighth of its input, or of a batch


class Head(NamedTuple):
    """What a request asks of the model's last step."""

    use_activation: bool = False
    dimensions: int | None = None
    salt: str = ""
    # A generator's output is a row for each token of an input's tree: its logprob, and then the logprob and
    # the id of each of the `top` likeliest tokens in its place.
    top: int | None = None
    scores_prompt: bool = False  # whether the prompt's tokens but the first have such rows too


def with_trees(prompts: Sequence[Ints], trees: Iterable[Ints]) -> Encoded:
    """A generator's inputs. A tree has two rows: its ids and their depths, in depth-first order."""
    rows = [
        np.concatenate([prompt, *tree], dtype=np.int32) for prompt, tree in zip(prompts, trees, strict=True)
    ]
    lengths, boundaries = (np.array(list(map(len, part)), np.int32) for part in (rows, prompts))
    return Encoded(np.concatenate(rows), lengths, boundaries)


class Finished(NamedTuple):
    """A batch that has left the device."""

    outputs: bytes = b""  # float32, end to end
    seconds: float = 0  # from its first kernel to its last
    launch_seconds: float = 0  # what the host took to queue those kernels


# A batch's runs of inputs that ask the same: how many inputs, and their Head.
Heads = list[tuple[int, Head]]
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
    prefixes: int = 4  # a batch computes a shared prefix anew, so it grows to this many times its length

    def within(self, tokens: int) -> "Pace":
        return replace(self, min_tokens=min(self.min_tokens, tokens), max_tokens=min(self.max_tokens, tokens))

    @property
    def sizes(self) -> list[int]:
        """The budgets that a batch may have, in tokens. They are few, so that each can have a CUDA graph."""
        doublings = range(self.max_tokens.bit_length())
        ladder = [self.min_tokens * halves * 2**doubling // 2 for doubling in doublings for halves in (2, 3)]
        return [size for size in ladder if size < self.max_tokens] + [self.max_tokens]


GPU_PACE = Pace(depth=2, seconds=0.02, min_tokens=2048, max_tokens=65_536, prefixes=64)
CPU_PACE = Pace(depth=1, seconds=0.08, min_tokens=128, max_tokens=4096)


@dataclass(order=True, slots=True)
class _Request:
    priority: int
    arrival: int
    encoded: Encoded = field(compare=False)
    head: Head = field(compare=False)
    starts: list[int] = field(compare=False)  # of each input among the ids, and the end of the last
    shared: list[int] = field(compare=False)  # each input's tokens that the one before has, and then 0
    costs: list[int] = field(compare=False)  # as `starts`, of the tokens to run, less those
    places: list[int] = field(compare=False)  # as `starts`, of the rows of `outputs`
    outputs: NDArray[np.float32] = field(compare=False)
    finished: asyncio.Future[None] = field(compare=False)
    sent: int = field(default=0, compare=False)

    def prompt(self, index: int) -> NDArray[np.int32]:
        return self.encoded.ids[self.starts[index] :][: self.encoded.boundaries[index]]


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
            (sum(end - first for _, first, end in spans), head)
            for head, spans in itertools.groupby(self.spans, key=lambda span: span[0].head)
        ]
        return b"".join(ids), b"".join(lengths), b"".join(boundaries), heads


class Batcher:
    def __init__(self, step: Step, width: int, pace: Pace, shares: bool = False) -> None:
        self.batches = self.tokens = 0
        self.device_seconds = 0.0
        self.failure: Exception | None = None
        self._step = step
        self._width = width
        self._pace = pace
        self._shares = shares
        self._budget = pace.min_tokens
        self._waiting: list[_Request] = []
        self._running: deque[_Batch] = deque()
        self._arrivals = itertools.count()
        self._driver: asyncio.Task[None] | None = None

    async def run(self, encoded: Encoded, head: Head, priority: int) -> NDArray[np.float32]:
        """A pooler's output has a row for each input. If cancelled, inputs that still wait are never run."""
        if self.failure:
            raise self.failure.with_traceback(None)
        request = self._request(encoded, head, priority)
        if len(request.outputs):
            heapq.heappush(self._waiting, request)
            if self._driver is None:
                self._driver = asyncio.create_task(self._drive())
            await request.finished
        return request.outputs

    def _request(self, encoded: Encoded, head: Head, priority: int) -> _Request:
        tokens, boundaries = encoded.lengths, encoded.boundaries
        shared, rows, width = np.zeros_like(tokens), np.ones_like(tokens), head.dimensions or self._width
        if self._shares and len(tokens):
            inputs = encoded.rows()
            prompts = [ids[:end] for ids, end in zip(inputs, boundaries.tolist(), strict=True)]
            shared[1:] = list(map(common_length, prompts, prompts[1:]))
            if head.top is not None:
                nodes, width = (tokens - boundaries) // 2, 1 + 2 * head.top
                depths = [ids[len(ids) - count :] for ids, count in zip(inputs, nodes.tolist(), strict=True)]
                tokens = boundaries + np.array(
                    [np.count_nonzero(tree[1:] > tree[:-1]) for tree in depths], np.int32
                )
                rows = nodes + (boundaries - 1) * head.scores_prompt
            shared *= _MUCH * shared >= tokens
        starts, costs, places = (
            list(itertools.accumulate(sizes.tolist(), initial=0))
            for sizes in (encoded.lengths, tokens - shared, rows)
        )
        outputs, finished = (
            np.empty((places[-1], width), np.float32),
            asyncio.get_running_loop().create_future(),
        )
        order = priority, next(self._arrivals)
        return _Request(
            *order, encoded, head, starts, [*shared.tolist(), 0], costs, places, outputs, finished
        )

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
                self._add(request, batch)
                if request.sent < len(request.encoded.lengths):
                    break
            heapq.heappop(self._waiting)
        batch.is_full = 2 * batch.tokens >= batch.budget or batch.inputs == MAX_INPUTS
        return batch

    def _add(self, request: _Request, batch: _Batch) -> None:
        """As many of its inputs as fit."""
        first, costs, pace, known = request.sent, request.costs, self._pace, 0
        if self._shares and batch.spans and (last := batch.spans[-1])[0].head.salt == request.head.salt:
            known = common_length(last[0].prompt(last[2] - 1), request.prompt(first))
            known *= _MUCH * known >= costs[first + 1] - costs[first]
        prefix = max(known, request.shared[first + 1])
        if _MUCH * (prefix - known) > batch.budget and 2 * batch.tokens >= batch.budget:
            return  # a long prefix had better begin the next batch than be computed in both
        batch.budget = max(batch.budget, min(pace.prefixes * prefix, pace.max_tokens))
        before = costs[first] - request.shared[first] + known
        end = bisect_right(costs, before + batch.budget - batch.tokens) - 1
        if not batch.spans:
            end = max(end, first + 1)  # an input longer than the budget runs alone
        end = min(end, first + MAX_INPUTS - batch.inputs)
        if end > first:
            batch.spans.append((request, first, end))
            batch.inputs += end - first
            batch.tokens += costs[end] - before
            request.sent = end

    def _deliver(self, batch: _Batch, data: bytes) -> None:
        values = np.frombuffer(data, np.float32)
        for request, first, end in batch.spans:
            rows = request.outputs[request.places[first] : request.places[end]]
            rows[:] = values[: rows.size].reshape(rows.shape)
            values = values[rows.size :]
            if end == len(request.encoded.lengths) and not request.finished.done():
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
