"""All that differs between the vLLM releases that the adapter serves."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import vllm
from vllm import exceptions
from vllm.model_executor.layers.pooler.activations import get_act_fn

from stokehold_worker.engine.vllm import releases

try:
    from vllm.entrypoints.launchers.api_server.app_state import init_app_state
    from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
except ImportError:  # 0.26
    from vllm.entrypoints.openai.api_server import build_async_engine_client, init_app_state

__all__ = ["BAD_INPUT", "build_async_engine_client", "init_app_state", "pooled", "take_over_activation"]

logger = logging.getLogger(__name__)

# On 0.26 vLLM's refusals are ValueErrors. Later they have a base class of their own.
BAD_INPUT: tuple[type[Exception], ...] = (ValueError, getattr(exceptions, "VLLMClientError", ValueError))

_INNER_ACTIVATION = {f"{family}ForSequenceClassification" for family in ("Bert", "GteNew", "ModernBert")}


def check_release() -> None:
    if warning := releases.check_release(vllm):
        logger.warning("%s", warning)


def has_v2_model_runner(vllm_config: Any) -> bool:
    """By 0.35 it is the only model runner, and the setting is gone."""
    return bool(getattr(vllm_config, "use_v2_model_runner", True))


def take_over_activation(config: dict[str, Any], table: dict[str, Any]) -> Callable[[Any], Any] | None:
    """Before 0.32, `use_activation=False` also drops a layer inside some classifiers, and gives wrong scores.

    For those this sets up the engine to end in plain logits, and returns the activation for us to apply.
    """
    overrides = table.get("hf_overrides", {})
    config = config | overrides
    if vllm.__version_tuple__[:2] >= (0, 32) or _INNER_ACTIVATION.isdisjoint(
        config.get("architectures") or ()
    ):
        return None
    table["hf_overrides"] = overrides | {"problem_type": "regression"}
    activation: Callable[[Any], Any] = get_act_fn(SimpleNamespace(**config), static_num_labels=False)
    return activation


def correct_sliding_window(config: dict[str, Any], table: dict[str, Any]) -> None:
    """EmbeddingGemma sees half its window to each side. With transformers 5.27, vLLM is a token short."""
    overrides = table.get("hf_overrides", {})
    is_both_ways = config.get("model_type") == "gemma3_text" and config.get("use_bidirectional_attention")
    if is_both_ways and config.get("sliding_window"):
        # vLLM's window counts the token itself.
        table["hf_overrides"] = {"sliding_window": config["sliding_window"] // 2 + 1} | overrides


def pair_template(io_processor: Any) -> str | None:
    """The chat template that a reranker was started with. Since 0.36 it is part of a config."""
    template: str | None = getattr(io_processor, "chat_template_config", io_processor).chat_template
    return template


def pooled(output: Any) -> Any:
    """A pooling request's tensor. Later releases report a failure in the output, where 0.26 raises."""
    if error := getattr(output, "error", None):
        raise error.to_exception()
    return output.outputs.data
