"""The model runner's part in attention: for each step, it decides what to share, and which kernel reads.

The host decides, so a step that would gain nothing is vLLM's own, with vLLM's own CUDA graph.
"""

import sys
from typing import Any

import numpy as np
from vllm.config import CUDAGraphMode

from stokehold_worker.engine.vllm.decode.attention import Plan
from stokehold_worker.engine.vllm.decode.bursts import BurstRunner
from stokehold_worker.engine.vllm.decode.groups import Groups, blocks_from, find_groups
from stokehold_worker.engine.vllm.kernels import single_queries

_FEWEST_SEQUENCES = 8
_ALL = sys.maxsize  # sequences of a batch, with its padding
# Of each layer's cache. To read this much takes about as long as the second call and the merge.
LEAST_SAVED_BYTES = 2**27
# `single_queries` has a program for each sequence and head of the cache. So many fill the memory's bandwidth.
_PROGRAMS_AT_ONCE = 256


class SharingRunner(BurstRunner):
    shared_steps = singles_steps = 0  # planned so far
    least_saved_bytes = LEAST_SAVED_BYTES
    _plan: Plan | None = None

    def has_one_block_table(self) -> bool:
        return bool(self.block_tables.blocks_per_kv_block == [1] and len(self.attn_groups[0]) == 1)

    def share_prefixes(self) -> None:
        """Call it once the cache exists, and before graphs are captured."""
        [[group]], [table] = self.attn_groups, self.block_tables.input_block_tables
        self._builder, self._cache = group.get_metadata_builder(0), group.kv_cache_spec
        self._plan = Plan.empty(table.shape[0], table.shape[1], self.device)
        self._graphs = {"stock": self.cudagraph_manager.graphs, "singles": {}, "sharing": {}}
        # A graph of a whole mixed batch could not tell its single queries from the others.
        mixes_in_graphs = self.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        self._has_kernel = self._cache.head_size in single_queries.WIDTHS and not mixes_in_graphs
        self._table = np.zeros(table.shape, np.int32)  # vLLM keeps its own on the GPU alone
        tables, append = self.block_tables, self.block_tables.append_block_ids

        def append_to_both(row: int, blocks: tuple[list[int]], overwrite: bool) -> None:
            append(row, blocks, overwrite)
            end = tables.num_blocks.np[0, row]
            self._table[row, end - len(blocks[0]) : end] = blocks[0]

        tables.append_block_ids = append_to_both

    def capture_model(self) -> int:
        size: int = super().capture_model()
        if not self._plan:
            return size
        shapes = [shape for shape in self.cudagraph_manager.graphs if shape.num_reqs >= _FEWEST_SEQUENCES]
        many = [shape for shape in shapes if self._are_many(shape.num_reqs)]
        few = [shape for shape in shapes if shape not in many]
        for plan, singles, some in ((None, _ALL, many), (self._plan, _ALL, many), (self._plan, 0, few)):
            if some:
                self.cudagraph_manager._capture_descs = {CUDAGraphMode.FULL: some}
                self._use(plan, singles)
                size += super().capture_model()
        self._use(None, 0)
        return size

    def prepare_inputs(self, step: Any, shape: Any) -> Any:
        batch = super().prepare_inputs(step, shape)
        if self._plan:
            self._use(*self._choose(batch, self._plan))
        return batch

    def _use(self, plan: Plan | None, singles: int) -> None:
        self._builder.plan, self._builder.singles = plan, singles
        self.cudagraph_manager.graphs = self._graphs["sharing" if plan else "singles" if singles else "stock"]

    def _are_many(self, sequences: int) -> bool:
        return self._has_kernel and sequences >= single_queries.MANY_SEQUENCES

    def _choose(self, batch: Any, plan: Plan) -> tuple[Plan | None, int]:
        """The plan, if it has groups that are worth it, and how many sequences `single_queries` takes."""
        decoding = int(np.count_nonzero(batch.num_scheduled_tokens == 1))
        if decoding < _FEWEST_SEQUENCES:
            return None, 0
        rows = batch.idx_mapping_np
        past = batch.num_computed_tokens_np[:decoding] // self._cache.block_size
        groups = find_groups(self._table, rows[:decoding], past)
        if groups and groups.saved_blocks * self._cache.page_size_bytes < self.least_saved_bytes:
            groups = None
        is_mixed, singles = decoding < len(rows), 0
        if self._are_many(decoding if is_mixed else batch.num_reqs_after_padding):
            longest = (past - groups.shared if groups else past).max()
            # One long sequence would hold up the step, where FlashAttention splits it.
            if longest * _PROGRAMS_AT_ONCE > past.sum() * self._cache.num_kv_heads:
                return None, 0
            singles = decoding if is_mixed else _ALL
            self.singles_steps += 1
        if groups:
            self._load(plan, groups, rows)
        return groups and plan, singles

    def _load(self, plan: Plan, groups: Groups, rows: Any) -> None:
        shared = np.pad(groups.shared, (0, len(rows) - len(groups.shared)))
        most_own = (self.block_tables.num_blocks.np[0, rows] - shared).max()
        plan.load(groups, blocks_from(self._table, rows, shared, most_own), self._cache.block_size)
        self.shared_steps += 1
