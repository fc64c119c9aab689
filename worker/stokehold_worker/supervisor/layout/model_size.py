"""How large a model is, from its config.json and the sizes of its weight files, before anything is loaded."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.source import hub_access

_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel")  # how such names end
_MEDIA_ENCODERS = ("vision_config", "audio_config")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
# A model may hold its weights in several of these forms. The first that it has is the one that loads.
_WEIGHT_FILES = (r"(?!consolidated).*\.safetensors", r".*\.safetensors", r"pytorch_model.*\.bin")


@dataclass(frozen=True, slots=True)
class ModelSize:
    parameters: int  # for quantised weights, as many of 16 bits as would take the same memory
    vocabulary: int
    cache_values: int  # keys and values that one token adds to the KV cache
    longest: int  # tokens in one request
    pools: bool
    takes_media: bool


def estimate(model: ModelSettings) -> ModelSize | None:
    """None if there is no config.json, or it does not describe a transformer in the usual words."""
    if not (file := _find(model, "config.json")):
        return None
    try:
        config = json.loads(file.read_bytes()) | model.engine.get("hf_overrides", {})
        return _size(model, config, _weight_bytes(model, file.parent))
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError):
        return None


def _weight_bytes(model: ModelSettings, folder: Path) -> int:
    """0 if the weights are random, or no file holds them."""
    if model.engine.get("load_format") == "dummy":
        return 0
    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    if folder != Path(model.model):  # the hub's cache, which may hold only a part so far
        from huggingface_hub import HfApi

        access = hub_access(model)
        with suppress(Exception):  # offline, only what is in the cache can load
            listing = HfApi(access.pop("endpoint")).list_repo_tree(model.model, **access)
            sizes = {entry.path: getattr(entry, "size", 0) for entry in listing}
    totals = (sum(sizes[name] for name in sizes if re.fullmatch(form, name)) for form in _WEIGHT_FILES)
    return next(filter(None, totals), 0)


def _size(model: ModelSettings, config: Mapping[str, Any], weight_bytes: int) -> ModelSize:
    text = config.get("text_config") or config
    encoders = [config[key] for key in _MEDIA_ENCODERS if config.get(key)]
    width, vocabulary = _width(text), _first(text, "vocab_size")
    embeddings = vocabulary * width * (2 if text.get("tie_word_embeddings") is False else 1)
    longest = model.engine.get("max_model_len")
    if not (isinstance(longest, int) and longest > 0):
        longest = _first(text, "max_position_embeddings", "n_positions", "max_target_positions")
    # A config that names no type is from before transformers stored any other.
    is_32_bits = (config.get("dtype") or config.get("torch_dtype")) in (None, "float32")
    stored = weight_bytes // (4 if is_32_bits and "quantization_config" not in config else 2)
    return ModelSize(
        parameters=stored or embeddings + sum(map(_parameters_in_layers, [text, *encoders])),
        vocabulary=vocabulary,
        cache_values=2 * _layers(text) * _attention_widths(text)[1],
        longest=longest,
        pools=_pools(model, config),
        takes_media=bool(encoders or config.get("num_mel_bins")),
    )


def _parameters_in_layers(config: Mapping[str, Any]) -> int:
    width = _width(config)
    inner = _first(config, "moe_intermediate_size", "intermediate_size", default=4 * width)
    experts = _first(config, *_EXPERTS, default=1)
    # Three matrices, as in a gated MLP. A plain one has two, and too large is the safer mistake.
    return _layers(config) * width * (2 * sum(_attention_widths(config)) + 3 * inner * experts)


def _attention_widths(config: Mapping[str, Any]) -> tuple[int, int]:
    """Of the queries, and of the keys."""
    heads = _first(config, "num_attention_heads", default=1)
    head = _first(config, "head_dim", default=_width(config) // heads)
    return heads * head, _first(config, "num_key_value_heads", default=heads) * head


def _width(config: Mapping[str, Any]) -> int:
    return _first(config, "hidden_size", "d_model", "n_embd", "dim")


def _layers(config: Mapping[str, Any]) -> int:
    return _first(config, "num_hidden_layers", "n_layer", "n_layers", "depth")


def _first(config: Mapping[str, Any], *keys: str, default: int = 0) -> int:
    number = int(next((config[key] for key in keys if config.get(key)), default))
    if number <= 0:
        raise ValueError(f"{keys[0]} is not given")
    return number


def _pools(model: ModelSettings, config: Mapping[str, Any]) -> bool:
    """As vLLM decides it. sentence-transformers' modules.json makes an embedder of any architecture."""
    if (runner := model.engine.get("runner", "auto")) != "auto":
        return bool(runner == "pooling")
    generates = any(name.endswith(_GENERATORS) for name in config.get("architectures") or ())
    return not generates or _find(model, "modules.json") is not None


def _find(model: ModelSettings, name: str) -> Path | None:
    folder = Path(model.model)
    if folder.exists():
        return folder / name if (folder / name).is_file() else None
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model.model, name, **hub_access(model)))
    except Exception:  # if the model itself cannot be had, its worker says why
        return None
