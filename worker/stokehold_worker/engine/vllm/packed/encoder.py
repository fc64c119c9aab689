"""A BERT-style encoder over unpadded texts laid end to end, in plain PyTorch, on weights that vLLM owns."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional


class Linear(NamedTuple):
    call: Callable[[Tensor], Tensor]
    weight: Tensor  # empty on the CPU, where vLLM keeps it in a kernel's own layout
    bias: Tensor


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class Layer(NamedTuple):
    qkv: Linear
    attention_out: Linear
    attention_norm: Norm
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear
    output_norm: Norm


@dataclass(frozen=True, slots=True)
class Weights:
    """Views of vLLM's tensors and never copies, so that sleep frees them and waking restores them."""

    words: Tensor
    positions: Tensor  # row 0 is for a text's first token
    token_type: Tensor
    embedding_norm: Norm
    layers: list[Layer]
    heads: int
    uses_gelu: bool
    pooling: Literal["MEAN", "CLS", "LAST"]
    project: Callable[[Tensor], Tensor]  # pooled rows to the model's output, before normalising


class Batch(NamedTuple):
    starts: Tensor  # of each text, and the end of the last
    ids: Tensor
    positions: Tensor
    longest: int

    @classmethod
    def view(cls, flat: Tensor, texts: int, longest: int) -> Self:
        """The inverse of `lay_out`."""
        tokens = (len(flat) - texts - 1) // 2
        starts, ids, positions = flat.split([texts + 1, tokens, tokens])
        return cls(starts, ids, positions, longest)


def lay_out(ids: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """Starts, ids and positions in one array, for one copy to the device."""
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=starts[1:])
    positions = np.arange(len(ids), dtype=np.int32) - np.repeat(starts[:-1], lengths)
    return np.concatenate([starts, ids, positions])


# Query, key and value, each [tokens, heads, head size], to a tensor of that shape.
Attention = Callable[[Tensor, Tensor, Tensor, Batch], Tensor]


def attend_text_by_text(query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
    output = query.new_empty(query.shape)
    by_head = [part.transpose(0, 1).unsqueeze(0) for part in (query, key, value)]
    for start, end in itertools.pairwise(batch.starts.tolist()):
        text = functional.scaled_dot_product_attention(*(part[:, :, start:end] for part in by_head))
        output[start:end] = text[0].transpose(0, 1)
    return output


class Encoder:
    def __init__(self, weights: Weights, attend: Attention) -> None:
        self.weights = weights
        self.attend = attend

    def hidden_states(self, batch: Batch) -> Tensor:
        weights = self.weights
        words = functional.embedding(batch.ids, weights.words).add_(weights.token_type)
        places = functional.embedding(batch.positions, weights.positions)
        hidden = self.add_and_norm(words, places, weights.embedding_norm)
        tokens = len(hidden)
        for layer in weights.layers:
            query, key, value = layer.qkv.call(hidden).view(tokens, 3, weights.heads, -1).unbind(1)
            attended = self.attend(query, key, value, batch).view(tokens, -1)
            hidden = self.add_and_norm(layer.attention_out.call(attended), hidden, layer.attention_norm)
            hidden = self.add_and_norm(layer.down.call(self.widen(hidden, layer)), hidden, layer.output_norm)
        return hidden

    def pool(self, hidden: Tensor, starts: Tensor) -> Tensor:
        match self.weights.pooling:
            case "CLS":
                pooled = hidden.index_select(0, starts[:-1])
            case "LAST":
                pooled = hidden.index_select(0, starts[1:] - 1)
            case "MEAN":
                pooled = torch.segment_reduce(hidden.float(), "mean", offsets=starts, unsafe=True)
        return self.weights.project(pooled).float()

    def add_and_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """May overwrite `update`."""
        return functional.layer_norm(update.add_(residual), norm.weight.shape, *norm)

    def widen(self, hidden: Tensor, layer: Layer) -> Tensor:
        return layer.activation(layer.up.call(hidden))


class CpuRunner:
    """Runs one batch at a time. `CudaRunner` has the same methods."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._finished: list[tuple[bytes, float]] = []

    def start(self, ids: NDArray[Any], lengths: NDArray[Any]) -> None:
        began = time.perf_counter()
        batch = Batch.view(torch.from_numpy(lay_out(ids, lengths)), len(lengths), int(lengths.max()))
        vectors = self._encoder.pool(self._encoder.hidden_states(batch), batch.starts)
        self._finished.append((vectors.numpy().tobytes(), time.perf_counter() - began))

    def collect(self) -> tuple[bytes, float]:
        """The oldest batch's vectors, and the seconds that it took."""
        return self._finished.pop(0)
