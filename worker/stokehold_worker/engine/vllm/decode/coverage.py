"""Where each way to decode faster applies. A function gives the reason why it does not, or None."""

from collections.abc import Mapping
from typing import Any

import vllm
from vllm.platforms import current_platform

from stokehold_worker.engine.vllm.releases import FAST_DECODE


def why_stock(arguments: Any, model: Any) -> str | None:
    """What rules out both ways before the engine starts. `model` is vLLM's `ModelConfig`."""
    if not current_platform.is_cuda():
        return "it has no NVIDIA GPU"
    if vllm.__version_tuple__[:2] != FAST_DECODE:
        return f"fast decoding is made for vLLM 0.{FAST_DECODE[1]}"
    parts = ("tensor", "pipeline", "data", "prefill_context")
    return _first_that_holds({
        "it has a scheduler or worker class of its own": (
            arguments.scheduler_cls or arguments.worker_cls != "auto"
        ),
        "it spans several GPUs": any(getattr(arguments, f"{part}_parallel_size") > 1 for part in parts),
        "its model runs in another process than its scheduler": (
            arguments.distributed_executor_backend not in (None, "uni")
        ),
        "it has LoRA adapters": arguments.enable_lora,
        "it decodes speculatively": arguments.speculative_config or arguments.spec_method,
        "it moves its KV cache elsewhere": arguments.kv_transfer_config or arguments.kv_offloading_size,
        "it is a mixture of experts": model.is_moe,
        "it is not a plain decoder of text": (
            model.is_multimodal_model or model.uses_mrope or model.is_hybrid or model.is_diffusion
        ),
    })  # fmt: skip


def why_no_bursts(config: Any) -> str | None:
    """In the engine's process, once the model has loaded."""
    backends = {layer.get_attn_backend().get_name() for layer in _attention_layers(config)}
    return _first_that_holds({
        "vLLM gives it the older model runner": not config.use_v2_model_runner,
        "asynchronous scheduling is off": not config.scheduler_config.async_scheduling,
        "it does not use FlashAttention": backends != {"FLASH_ATTN"},
    })  # fmt: skip


def why_no_sharing(config: Any) -> str | None:
    """In the engine's process, once the model has loaded."""
    if reason := why_no_bursts(config):
        return reason
    layers = [layer.impl for layer in _attention_layers(config)]
    return _first_that_holds({
        "its prefix cache is off": not config.cache_config.enable_prefix_caching,
        "its KV cache is quantised": config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16"),
        "its answers must not depend on their batch": any(layer.batch_invariant_enabled for layer in layers),
        "it does not use FlashAttention 3": any(layer.vllm_flash_attn_version != 3 for layer in layers),
        "its attention has a window, sinks or a cap": any(
            layer.sliding_window != (-1, -1) or layer.sinks is not None or layer.logits_soft_cap
            for layer in layers
        ),
    })  # fmt: skip


def _attention_layers(config: Any) -> list[Any]:
    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "get_attn_backend")]


def _first_that_holds(obstacles: Mapping[str, object]) -> str | None:
    return next((reason for reason, holds in obstacles.items() if holds), None)
