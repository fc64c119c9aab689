"""The model runner's part in shared prefixes: for each step, it decides whether to share, and what.

The host decides, so a step that shares nothing is vLLM's own, with vLLM's own CUDA graph.
"""

from typing import Any

import numpy as np
from vllm.config import CUDAGraphMode

from stokehold_worker.engine.vllm.decode.attention import Plan
from stokehold_worker.engine.vllm.decode.bursts import BurstRunner
from stokehold_worker.engine.vllm.decode.groups import blocks_from, find_groups

_FEWEST_SEQUENCES = 8
# Of each layer's cache. To read this much takes about as long as the second call and the merge.
LEAST_SAVED_BYTES = 2**27


class SharingRunner(BurstRunner):
    shared_steps = 0  # planned so far
    least_saved_bytes = LEAST_SAVED_BYTES
    _plan: Plan | None = None

    def has_one_block_table(self) -> bool:
        return bool(self.block_tables.blocks_per_kv_block == [1] and len(self.attn_groups[0]) == 1)

    def share_prefixes(self) -> None:
        """Call it once the cache exists, and before graphs are captured."""
        [[group]], [table] = self.attn_groups, self.block_tables.input_block_tables
        self._builder, self._cache = group.get_metadata_builder(0), group.kv_cache_spec
        self._plan = Plan.empty(table.shape[0], table.shape[1], self.device)
        self._plain_graphs, self._sharing_graphs = self.cudagraph_manager.graphs, {}  # type: ignore[var-annotated]
        self._table = np.zeros(table.shape, np.int32)  # vLLM keeps its own on the GPU alone
        tables, append = self.block_tables, self.block_tables.append_block_ids

        def append_to_both(row: int, blocks: tuple[list[int]], overwrite: bool) -> None:
            append(row, blocks, overwrite)
            end = tables.num_blocks.np[0, row]
            self._table[row, end - len(blocks[0]) : end] = blocks[0]

        tables.append_block_ids = append_to_both

    def capture_model(self) -> int:
        size: int = super().capture_model()
        shapes = [shape for shape in self.cudagraph_manager.graphs if shape.num_reqs >= _FEWEST_SEQUENCES]
        if self._plan and shapes:
            self.cudagraph_manager._capture_descs = {CUDAGraphMode.FULL: shapes}
            self._use(self._plan)
            size += super().capture_model()
            self._use(None)
        return size

    def prepare_inputs(self, step: Any, shape: Any) -> Any:
        batch = super().prepare_inputs(step, shape)
        if self._plan:
            self._use(self._plan if self._load_groups(batch, self._plan) else None)
        return batch

    def _use(self, plan: Plan | None) -> None:
        self._builder.plan = plan
        self.cudagraph_manager.graphs = self._sharing_graphs if plan else self._plain_graphs

    def _load_groups(self, batch: Any, plan: Plan) -> bool:
        """Whether the batch has any that are worth it."""
        decoding = int(np.count_nonzero(batch.num_scheduled_tokens == 1))
        if decoding < _FEWEST_SEQUENCES:
            return False
        rows, block_size = batch.idx_mapping_np, self._cache.block_size
        groups = find_groups(
            self._table, rows[:decoding], batch.num_computed_tokens_np[:decoding] // block_size
        )
        if groups is None or groups.saved_blocks * self._cache.page_size_bytes < self.least_saved_bytes:
            return False
        shared = np.pad(groups.shared, (0, len(rows) - decoding))
        most_own = (self.block_tables.num_blocks.np[0, rows] - shared).max()
        plan.load(groups, blocks_from(self._table, rows, shared, most_own), block_size)
        self.shared_steps += 1
        return True
