"""Puts modules of sentence-transformers into vLLM's pooler, which both paths share."""

from functools import partial
from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.util import import_from_string


def install(
    network: Any,
    config: Any,
    device: Any,
    mode: str | None,
    modules: list[tuple[str, str]],
    width: int | None,
) -> None:
    """`mode` is a pooling that vLLM lacks. `modules` follow the pooling, and `width` then cuts the vector."""
    pooler = network.pooler.poolers_by_task["embed"]
    token = config.hf_token if isinstance(config.hf_token, str) else None
    access = {"revision": config.revision, "token": token}
    loaded = [import_from_string(kind).load(config.model, subfolder=path, **access) for kind, path in modules]
    steps = torch.nn.Sequential(*loaded).to(device, config.head_dtype).eval()

    def project(vectors: Any) -> Any:
        return steps({"sentence_embedding": vectors})["sentence_embedding"][:, :width]

    # vLLM's own are modules, and torch lets only a module take a module's place.
    del pooler.head.projector
    pooler.head.projector = project
    if mode:
        del pooler.pooling
        pooler.pooling = partial(_pool, Pooling(config.get_hidden_size(), mode.split("+")))


def _pool(pooling: Any, hidden: Any, metadata: Any) -> Any:
    lengths = metadata.get_pooling_cursor().prompt_lens_cpu.long()
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    features = {
        "token_embeddings": hidden[None, : int(starts[-1])].float(),
        "cu_seq_lens_q": starts.to(hidden.device, non_blocking=True),
        # Made here, or the module would wait for the GPU to learn how long this is.
        "seq_idx": torch.repeat_interleave(lengths)[None].to(hidden.device, non_blocking=True),
    }
    return pooling(features)["sentence_embedding"]
