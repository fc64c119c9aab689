"""How much of a step is in flight at once. It follows the fleet, as workers join and leave."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable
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
_DEPTH_WHILE_LOOKING = 2  # a row that is sent before a sort begins cannot join its group


class Share(NamedTuple):
    """What some rows take up of a window."""

    target: Target
    rows: int
    row_bytes: int


class Window:
    def __init__(self, batch_size: int | None) -> None:
        self.models: dict[str, ModelStatus] = {}
        self._batch_size = batch_size
        self._rows: Counter[Target] = Counter()  # in flight
        self._bytes = 0
        self._changed = asyncio.Event()

    def observe(self, models: Iterable[ModelStatus]) -> None:
        self.models = self.models | {model.name: model for model in models}
        self._changed.set()

    @property
    def busy_models(self) -> set[str]:
        return {target.model for target in +self._rows}

    def task_size(self, target: Target) -> tuple[int, int]:
        """In rows: the usual size, and the most that keeps a group together."""
        requests = target.questions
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

    async def enter(self, rows: Rows, *, is_looking_ahead: bool) -> Share:
        """Waits until the window is not full."""
        depth = _DEPTH_WHILE_LOOKING if is_looking_ahead else _DEPTH[rows.target.kind]
        while self._is_full(rows.target, depth):
            self._changed.clear()
            await self._changed.wait()
        share = Share(rows.target, len(rows), rows.nbytes // len(rows) + self._vector_bytes(rows.target))
        self._rows[share.target] += share.rows
        self._bytes += share.rows * share.row_bytes
        return share

    def leave(self, share: Share) -> None:
        self._rows[share.target] -= share.rows
        self._bytes -= share.rows * share.row_bytes
        self._changed.set()

    def _is_full(self, target: Target, depth: int) -> bool:
        model = self.models.get(target.model)
        ready = [w.engine.slots for w in (model.workers if model else ()) if w.engine and w.state == "ready"]
        # With no worker up there is still a backlog, which is what wakes a model or scales it from zero.
        slots = sum(ready) or self._engine(target).slots
        tasks = _SPARE_TASKS + 2 * len(ready)
        most_rows = depth * slots / target.questions + tasks * self.task_size(target)[0]
        return self._rows[target] >= most_rows or self._bytes >= WINDOW_BYTES

    def _engine(self, target: Target) -> EngineInfo:
        model = self.models.get(target.model)
        return (model and model.engine) or _UNKNOWN_ENGINE

    def _vector_bytes(self, target: Target) -> int:
        """As float32 in base64."""
        return 6 * (self._engine(target).dimensions or 1024) if target.kind == "embed" else 1
