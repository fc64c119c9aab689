"""When an engine may load on its GPUs.

vLLM sizes its KV cache by how far the whole GPU's free memory falls while it loads, so it would count a
neighbour's allocations as its own. An engine that measures therefore loads alone. Its siblings are told the
size that it found, measure nothing, and load side by side. They also find the model compiled.
Engines whose settings state the size measure nothing either.

An engine of a share always loads alone. It sleeps once as it starts, and vLLM fails a sleep during which
the GPU's free memory falls.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.changes import Changes
from stokehold_worker.supervisor.layout.placement import Placement


@dataclass(eq=False, slots=True)
class Turn:
    placement: Placement
    given_blocks: int | None  # of KV cache, as a sibling found
    found_blocks: int | None = None  # the caller sets this once the engine is warm

    @property
    def loads_alone(self) -> bool:
        model = self.placement.model
        return bool(model.share) or not (self.given_blocks or model.engine.get("kv_cache_memory_bytes"))

    @property
    def model(self) -> ModelSettings:
        """The settings to load with."""
        model = self.placement.model
        if self.given_blocks is None or model.backend != "vllm":
            return model
        # A size in bytes turns the measuring off, and the number of blocks then overrides that size.
        share = float(model.engine.get("gpu_memory_utilization", 0)) * self.placement.gpus[0].memory
        cache = {"kv_cache_memory_bytes": int(share) or 2**30, "num_gpu_blocks_override": self.given_blocks}
        return model.model_copy(update={"engine": cache | model.engine})


class Loading:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._turns: list[Turn] = []
        self._blocks: dict[tuple[str, ...], int] = {}

    @asynccontextmanager
    async def turn(self, placement: Placement) -> AsyncIterator[Turn]:
        key = (placement.model.model_dump_json(), *(gpu.id for gpu in placement.gpus))
        await self._changes.until(lambda: self._may_load(Turn(placement, self._blocks.get(key))))
        turn = Turn(placement, self._blocks.get(key))
        self._turns.append(turn)
        try:
            yield turn
        finally:
            self._turns.remove(turn)
            if turn.found_blocks and placement.gpus and placement.model.replicas != 1:
                self._blocks[key] = turn.found_blocks
            else:  # the size may be why it failed, so the next try measures
                self._blocks.pop(key, None)
            self._changes.notify()

    def _may_load(self, turn: Turn) -> bool:
        neighbours = [other for other in self._turns if set(other.placement.gpus) & set(turn.placement.gpus)]
        return not neighbours or not any(one.loads_alone for one in [turn, *neighbours])
