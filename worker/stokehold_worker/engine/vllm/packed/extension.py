"""The packed path's way into vLLM's model process. Only plain values cross, so nothing is pickled."""

import dataclasses
from typing import Any

import numpy as np
import torch

from stokehold_worker.engine.vllm.packed.attention import replace_attention
from stokehold_worker.engine.vllm.packed.batcher import Heads
from stokehold_worker.engine.vllm.packed.check import tolerance
from stokehold_worker.engine.vllm.packed.cuda import CudaRunner
from stokehold_worker.engine.vllm.packed.model import Batch, CpuRunner, Model, sample_batch
from stokehold_worker.engine.vllm.packed.path import Facts, NotCovered


class PackedExtension:
    """vLLM mixes this into its worker."""

    model_runner: Any
    vllm_config: Any
    _packed_runner: CpuRunner | CudaRunner

    def install_modules(self, **steps: Any) -> None:
        """For both paths. It is here since vLLM takes only one extension."""
        from stokehold_worker.engine.vllm.modules import install

        install(
            self.model_runner.get_model(), self.vllm_config.model_config, self.model_runner.device, **steps
        )

    def packed_load(self, task: str) -> dict[str, Any]:
        try:
            with torch.inference_mode():
                self._packed_runner, facts = _load(self.model_runner, self.vllm_config, task)
        except NotCovered as reason:
            return {"refusal": str(reason)}
        return dataclasses.asdict(facts)

    def packed_step(
        self, ids: bytes, lengths: bytes, boundaries: bytes, heads: Heads, collect: bool
    ) -> tuple[Any, ...]:
        if ids:
            arrays = [np.frombuffer(data, np.int32) for data in (ids, lengths, boundaries)]
            with torch.inference_mode():
                self._packed_runner.start(Batch(arrays[0], arrays[1], arrays[2], heads))
        return tuple(self._packed_runner.collect()) if collect else ()


def _load(model_runner: Any, config: Any, task: str) -> tuple[CpuRunner | CudaRunner, Facts]:
    on_gpu = model_runner.device.type == "cuda"
    window = replace_attention(config, on_gpu)
    model = Model(model_runner.get_model(), config, task)
    runner = CudaRunner(model, model_runner.device) if on_gpu else CpuRunner(model)
    runner.start(sample_batch([8]))
    width = len(np.frombuffer(runner.collect().outputs, np.float32))
    max_tokens = config.scheduler_config.max_num_batched_tokens  # a compiled model takes no more
    description = "compiled" if config.compilation_config.mode else "not compiled"
    if isinstance(runner, CudaRunner):
        hidden_size, allowed = config.model_config.get_hidden_size(), tolerance(config.model_config)
        description += f", {runner.use_graphs(max_tokens, hidden_size, allowed)}"
    return runner, Facts(width, on_gpu, max_tokens, window, description)
