"""The packed path's way into vLLM's model process. Only plain values cross, so nothing is pickled."""

import dataclasses
from typing import Any

import numpy as np
import torch

from stokehold_worker.engine.vllm.packed.attention import query_tile, replace_attention
from stokehold_worker.engine.vllm.packed.batcher import CPU_PACE, GPU_PACE, Head
from stokehold_worker.engine.vllm.packed.check import tolerance
from stokehold_worker.engine.vllm.packed.cpu import CpuRunner
from stokehold_worker.engine.vllm.packed.cuda import CudaRunner
from stokehold_worker.engine.vllm.packed.model import Batch, Model, sample_batch
from stokehold_worker.engine.vllm.packed.path import Facts, NotCovered
from stokehold_worker.engine.vllm.packed.sharing import Sharing


class PackedExtension:
    """vLLM mixes this into its worker."""

    model_runner: Any
    vllm_config: Any
    _packed_runner: CpuRunner | CudaRunner

    def install_modules(self, **steps: Any) -> None:
        """For both paths. It is here since vLLM takes only one extension."""
        from stokehold_worker.engine.vllm.pooling.modules import install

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
        self, ids: bytes, lengths: bytes, boundaries: bytes, heads: list[Any], collect: bool
    ) -> tuple[Any, ...]:
        if ids:
            arrays = [np.frombuffer(data, np.int32) for data in (ids, lengths, boundaries)]
            runs = [(inputs, Head(*head)) for inputs, head in heads]
            with torch.inference_mode():
                self._packed_runner.start(Batch(arrays[0], arrays[1], arrays[2], runs))
        return tuple(self._packed_runner.collect()) if collect else ()


def _load(model_runner: Any, config: Any, task: str) -> tuple[CpuRunner | CudaRunner, Facts]:
    on_gpu = model_runner.device.type == "cuda"
    layers = replace_attention(config, on_gpu)
    windows = [layer.sliding_window for layer in layers if layer.sliding_window]
    model = Model(model_runner.get_model(), config, task)
    runner = CudaRunner(model, model_runner.device) if on_gpu else CpuRunner(model)
    max_tokens = config.scheduler_config.max_num_batched_tokens  # a compiled model takes no more
    width, shares_up_to, description = 0, 0, "compiled" if config.compilation_config.mode else "not compiled"
    if not model.generates:
        runner.start(sample_batch([8]))
        width = len(np.frombuffer(runner.collect().outputs, np.float32))
        if isinstance(runner, CudaRunner) and not config.model_config.enforce_eager:
            hidden_size, allowed = config.model_config.get_hidden_size(), tolerance(config.model_config)
            description += f", {runner.use_graphs(max_tokens, hidden_size, allowed)}"
    if model.reads_only_ends and all(layer.attn_type == "decoder" for layer in layers):
        shares_up_to = min([max_tokens, *windows])
        least_saved = (GPU_PACE if on_gpu else CPU_PACE).min_tokens // 2
        runner.sharing = Sharing(
            model, runner.upload, shares_up_to, max_tokens, least_saved, query_tile(layers)
        )
        description += ", sharing prefixes"
    elif model.generates:
        raise NotCovered("its attention is not causal")
    return runner, Facts(width, on_gpu, max_tokens, max(windows, default=0), shares_up_to, description)
