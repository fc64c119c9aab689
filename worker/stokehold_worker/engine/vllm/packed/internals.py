"""All that the packed path assumes about the inside of vLLM.

`describe` runs beside the engine client, and `PackedExtension` in vLLM's model process. If a release
breaks either, the error or the start-up comparison turns the packed path off.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stokehold_worker.engine.vllm.packed.embedder import PackedModel
from stokehold_worker.engine.vllm.packed.encoder import (
    Attention,
    Batch,
    CpuRunner,
    Encoder,
    Layer,
    Linear,
    Norm,
    Weights,
    attend_text_by_text,
)
from stokehold_worker.engine.vllm.packed.tokens import TextRules

_BERT = "BertEmbeddingModel"
_ROBERTA = ("RobertaEmbeddingModel", "BgeM3EmbeddingModel")  # XLM-R loads as these too
_POOLING = {"MeanPool": "MEAN", "CLSPool": "CLS", "LastPool": "LAST"}
_TOLERANCE = {"torch.float32": 1e-3, "torch.float16": 1e-2, "torch.bfloat16": 6e-2}


class NotCovered(Exception):
    """Why this model or setting stays on the ordinary path."""


async def describe(engine: Any) -> tuple[PackedModel, list[str]]:
    """Ready the model process. Returns the model, and notes on its speed-ups."""
    config = engine.vllm_config
    model, pooler = config.model_config, config.model_config.pooler_config
    if model.runner_type != "pooling":
        raise NotCovered("it is not a pooling model")
    tokenizer = engine.renderer.tokenizer
    for reason, holds in {
        "it runs on several GPUs": config.parallel_config.world_size_across_dp > 1,
        "it is quantised": model.quantization is not None,
        "it has LoRA adapters": config.lora_config is not None,
        "it has no fast tokenizer": not hasattr(tokenizer, "backend_tokenizer"),
        "its tokenizer splits special tokens": getattr(tokenizer, "split_special_tokens", False),
    }.items():
        if holds:
            raise NotCovered(reason)

    tolerance = _TOLERANCE[str(model.dtype)]
    (loaded,) = await engine.collective_rpc("packed_load", args=(model.max_model_len, tolerance))
    if "refusal" in loaded:
        raise NotCovered(loaded["refusal"])

    async def step(ids: bytes, lengths: bytes, collect: bool) -> tuple[bytes, float]:
        ((vectors, seconds),) = await engine.collective_rpc("packed_step", args=(ids, lengths, collect))
        return vectors, seconds

    rules = TextRules(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        max_tokens=loaded["max_tokens"],
        vocabulary=model.get_vocab_size(),
        lower_case=bool((model.encoder_config or {}).get("do_lower_case")),
        side=tokenizer.truncation_side,
    )
    shorter = model.matryoshka_dimensions or range(1, loaded["width"] + 1)
    return PackedModel(
        rules,
        step,
        is_dead=lambda: bool(engine.errored),
        width=loaded["width"],
        on_gpu=loaded["on_gpu"],
        tolerance=tolerance,
        normalize=pooler.use_activation is not False,
        dimensions=pooler.dimensions,
        allowed_dimensions=shorter if model.is_matryoshka else [loaded["width"]],
    ), loaded["notes"]


class PackedExtension:
    """vLLM mixes this into its worker. Only bytes and plain values cross, so nothing is pickled."""

    model_runner: Any
    _packed_runner: Any

    def packed_load(self, max_tokens: int, tolerance: float) -> dict[str, Any]:
        try:
            with torch.inference_mode():
                self._packed_runner, facts = _load(self.model_runner.get_model(), max_tokens, tolerance)
        except NotCovered as reason:
            return {"refusal": str(reason)}
        return facts

    def packed_step(self, ids: bytes, lengths: bytes, collect: bool) -> tuple[bytes, float]:
        if ids:
            with torch.inference_mode():
                self._packed_runner.start(np.frombuffer(ids, np.int32), np.frombuffer(lengths, np.int32))
        answer: tuple[bytes, float] = self._packed_runner.collect() if collect else (b"", 0.0)
        return answer


def _load(model: Any, max_tokens: int, tolerance: float) -> tuple[Any, dict[str, Any]]:
    weights = _weights(model)
    device = weights.words.device
    max_tokens = min(max_tokens, len(weights.positions))  # vLLM forgets RoBERTa's offset
    if any(parameter.device != device for parameter in model.parameters()):
        raise NotCovered("some of its weights are offloaded")
    facts = {
        "width": weights.project(weights.words[:1]).shape[1],
        "on_gpu": device.type == "cuda",
        "max_tokens": max_tokens,
        "notes": [],
    }
    if device.type == "cpu":
        return CpuRunner(Encoder(weights, attend_text_by_text)), facts

    from stokehold_worker.engine.vllm.packed.cuda import CudaRunner

    runner = CudaRunner(Encoder(weights, _flash_attention(model)), max_tokens, tolerance)
    return runner, facts | {"notes": runner.notes}


def _weights(model: Any) -> Weights:
    name = type(model).__name__
    if name not in (_BERT, *_ROBERTA) or type(model.model).__name__ != "BertModel":
        raise NotCovered(f"{name} is not a BERT, RoBERTa or XLM-R embedding model with absolute positions")
    config, embeddings = model.model.config, model.model.embeddings
    pooler = model.pooler.poolers_by_task["embed"]
    head, pooling = pooler.head, type(pooler.pooling).__name__
    if pooling not in _POOLING:
        raise NotCovered(f"it pools by {pooling}")

    def project(pooled: Tensor) -> Tensor:
        pooled = pooled.to(head.head_dtype or pooled.dtype)
        return pooled if head.projector is None else head.projector(pooled)

    first_position = 0 if name == _BERT else config.pad_token_id + 1
    return Weights(
        words=embeddings.word_embeddings.weight.data,
        positions=embeddings.position_embeddings.weight.data[first_position : config.max_position_embeddings],
        token_type=embeddings.token_type_embeddings.weight.data[0],
        embedding_norm=_norm(embeddings.LayerNorm),
        layers=[
            Layer(
                qkv=_linear(layer.attention.self.qkv_proj),
                attention_out=_linear(layer.attention.output.dense),
                attention_norm=_norm(layer.attention.output.LayerNorm),
                up=_linear(layer.intermediate.dense),
                activation=layer.intermediate.intermediate_act_fn,
                down=_linear(layer.output.dense),
                output_norm=_norm(layer.output.LayerNorm),
            )
            for layer in model.model.encoder.layer
        ],
        heads=config.num_attention_heads,
        uses_gelu=config.hidden_act in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
        pooling=_POOLING[pooling],  # type: ignore[arg-type]
        project=project,
    )


def _norm(module: Any) -> Norm:
    return Norm(module.weight.data, module.bias.data, float(module.eps))


def _linear(module: Any) -> Linear:
    weight, bias = module.weight.data, module.bias.data
    if bias.is_cuda:
        return Linear(functools.partial(torch.nn.functional.linear, weight=weight, bias=bias), weight, bias)
    return Linear(lambda hidden: module(hidden)[0], weight, bias)


def _flash_attention(model: Any) -> Attention:
    """The FlashAttention that vLLM chose for this model, called with none of its metadata."""
    chosen = model.model.encoder.layer[0].attention.self.attn.impl
    version = getattr(chosen, "vllm_flash_attn_version", None)
    if version is None or not next(model.parameters()).is_cuda:
        raise NotCovered(f"its attention is {type(chosen).__name__}, not FlashAttention on CUDA")

    from vllm.vllm_flash_attn import flash_attn_varlen_func

    def attend(query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        return flash_attn_varlen_func(
            q=query,
            k=key,
            v=value,
            out=query.new_empty(query.shape),
            cu_seqlens_q=batch.starts,
            cu_seqlens_k=batch.starts,
            max_seqlen_q=batch.longest,
            max_seqlen_k=batch.longest,
            causal=False,
            num_splits=1,
            fa_version=version,
        )

    return attend
