"""vLLM's own model and its last step, run on inputs that lie end to end with no padding."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.pooler.seqwise import LastPool
from vllm.pooling_params import PoolingParams
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from stokehold_worker.engine.vllm.packed.attention import Layout
from stokehold_worker.engine.vllm.packed.batcher import Head, Heads

_LOGITS_AT_ONCE = 2**27  # which take 256 MiB, and a few times that on a CPU; vLLM leaves its sampler more


class Batch(NamedTuple):
    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    boundaries: NDArray[np.int32]  # how many of each input's tokens have the first token type
    heads: Heads

    def lay_out(self, tokens: int, inputs: int) -> NDArray[np.int32]:
        """Ids, positions, token types and starts, in one array for one copy to the device.

        Room to spare becomes one more input, since rows that attention skipped could hold NaN.
        """
        flat = np.zeros(3 * tokens + inputs + 1, np.int32)
        ids, positions, types = flat[: 3 * tokens].reshape(3, tokens)[:, : len(self.ids)]
        starts = flat[3 * tokens :]
        starts[1:] = tokens
        starts[1 : len(self.lengths) + 1] = self.lengths.cumsum()
        ids[:] = self.ids
        positions[:] = np.arange(len(ids), dtype=np.int32) - starts[: len(self.lengths)].repeat(self.lengths)
        types[:] = positions >= self.boundaries.repeat(self.lengths)
        return flat


class Model:
    def __init__(self, module: Any, config: Any, task: str) -> None:
        self._module, self._config, self._task = module, config, task
        self._takes_types = "token_type_ids" in inspect.signature(module.forward).parameters
        self.generates = self.reads_only_ends = task == "generate"
        if not self.generates:
            # Past vLLM's dispatcher, which would take the outputs apart row by row.
            self._pooler = getattr(module.pooler, "poolers_by_task", {}).get(task, module.pooler)
            self._pooler_reads_ids = self._pooler.get_pooling_updates(task).requires_token_ids
            takes_last = isinstance(getattr(self._pooler, "pooling", None), LastPool)
            self.reads_only_ends = takes_last and not (self._pooler_reads_ids or self._takes_types)

    def hidden_states(self, flat: Tensor, tokens: int, longest: int) -> Tensor:
        """`flat` is a batch's layout, on the device."""
        ids, positions, types = flat[: 3 * tokens].view(3, tokens)
        more = {"token_type_ids": types} if self._takes_types else {}
        return self.forward(ids.clone(), Layout(flat[3 * tokens :].clone(), longest, positions), **more)

    def forward(self, ids: Tensor, layout: Layout, **more: Tensor) -> Tensor:
        # A compiled model does not check its arguments, so they must be as vLLM's own runner passes them.
        with set_forward_context(layout, self._config, num_tokens=len(ids), slot_mapping={}):
            return self._module(
                input_ids=ids,
                positions=layout.positions.long(),
                intermediate_tensors=None,
                inputs_embeds=None,
                **more,
            )

    def logprobs(self, hidden: Tensor, top: int, sources: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        """A row for each target, as `Head` describes. `sources[places]` are the tokens that predict them."""
        found, by_source = torch.zeros_like(targets, dtype=torch.float32), []
        step = max(1, _LOGITS_AT_ONCE // self._config.model_config.get_vocab_size())
        for first in range(0, len(sources), step):
            logits = self._module.compute_logits(hidden[sources[first : first + step]])
            log_totals, likeliest = _summarize(logits)
            ids = logits.topk(top).indices if top > 1 else likeliest[:, None]
            by_source.append((log_totals[:, None], logits.gather(1, ids), ids))
            rows = (places - first).clamp(0, len(logits) - 1)
            found = torch.where(places >= first, logits[rows, targets], found)
        log_totals, highest, ids = (torch.cat(parts)[places] for parts in zip(*by_source, strict=True))
        tops = torch.stack([highest - log_totals, ids.float()], -1)[:, :top].flatten(1)
        return torch.cat([found[:, None] - log_totals, tops], 1)

    def pool(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The batch's outputs, end to end, as float32."""
        outputs, ids, lengths = [], batch.ids, batch.lengths
        for inputs, (use_activation, dimensions, *_) in batch.heads:
            tokens = int(lengths[:inputs].sum())
            params = PoolingParams(task=self._task, use_activation=use_activation, dimensions=dimensions)
            metadata = self._metadata(ids[:tokens], lengths[:inputs], params, hidden.device)
            pooled = self._pooler(hidden[:tokens], metadata)
            outputs.append((torch.stack(pooled) if isinstance(pooled, list) else pooled).float().flatten())
            hidden, ids, lengths = hidden[tokens:], ids[tokens:], lengths[inputs:]
        return torch.cat(outputs)

    def _metadata(self, ids: NDArray[np.int32], lengths: NDArray[np.int32], params: Any, device: Any) -> Any:
        sizes, padded = torch.tensor(lengths), None
        if self._pooler_reads_ids:
            rows = torch.tensor(ids, dtype=torch.int64).split(lengths.tolist())
            padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        metadata = PoolingMetadata(
            prompt_lens=sizes,
            prompt_token_ids=None if padded is None else padded.to(device),
            prompt_token_ids_cpu=padded,
            pooling_params=[params] * len(lengths),
            pooling_states=[PoolingStates()] * len(lengths),
        )
        metadata.build_pooling_cursor(sizes.numpy(), sizes, device)
        return metadata


def _summarize(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp in float32, and the id of its likeliest token."""
    if not logits.is_cuda:
        return logits.float().logsumexp(-1), logits.argmax(-1)
    from stokehold_worker.engine.vllm.kernels.logits import summarize

    return summarize(logits)


def sample_batch(lengths: list[int]) -> Batch:
    sizes = np.array(lengths, np.int32)
    ids = np.random.default_rng(0).integers(0, 100, sizes.sum(), np.int32)
    return Batch(ids, sizes, sizes, [(len(sizes), Head(True))])
