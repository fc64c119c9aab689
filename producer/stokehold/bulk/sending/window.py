"""How much of a step is in flight at once. It follows the fleet, as workers join and leave."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stokehold.bulk.sending.rows import Rows, Target
from stokehold_core.jobs.limits import MAX_INPUTS
from stokehold_core.jobs.status import EngineInfo, ModelStatus

# Of inputs, kept columns and expected vectors. It bounds the runner's memory and Redis's.
WINDOW_BYTES = 2**28

_UNKNOWN_ENGINE = EngineInfo(slots=256)
_TASK_VECTOR_BYTES = 2**24
_TOKEN_TASKS = ("token_embed", "token_classify", "plugin")
_SPARE_TASKS = 4  # being read, sent or written
# Rows in flight for each slot. Most of a generate task's rows end long before its longest answer does.
_DEPTH = {"embed": 2, "pool": 4, "generate": 8}


class Share(NamedTuple):
    """What some rows take up of a window."""

    target: Target | None
    rows: int
    weight: int


class Window:
    def __init__(self, batch_size: int | None) -> None:
        self.models: dict[str, ModelStatus] = {}
        self._batch_size = batch_size
        self.most_depth: Callable[[], float] = lambda: math.inf  # a limit on the rows for each slot
        self._rows: Counter[Target | None] = Counter()  # in flight
        self._bytes = 0
        self._changed = asyncio.Event()

    def observe(self, models: Iterable[ModelStatus]) -> None:
        self.models = self.models | {model.name: model for model in models}
        self._changed.set()

    @property
    def busy_models(self) -> set[str]:
        return {target.model for target, rows in self._rows.items() if target and rows}

    def task_size(self, target: Target) -> tuple[int, int]:
        """In rows: the usual size, and the most that keeps a group together."""
        requests = target.questions or 1  # for each row
        if self._batch_size:
            rows = min(self._batch_size, MAX_INPUTS // requests)
            return rows, rows
        engine = self._engine(target)
        # In shared batches, pool rows are as quick as embed rows. One output for each token is too large.
        is_quick_pool = target.kind == "pool" and engine.pools_in_batches and target.task not in _TOKEN_TASKS
        if target.kind == "embed" or is_quick_pool:
            rows = min(1024, max(16, engine.slots // 8), _TASK_VECTOR_BYTES // self._vector_bytes(target))
            return rows, rows
        if target.one_pass_share and engine.packed:
            rows = min(512, max(16, engine.slots // target.one_pass_share))
            return math.ceil(rows / requests), math.ceil(2 * rows / requests)
        rows = min(16, max(1, engine.slots // 32))
        return math.ceil(rows / requests), math.ceil(max(16, 4 * rows) / requests)

    async def enter(self, rows: Rows) -> Share:
        """Waits until the window is not full."""
        while self._is_full(rows.target):
            self._changed.clear()
            await self._changed.wait()
        weight = rows.nbytes + (len(rows) * self._vector_bytes(rows.target) if rows.target else 0)
        self._rows[rows.target] += len(rows)
        self._bytes += weight
        return Share(rows.target, len(rows), weight)

    def leave(self, shares: Iterable[Share]) -> None:
        for share in shares:
            self._rows[share.target] -= share.rows
            self._bytes -= share.weight
        self._changed.set()

    def _is_full(self, target: Target | None) -> bool:
        rows_out = self._rows[target]
        if target is None:
            return rows_out > 0
        model = self.models.get(target.model)
        ready = [w.engine.slots for w in (model.workers if model else ()) if w.engine and w.state == "ready"]
        # With no worker up there is still a backlog, which is what wakes a model or scales it from zero.
        slots = sum(ready) or self._engine(target).slots
        tasks = _SPARE_TASKS + 2 * len(ready)
        depth = min(_DEPTH[target.kind], self.most_depth()) / (target.questions or 1)
        return rows_out >= depth * slots + tasks * self.task_size(target)[0] or self._bytes >= WINDOW_BYTES

    def _engine(self, target: Target) -> EngineInfo:
        model = self.models.get(target.model)
        return (model and model.engine) or _UNKNOWN_ENGINE

    def _vector_bytes(self, target: Target) -> int:
        """As float32 in base64."""
        return 6 * (self._engine(target).dimensions or 1024) if target.kind == "embed" else 1
