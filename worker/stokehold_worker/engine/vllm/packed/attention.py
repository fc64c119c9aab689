"""Attention within each input of a packed batch, put in place of vLLM's. It writes no KV cache."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from stokehold_worker.engine.vllm.packed.forest import QUERIES, Reach
from stokehold_worker.engine.vllm.packed.path import NotCovered

_CPU_QUERIES = 128  # of trees, in one call


class Layout(NamedTuple):
    """Takes the place of vLLM's attention metadata, and so marks a batch as packed."""

    starts: Tensor  # of each input or tree, and the end of the last
    longest: int
    positions: Tensor
    reach: Reach | None = None  # if a tree has forks; its paths then fit any sliding window
    query_tile: int = 0  # the tokens in each of its tiles of queries


# Query, key, value and output, each [tokens, heads, head size].
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Layout], None]
# Some queries, the keys that they see, and which sees which, unless the layer's type says that.
Part = tuple[slice, slice | Tensor, Tensor | None]


def replace_attention(config: Any, on_gpu: bool) -> list[Any]:
    """Returns the layers. vLLM's own batches still get vLLM's attention."""
    modules = config.compilation_config.static_forward_context.values()
    layers = [module for module in modules if isinstance(module, AttentionLayerBase)]
    if not layers:
        raise NotCovered("it uses none of vLLM's attention layers")
    for layer in layers:
        _check_ordinary(layer)
        attend = _on_gpu(layer) if on_gpu else _on_cpu(layer)
        layer.impl.forward = _either(layer.impl.forward, attend)
    return layers


def query_tile(layers: list[Any]) -> int:
    """The tokens in a tile of queries, which takes two heads of each where those share their keys."""
    are_paired = all(layer.num_heads // layer.num_kv_heads % 2 == 0 for layer in layers)
    return QUERIES // 2 if are_paired else QUERIES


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


def _window(layer: Any) -> tuple[int, int]:
    """How many tokens before and after it a token sees. -1 is all."""
    before = layer.sliding_window - 1 if layer.sliding_window else -1
    return before, 0 if layer.attn_type == "decoder" else before


def _on_gpu(layer: Any) -> Attend:
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    from stokehold_worker.engine.vllm.kernels import trees

    version = get_flash_attn_version(head_size=layer.head_size)
    if version is None or layer.dtype == torch.float32:
        raise NotCovered("FlashAttention does not support this GPU or dtype")
    scale, cap = layer.impl.scale, getattr(layer.impl, "logits_soft_cap", 0) or 0
    window = list(_window(layer)) if layer.sliding_window else None

    def attend(query: Tensor, key: Tensor, value: Tensor, output: Tensor, layout: Layout) -> None:
        if layout.reach:
            trees.attend(query, key, value, output, layout.reach, layout.query_tile, scale, cap)
            return
        flash_attn_varlen_func(
            q=query,
            k=key,
            v=value,
            out=output,
            cu_seqlens_q=layout.starts,
            cu_seqlens_k=layout.starts,
            max_seqlen_q=layout.longest,
            max_seqlen_k=layout.longest,
            causal=layer.attn_type == "decoder",
            window_size=window,
            softmax_scale=scale,
            softcap=cap,
            num_splits=1,
            fa_version=version,
        )

    return attend


def _on_cpu(layer: Any) -> Attend:
    if getattr(layer.impl, "logits_soft_cap", 0):
        raise NotCovered("it caps its attention logits, which needs a GPU")

    def attend(query: Tensor, key: Tensor, value: Tensor, output: Tensor, layout: Layout) -> None:
        parts = _parts_of_trees(layout.reach, len(query)) if layout.reach else _inputs(layer, layout.starts)
        for queries, keys, is_seen in parts:
            attended = torch.nn.functional.scaled_dot_product_attention(
                *(part.transpose(0, 1)[None] for part in (query[queries], key[keys], value[keys])),
                attn_mask=is_seen,
                is_causal=is_seen is None and layer.attn_type == "decoder",
                scale=layer.impl.scale,
                enable_gqa=layer.num_heads != layer.num_kv_heads,
            )
            output[queries] = attended[0].transpose(0, 1)

    return attend


def _inputs(layer: Any, starts: Tensor) -> Iterator[Part]:
    before, after = _window(layer)
    for start, end in itertools.pairwise(starts.tolist()):
        is_seen = None
        if layer.sliding_window and end - start > layer.sliding_window:
            is_seen = torch.ones(end - start, end - start, dtype=torch.bool).tril_(after).triu_(-before)
        yield slice(start, end), slice(start, end), is_seen


def _parts_of_trees(reach: Reach, tokens: int) -> Iterator[Part]:
    for start in range(0, tokens, _CPU_QUERIES):
        end, last = min(start + _CPU_QUERIES, tokens), reach.last_descendants
        queries, keys = torch.arange(start, end)[:, None], torch.nonzero(last[:end] >= start)[:, 0]
        yield slice(start, end), keys, (keys <= queries) & (queries <= last[keys])
