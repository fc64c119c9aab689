"""The model on a CPU, which runs one batch at a time."""

import time

import numpy as np
import torch
from torch import Tensor

from stokehold_worker.engine.vllm.packed.batcher import Finished
from stokehold_worker.engine.vllm.packed.forest import Ints
from stokehold_worker.engine.vllm.packed.model import Batch, Model
from stokehold_worker.engine.vllm.packed.sharing import Sharing


class CpuRunner:
    """`CudaRunner` has the same methods."""

    sharing: Sharing | None = None

    def __init__(self, model: Model) -> None:
        self._model = model
        self._finished: list[Finished] = []

    def upload(self, values: Ints) -> Tensor:
        return torch.from_numpy(values.astype(np.int32))

    def start(self, batch: Batch) -> None:
        began, tokens = time.perf_counter(), len(batch.ids)
        if not self.sharing or (outputs := self.sharing.run(batch)) is None:
            flat = self.upload(batch.lay_out(tokens, len(batch.lengths)))
            outputs = self._model.pool(
                self._model.hidden_states(flat, tokens, int(batch.lengths.max())), batch
            )
        self._finished.append(Finished(outputs.numpy().tobytes(), time.perf_counter() - began))

    def collect(self) -> Finished:
        """The oldest batch."""
        return self._finished.pop(0)
