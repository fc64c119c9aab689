"""vLLM's FlashAttention back end, which reads a shared prefix once for all the sequences that share it.

One call covers the groups' spans, another each sequence's own tokens, and the parts are merged.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import flash_attn
from vllm.v1.worker.gpu.buffer_utils import async_copy_to_gpu

from stokehold_worker.engine.vllm.decode.groups import LEVELS, Groups, Ints
from stokehold_worker.engine.vllm.kernels import single_queries
from stokehold_worker.engine.vllm.kernels.cascade import add_shared

# Up to this many sequences leave most of a GPU idle, unless their spans are split among its processors.
_FEW_SEQUENCES, _SPLITS = 128, 8


@dataclass(frozen=True)
class Plan:
    """`Groups` on the GPU, with lengths in tokens. Its tensors keep their addresses, for CUDA graphs."""

    members: Any
    starts: Any
    blocks: Any
    lengths: Any
    places: Any
    shared: Any
    own_blocks: Any
    own_lengths: Any

    @classmethod
    def empty(cls, sequences: int, blocks: int, device: Any) -> "Plan":
        def zeros(*shape: int) -> Any:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        return cls(
            members=zeros(LEVELS * sequences),
            starts=zeros(sequences + 1),
            blocks=zeros(sequences, blocks),
            lengths=zeros(sequences),
            places=zeros(sequences, LEVELS) - 1,
            shared=zeros(sequences),
            own_blocks=zeros(sequences, blocks),
            own_lengths=zeros(sequences),
        )

    def load(self, groups: Groups, own_blocks: Ints, block_size: int) -> None:
        """What `groups` leave over becomes empty groups, and sequences that are in none."""
        _fill(self.members, groups.members, 0)
        _fill(self.starts, groups.starts, len(groups.members))
        _fill(self.lengths, groups.lengths * block_size, 0)
        _fill(self.places, groups.places, -1)
        _fill(self.shared, groups.shared * block_size, 0)
        for table, values in ((self.blocks, groups.blocks), (self.own_blocks, own_blocks)):
            async_copy_to_gpu(values, out=table[: values.shape[0], : values.shape[1]])

    def first(self, sequences: int) -> "Plan":
        sizes = {"members": LEVELS * sequences, "starts": sequences + 1}
        return Plan(**{name: tensor[: sizes.get(name, sequences)] for name, tensor in vars(self).items()})


def _fill(tensor: Any, values: Ints, rest: int) -> None:
    whole = np.full(tensor.shape, rest, np.int32)
    whole[: len(values)] = values
    async_copy_to_gpu(whole, out=tensor)


class SharingBuilder(flash_attn.FlashAttentionMetadataBuilder):
    """The runner sets `plan` and `singles` for each step."""

    plan: Plan | None = None
    singles = 0  # so many sequences lead the batch with one query each, and go to `single_queries`

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        batch, plan = common_attn_metadata, self.plan and self.plan.first(common_attn_metadata.num_reqs)
        if plan:  # vLLM then plans its own call as if the shared spans were not there
            torch.sub(batch.seq_lens, plan.shared, out=plan.own_lengths)
            batch = replace(batch, seq_lens=plan.own_lengths, block_table_tensor=plan.own_blocks)
        singles = min(self.singles, batch.num_reqs)
        # A fast build leaves out FlashAttention's schedule, which would be for the whole batch.
        step = super().build(common_prefix_len, batch, fast_build or bool(singles))
        step.plan, step.singles = plan, singles
        if 0 < singles < batch.num_reqs:
            step.query_start_loc = step.query_start_loc[singles:] - singles
        return step


class SharingImpl(flash_attn.FlashAttentionImpl):
    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, cache: Any, step: Any, output: Any, **fused: Any
    ) -> Any:
        if step is None or not (step.plan or step.singles):
            return super().forward(layer, query, key, value, cache, step, output, **fused)
        keys, values = map(canonicalize_singleton_dim_strides, cache.transpose(1, 2).chunk(2, dim=-1))
        tokens = step.num_actual_tokens
        attend(query[:tokens], keys, values, step, self.scale, output[:tokens])
        return output


def attend(query: Any, keys: Any, values: Any, step: Any, scale: float, output: Any) -> None:
    """Only sequences with one query are in groups. They lead the batch, so their rows are their numbers."""
    plan, singles, sequences = step.plan, step.singles, len(step.seq_lens)
    common = {"k": keys, "v": values, "max_seqlen_k": step.max_seq_len, "softmax_scale": scale}
    common |= {"return_softmax_lse": True, "fa_version": 3}
    if singles < sequences:
        _, own_lse = flash_attn.flash_attn_varlen_func(
            q=query[singles:],
            out=output[singles:],
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            seqused_k=step.seq_lens[singles:],
            block_table=step.block_table[singles:],
            causal=True,
            scheduler_metadata=step.scheduler_metadata,
            num_splits=step.max_num_splits,
            **common,
        )
    if singles:
        own_lse = single_queries.attend(query[:singles], keys, values, step, scale, output)
    if plan:
        over_spans = partial(
            flash_attn.flash_attn_varlen_func,
            cu_seqlens_q=plan.starts,
            max_seqlen_q=sequences,
            seqused_k=plan.lengths,
            block_table=plan.blocks,
            num_splits=_SPLITS if sequences <= _FEW_SEQUENCES else 1,
            **common,
        )
        add_shared(over_spans, query, output, own_lse, plan.members, plan.places[: singles or sequences])


class SharingBackend(flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SharingImpl]:
        return SharingImpl

    @staticmethod
    def get_builder_cls() -> type[SharingBuilder]:
        return SharingBuilder
