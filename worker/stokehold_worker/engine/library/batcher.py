"""Runs waiting inputs in batches of like length under a token budget, most urgent first."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from stokehold_worker.engine.interface import EngineDead


class _Input(NamedTuple):
    form: Hashable
    tokens: Any
    output: asyncio.Future[Any]


class Batcher:
    """`budget` counts padding too. Only the oldest `window` inputs are sorted, so that none starves."""

    def __init__(self, run: Callable[[Any, list[Any]], list[Any]], budget: int, window: int) -> None:
        self.batches = 0
        self.death: str | None = None
        self._run, self._budget, self._window = run, budget, window
        self._waiting: dict[int, deque[_Input]] = defaultdict(deque)  # by priority, as is the next
        self._planned: dict[int, deque[list[_Input]]] = defaultdict(deque)
        self._thread = ThreadPoolExecutor(1, "model")
        self._driver: asyncio.Task[None] | None = None

    async def run(self, form: Hashable, inputs: list[Any], priority: int) -> list[Any]:
        """Each input's output, or the error that it raised alone. If cancelled, what waits is never run."""
        loop = asyncio.get_running_loop()
        own = [_Input(form, tokens, loop.create_future()) for tokens in inputs]
        self._waiting[priority] += own
        if not self._driver or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        outputs = await asyncio.gather(*(input.output for input in own))
        if self.death:
            raise EngineDead(self.death)
        return outputs

    async def close(self) -> None:
        self.death = self.death or "the engine is closed"
        if self._driver:
            await self._driver
        self._thread.shutdown()

    async def _drive(self) -> None:
        while busy := [
            priority for priority in self._waiting if self._waiting[priority] or self._planned[priority]
        ]:
            waiting, planned = self._waiting[min(busy)], self._planned[min(busy)]
            if not planned:
                planned += self._cut([waiting.popleft() for _ in range(min(len(waiting), self._window))])
            batch = [input for input in planned.popleft() if not input.output.done()]
            outputs = await self._outputs_of(batch) if batch and not self.death else [None] * len(batch)
            if len(outputs) < len(batch):  # it failed, and only some of its inputs may deserve that
                planned.extendleft([input] for input in batch)
                continue
            for input, output in zip(batch, outputs, strict=True):
                if not input.output.done():
                    input.output.set_result(output)

    async def _outputs_of(self, batch: list[_Input]) -> list[Any]:
        inputs = [input.tokens for input in batch]
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, self._run, batch[0].form, inputs
            )
        except Exception as error:
            if isinstance(error, EngineDead):
                self.death = str(error)
            return [error.with_traceback(None)]  # whose frames hold the device's memory
        finally:
            self.batches += 1

    def _cut(self, inputs: list[_Input]) -> Iterator[list[_Input]]:
        batch: list[_Input] = []
        for input in sorted(inputs, key=lambda input: (hash(input.form), -input.tokens.shape[1])):
            if batch and not self._has_room(batch, input):
                yield batch
                batch = []
            batch.append(input)
        yield batch

    def _has_room(self, batch: list[_Input], input: _Input) -> bool:
        longest = batch[0].tokens.shape[1]
        # Once a batch repays its start, an input that would be a fifth padding does better in the next.
        budget = self._budget if input.tokens.shape[1] > 0.8 * longest else self._budget // 4
        return input.form == batch[0].form and (len(batch) + 1) * longest <= budget
