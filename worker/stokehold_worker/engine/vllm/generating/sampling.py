"""A generate job's parameters in vLLM's spelling, and the checks that vLLM leaves to its engine."""

import copy
from typing import Any

from vllm.platforms import current_platform

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_worker.engine.vllm import versions
from stokehold_worker.engine.vllm.serving import Serving

# Parameters that do not go into vLLM's request model as they are.
_OURS = frozenset({
    "cache_salt", "echo", "exclude_input_in_output", "extra", "labels", "logprobs", "lora",
    "return_prompt_text", "return_token_ids", "return_tokens_as_token_ids", "stop", "stream",
    "top_logprobs", "truncate_prompt_tokens", "truncation_side",
})  # fmt: skip

# vLLM's newer GPU model runner has tables of these sizes, and a request that overflows one ends the engine.
_MOST_IDS = 1024
_MOST_STOP_IDS = 128
_MOST_BAD_WORDS = 128


def sampling_fields(params: GenerateParams, *, chat: bool = False) -> dict[str, Any]:
    fields = {key: value for key, value in vars(params).items() if value is not None and key not in _OURS}
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if not chat:
        return fields | {"logprobs": params.logprob_count, "echo": params.echoes}
    if not params.tools:
        fields.pop("tools", None)
        if params.tool_choice == "auto":
            del fields["tool_choice"]
    if params.continue_final_message:
        fields.setdefault("add_generation_prompt", False)
    if params.logprob_count is not None:
        fields |= {"logprobs": True, "top_logprobs": params.logprob_count}
    return fields


def check_sampling(sampling: Any, serving: Serving) -> None:
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        if ids := getattr(sampling, name):
            serving.tokens.check_ids(ids, name)
            most = _MOST_STOP_IDS // 2 if name == "stop_token_ids" else _MOST_IDS  # the model adds its own
            if len(ids) > most and versions.has_v2_model_runner(serving.llm.vllm_config):
                raise InvalidRequest(f"{name} has {len(ids)} tokens, over the limit of {most}")
    if sampling.prompt_logprobs is not None and _adapts_head_on_cpu(serving):  # the engine would end
        raise InvalidRequest(
            "on a CPU with LoRA, prompt logprobs need the engine's lora_target_modules to leave out lm_head"
        )
    if sampling.bad_words:
        _check_bad_words(sampling, serving)
    # A NUL ends the grammar's text early inside xgrammar, which then crashes its process.
    if constraint := sampling.structured_outputs:
        texts = [constraint.regex, constraint.grammar, *(constraint.choice or ())]
        if any("\0" in text for text in texts if text):
            raise InvalidRequest("structured_outputs holds a NUL character")


def _adapts_head_on_cpu(serving: Serving) -> bool:
    lora = serving.llm.vllm_config.lora_config
    return (
        lora is not None and current_platform.is_cpu() and "lm_head" in (lora.target_modules or ["lm_head"])
    )


def _check_bad_words(sampling: Any, serving: Serving) -> None:
    if serving.tokens.tokenizer is None:
        raise InvalidRequest("this model has no tokenizer, so it takes no bad_words")
    if not all(word.strip() for word in sampling.bad_words):
        raise InvalidRequest("bad_words holds a blank word")
    too_many = InvalidRequest(
        f"bad_words is over the limit of {_MOST_BAD_WORDS} words or {_MOST_IDS} tokens, "
        "counting each word with and without a space before it"
    )
    if len(sampling.bad_words) > _MOST_BAD_WORDS or sum(map(len, sampling.bad_words)) > 32 * _MOST_IDS:
        raise too_many
    trial = copy.copy(sampling)
    trial.update_from_tokenizer(serving.tokens.tokenizer)
    spellings = trial.bad_words_token_ids
    if len(spellings) > _MOST_BAD_WORDS or sum(map(len, spellings)) > _MOST_IDS:
        raise too_many
    serving.tokens.check_ids([token for ids in spellings for token in ids], "bad_words")
