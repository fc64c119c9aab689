"""Attention within each input of a packed batch, put in place of vLLM's. It writes no KV cache."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from stokehold_worker.engine.vllm.packed.forest import Shared
from stokehold_worker.engine.vllm.packed.path import NotCovered


class Layout(NamedTuple):
    """Takes the place of vLLM's attention metadata, and so marks a batch as packed."""

    starts: Tensor  # of each input or span of a tree, and the end of the last
    longest: int
    positions: Tensor
    shared: Shared | None = None
    most_members: int = 0


# Query, key, value and output, each [tokens, heads, head size].
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Layout], None]


def replace_attention(config: Any, on_gpu: bool) -> list[Any]:
    """Returns the layers. vLLM's own batches still get vLLM's attention."""
    modules = config.compilation_config.static_forward_context.values()
    layers = [module for module in modules if isinstance(module, AttentionLayerBase)]
    if not layers:
        raise NotCovered("it uses none of vLLM's attention layers")
    for layer in layers:
        _check_ordinary(layer)
        attend = _flash_attention(layer) if on_gpu else _input_by_input(layer)
        layer.impl.forward = _either(layer.impl.forward, attend)
    return layers


def _check_ordinary(layer: Any) -> None:
    if type(layer) not in (Attention, EncoderOnlyAttention):
        raise NotCovered(f"it has a {type(layer).__name__} layer")
    for feature, is_used in {
        "ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
        "attention sinks": layer.has_sink,
        "a shared KV cache": layer.kv_sharing_target_layer_name is not None,
        "quantised attention": layer.query_quant is not None,
    }.items():
        if is_used:
            raise NotCovered(f"it uses {feature}")


def _either(stock: Callable[..., Any], attend: Attend) -> Callable[..., Any]:
    def forward(layer: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        _cache, metadata, *_ = args
        if isinstance(metadata, Layout):
            return attend(query, key, value, options["output"], metadata)
        return stock(layer, query, key, value, *args, **options)

    return forward


def _reach(layer: Any) -> tuple[int, int]:
    """How many tokens before and after it a token sees. -1 is all."""
    before = layer.sliding_window - 1 if layer.sliding_window else -1
    return before, 0 if layer.attn_type == "decoder" else before


def _flash_attention(layer: Any) -> Attend:
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    version = get_flash_attn_version(head_size=layer.head_size)
    if version is None or layer.dtype == torch.float32:
        raise NotCovered("FlashAttention does not support this GPU or dtype")
    flash = partial(
        flash_attn_varlen_func,
        softmax_scale=layer.impl.scale,
        softcap=getattr(layer.impl, "logits_soft_cap", 0) or 0,
        num_splits=1,
        fa_version=version,
    )
    window = list(_reach(layer)) if layer.sliding_window else None
    return partial(attend_by_spans, flash, layer.attn_type == "decoder", window)


def attend_by_spans(
    flash: Callable[..., Any],
    is_causal: bool,
    window: list[int] | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    layout: Layout,
) -> None:
    """Only inputs that fit the window share a prefix, so the call over shared spans needs none."""
    starts, longest, _, shared, most_members = layout
    own = partial(
        flash,
        k=key,
        v=value,
        cu_seqlens_q=starts,
        cu_seqlens_k=starts,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        window_size=window,
    )
    if shared is None:
        own(q=query, out=output, causal=is_causal)
        return
    from stokehold_worker.engine.vllm.cascade import add_shared  # which needs Triton

    above = partial(
        flash,
        k=key.index_select(0, shared.keys),
        v=value.index_select(0, shared.keys),
        cu_seqlens_q=shared.member_starts,
        cu_seqlens_k=shared.key_starts,
        max_seqlen_q=most_members,
        max_seqlen_k=longest,
    )
    _, own_lse = own(q=query, out=output, causal=True, return_softmax_lse=True)
    add_shared(above, query, output, own_lse, shared.members, shared.places)


def _input_by_input(layer: Any) -> Attend:
    if getattr(layer.impl, "logits_soft_cap", 0):
        raise NotCovered("it caps its attention logits, which needs a GPU")
    before, after = _reach(layer)

    def attend(query: Tensor, key: Tensor, value: Tensor, output: Tensor, layout: Layout) -> None:
        path = torch.arange(0)  # from a tree's root to the end of the span
        for start, end in itertools.pairwise(layout.starts.tolist()):
            seen: Any = slice(start, end)
            visible, past = None, 0
            if layout.shared:
                past = int(layout.positions[start])
                path = torch.cat([path[:past], torch.arange(start, end)])
            if past:
                seen, visible = path, torch.ones(end - start, len(path), dtype=torch.bool).tril_(past)
            elif layer.sliding_window and end - start > layer.sliding_window:
                visible = torch.ones(end - start, end - start, dtype=torch.bool).tril_(after).triu_(-before)
            attended = torch.nn.functional.scaled_dot_product_attention(
                *(part.transpose(0, 1)[None] for part in (query[start:end], key[seen], value[seen])),
                attn_mask=visible,
                is_causal=visible is None and layer.attn_type == "decoder",
                scale=layer.impl.scale,
                enable_gqa=layer.num_heads != layer.num_kv_heads,
            )
            output[start:end] = attended[0].transpose(0, 1)

    return attend
