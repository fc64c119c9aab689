"""The model on a GPU: batches are queued ahead, and replay a CUDA graph where one fits."""

import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stokehold_worker.engine.vllm.packed.batcher import GPU_PACE, MAX_INPUTS, VALUES_IN_A_BATCH, Finished
from stokehold_worker.engine.vllm.packed.check import distance
from stokehold_worker.engine.vllm.packed.forest import Ints
from stokehold_worker.engine.vllm.packed.model import Batch, Model, sample_batch
from stokehold_worker.engine.vllm.packed.sharing import Sharing

_SMALL_GRAPHS = (32, 128, 256, 512, 1024)  # in tokens; the batcher's budgets have graphs too
# Running this many tokens takes about as long as launching a pass's kernels one by one, so more padding
# is not worth it. No input of a graph is longer either, since FlashAttention 2 pays for the longest.
_MOST_PADDING = 2048
_ROOM_FOR_LARGE_GRAPHS = 4 * 2**30  # bytes free; they keep activations of their own, beside vLLM's
_GRAPH_TOKENS_PER_INPUT = 8  # a graph has room for as many inputs as fill it at this length


class _Graph(NamedTuple):
    tokens: int
    inputs: int  # one of which is for padding
    graph: Any
    flat: Tensor
    hidden: Tensor

    def fits(self, batch: Batch) -> bool:
        return (
            0 <= self.tokens - len(batch.ids) <= _MOST_PADDING
            and len(batch.lengths) < self.inputs
            and batch.lengths.max() <= _MOST_PADDING
        )


class CudaRunner:
    sharing: Sharing | None = None

    def __init__(self, model: Model, device: Any) -> None:
        self._model = model
        self._device = device
        self._graphs: list[_Graph] = []
        self._running: deque[tuple[Tensor, Any, Any, float]] = deque()

    def upload(self, values: Ints) -> Tensor:
        return _pinned(values).to(self._device, non_blocking=True)

    def start(self, batch: Batch) -> None:
        """Queue a batch and its copies on the GPU, and return without waiting for it."""
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        began.record()
        launch_began = time.perf_counter()
        if not self.sharing or (outputs := self.sharing.run(batch)) is None:
            outputs = self._model.pool(self._hidden_states(batch), batch)
        outputs = outputs.to("cpu", non_blocking=True)
        ended.record()
        self._running.append((outputs, began, ended, time.perf_counter() - launch_began))

    def _hidden_states(self, batch: Batch) -> Tensor:
        if graph := next((graph for graph in self._graphs if graph.fits(batch)), None):
            graph.flat.copy_(_pinned(batch.lay_out(graph.tokens, graph.inputs)), non_blocking=True)
            graph.graph.replay()
            return graph.hidden
        flat = self.upload(batch.lay_out(len(batch.ids), len(batch.lengths)))
        return self._model.hidden_states(flat, len(batch.ids), int(batch.lengths.max()))

    def collect(self) -> Finished:
        outputs, began, ended, launch_seconds = self._running.popleft()
        ended.synchronize()
        return Finished(outputs.numpy().tobytes(), began.elapsed_time(ended) / 1000, launch_seconds)

    def use_graphs(self, max_tokens: int, hidden_size: int, tolerance: float) -> str:
        """Captures graphs, and keeps them if they give the plain pass's outputs. Says what became of it."""
        has_room = torch.cuda.mem_get_info()[0] >= _ROOM_FOR_LARGE_GRAPHS
        most = min(max_tokens, max(GPU_PACE.min_tokens, VALUES_IN_A_BATCH // hidden_size if has_room else 0))
        sizes = sorted(size for size in {*_SMALL_GRAPHS, *GPU_PACE.within(max_tokens).sizes} if size <= most)
        samples = [_nearly_full(tokens, last) for tokens in sizes for last in (1, 6)]
        expected = np.concatenate([self._run(sample) for sample in samples])
        try:
            self._graphs = self._capture(sizes)
            found = np.concatenate([self._run(sample) for sample in samples])
            if not (off := distance(found, expected)) <= tolerance:
                raise ArithmeticError(f"they move outputs by {off:.2g} of their length")
        except Exception as error:
            self._graphs = []
            self._running.clear()
            return f"no CUDA graphs ({error})"
        return f"CUDA graphs up to {sizes[-1]} tokens"

    def _run(self, batch: Batch) -> NDArray[np.float32]:
        self.start(batch)
        return np.frombuffer(self.collect().outputs, np.float32).reshape(len(batch.lengths), -1)

    def _capture(self, sizes: list[int]) -> list[_Graph]:
        pool, stream, graphs = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), []
        torch.cuda.synchronize()
        # Largest first, so that the others fit in its memory. A failed capture does not restore the stream.
        with torch.cuda.stream(stream):
            for tokens in reversed(sizes):
                inputs = min(tokens // _GRAPH_TOKENS_PER_INPUT, MAX_INPUTS) + 1
                flat = torch.from_numpy(_nearly_full(tokens, 1).lay_out(tokens, inputs)).to(self._device)
                graph, longest = torch.cuda.CUDAGraph(), min(tokens, _MOST_PADDING)
                self._model.hidden_states(flat, tokens, longest)  # kernels must be loaded before a capture
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    hidden = self._model.hidden_states(flat, tokens, longest)
                graphs.append(_Graph(tokens, inputs, graph, flat, hidden))
        torch.cuda.synchronize()
        return graphs[::-1]


def _nearly_full(tokens: int, last: int) -> Batch:
    """Short inputs that fit the graph of this size. The last one has `last` tokens."""
    inputs = min(tokens // 16, MAX_INPUTS - 1)
    length = (tokens - min(3 * tokens // 16, _MOST_PADDING // 2)) // max(1, inputs)
    return sample_batch([length] * inputs + [last])


def _pinned(values: Ints) -> Tensor:
    pinned = torch.empty(values.shape, dtype=torch.int32, device="cpu", pin_memory=True)
    pinned.numpy()[:] = values
    return pinned
