"""The rules by which transformers has Whisper write timestamps. They run in vLLM's model process.

Without them, Whisper may write a whole window as one segment, and repeat itself.
"""

from typing import Any

import torch
from transformers import GenerationConfig, WhisperTimeStampLogitsProcessor

try:
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor
except ImportError:  # gone by 0.36
    AdapterLogitsProcessor = object

FIRST_TIMESTAMP = "first_timestamp"  # the key of `extra_args` by which a request asks for the rules


def logits_processors(config: Any) -> list[str]:
    """For the engine's argument of that name."""
    applies = config.hf_config.model_type == "whisper" and AdapterLogitsProcessor is not object
    return [f"{__name__}:TimestampRules"] if applies else []


class TimestampRules(AdapterLogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any) -> None:
        super().__init__(vllm_config, *args)
        self._config = GenerationConfig(**vllm_config.model_config.try_get_generation_config())

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Any:
        if not (first := (params.extra_args or {}).get(FIRST_TIMESTAMP)):
            return None
        self._config.no_timestamps_token_id = first - 1  # a fine-tuned model's config may lack it
        rules = WhisperTimeStampLogitsProcessor(self._config, begin_index=0)

        def apply(written: list[int], logits: torch.Tensor) -> torch.Tensor:
            logits[self._config.suppress_tokens or []] = -torch.inf
            return rules(torch.tensor([written], dtype=torch.long), logits[None])[0]

        return apply
