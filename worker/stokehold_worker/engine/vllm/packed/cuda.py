"""The encoder on a GPU: batches queued ahead, fused kernels, and graphs for small batches.

Each speed-up is first compared with the plain encoder, and left out if it fails or differs.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stokehold_worker.engine.vllm.packed.encoder import Batch, Encoder, Layer, Norm, lay_out

# Up to about here, launching a pass's kernels one by one takes longer than running them.
_GRAPH_TOKENS = (32, 128, 256, 512, 1024, 2048)
_GRAPH_TOKENS_PER_TEXT = 8  # a graph has room for as many texts as fill it at this length


class FusedEncoder(Encoder):
    def __init__(self, plain: Encoder, *, norm: bool, gelu: bool) -> None:
        super().__init__(plain.weights, plain.attend)
        self.fuses_norm, self.fuses_gelu = norm, gelu
        if norm:
            from stokehold_worker.engine.vllm.packed import kernels

            self._add_and_norm = kernels.add_and_norm

    def add_and_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        if self.fuses_norm:
            return self._add_and_norm(update, residual, *norm)
        return super().add_and_norm(update, residual, norm)

    def widen(self, hidden: Tensor, layer: Layer) -> Tensor:
        if self.fuses_gelu:
            # cuBLASLt applies bias and GELU (its tanh form) as it writes the product.
            return torch._addmm_activation(layer.up.bias, hidden, layer.up.weight.t(), use_gelu=True)
        return super().widen(hidden, layer)


class _Graph(NamedTuple):
    tokens: int
    texts: int  # one of which is for padding
    graph: Any
    flat: Tensor
    hidden: Tensor


class CudaRunner:
    def __init__(self, plain: Encoder, max_tokens: int, tolerance: float) -> None:
        self.notes: list[str] = []  # what became of each speed-up
        self._encoder = FusedEncoder(plain, norm=False, gelu=False)
        self._graphs: list[_Graph] = []
        self._running: deque[tuple[Tensor, Any, Any]] = deque()
        self._device = plain.weights.words.device
        self._tolerance = tolerance
        self._samples = _samples(max_tokens)
        self._expected = self._run_samples()

        self._try("fused LayerNorm", lambda: self._fuse(norm=True, gelu=False))
        if plain.weights.uses_gelu:
            self._try("fused GELU", lambda: self._fuse(norm=self._encoder.fuses_norm, gelu=True))
        self._try("CUDA graphs", self._capture)

    def start(self, ids: NDArray[Any], lengths: NDArray[Any]) -> None:
        """Queue a batch and its copies on the GPU, and return without waiting for it."""
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        texts = len(lengths)
        graph = next((g for g in self._graphs if len(ids) <= g.tokens and texts < g.texts), None)
        began.record()
        if graph:
            graph.flat.copy_(_pinned(_padded(ids, lengths, graph.tokens, graph.texts)), non_blocking=True)
            graph.graph.replay()
            hidden, starts = graph.hidden[: len(ids)], graph.flat[: texts + 1]
        else:
            flat = _pinned(lay_out(ids, lengths)).to(self._device, non_blocking=True)
            batch = Batch.view(flat, texts, int(lengths.max()))
            hidden, starts = self._encoder.hidden_states(batch), batch.starts
        vectors = self._encoder.pool(hidden, starts).to("cpu", non_blocking=True)
        ended.record()
        self._running.append((vectors, began, ended))

    def collect(self) -> tuple[bytes, float]:
        vectors, began, ended = self._running.popleft()
        ended.synchronize()
        return vectors.numpy().tobytes(), began.elapsed_time(ended) / 1000

    def _try(self, name: str, switch_on: Callable[[], None]) -> None:
        before = self._encoder, self._graphs
        try:
            switch_on()
            found, expected = self._run_samples(), self._expected
            distance = np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
            if not distance <= self._tolerance:
                raise ArithmeticError(f"it moves vectors by {distance:.2g} of their length")
        except Exception as error:
            self._encoder, self._graphs = before
            self._running.clear()
            self.notes.append(f"no {name} ({error})")
        else:
            self.notes.append(name)

    def _run_samples(self) -> NDArray[np.float32]:
        for sample in self._samples:
            self.start(*sample)
        rows = [np.frombuffer(self.collect()[0], np.float32).reshape(len(n), -1) for _, n in self._samples]
        return np.concatenate(rows)

    def _fuse(self, *, norm: bool, gelu: bool) -> None:
        self._encoder = FusedEncoder(self._encoder, norm=norm, gelu=gelu)

    def _capture(self) -> None:
        pool, stream, graphs = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), []
        torch.cuda.synchronize()
        # Largest first, so that the others fit in its memory. A failed capture does not restore the stream.
        with torch.cuda.stream(stream):
            for tokens in reversed(_GRAPH_TOKENS):
                texts = tokens // _GRAPH_TOKENS_PER_TEXT + 1
                blank = _padded(np.zeros(1, np.int32), np.ones(1, np.int32), tokens, texts)
                flat = torch.from_numpy(blank).to(self._device)
                batch, graph = Batch.view(flat, texts, tokens), torch.cuda.CUDAGraph()
                self._encoder.hidden_states(batch)  # kernels must be loaded before a capture
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    hidden = self._encoder.hidden_states(batch)
                graphs.append(_Graph(tokens, texts, graph, flat, hidden))
        torch.cuda.synchronize()
        self._graphs = graphs[::-1]


def _padded(ids: NDArray[Any], lengths: NDArray[Any], tokens: int, texts: int) -> NDArray[np.int32]:
    """`lay_out` at a fixed size. The padding is a text too: rows that attention skipped could hold NaN."""
    all_ids, all_lengths = np.zeros(tokens, np.int32), np.zeros(texts, np.int32)
    all_ids[: len(ids)] = ids
    all_lengths[: len(lengths)] = lengths
    all_lengths[len(lengths)] = tokens - len(ids)
    flat = lay_out(all_ids, all_lengths)
    flat[texts + 1 + tokens + len(ids) :] = 0  # its positions, which may pass the model's last
    return flat


def _pinned(flat: NDArray[np.int32]) -> Tensor:
    pinned = torch.empty(len(flat), dtype=torch.int32, device="cpu", pin_memory=True)
    pinned.numpy()[:] = flat
    return pinned


def _samples(max_tokens: int) -> list[tuple[NDArray[np.int32], NDArray[np.int32]]]:
    """A batch for each graph, padded and not, and one that is too large for any."""
    random, samples = np.random.default_rng(0), []
    for sizes in ([9], [20, 12], [60, 7], [50] * 4, [100] * 4, [256] * 4, [90] * 16, [200, 30] * 20):
        lengths = np.minimum(sizes, max_tokens).astype(np.int32)
        samples.append((random.integers(0, 100, lengths.sum(), np.int32), lengths))
    return samples
