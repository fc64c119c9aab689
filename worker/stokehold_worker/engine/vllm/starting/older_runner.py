"""Mends the sampling of vLLM's older model runner. Its process imports this module, as a worker extension."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from vllm.platforms import current_platform

from stokehold_worker.engine.vllm.packed.extension import PackedExtension


class Extension(PackedExtension):
    """A generator's, as vLLM takes only one. It adds no method: the import does the work."""


def _keep_top_logprobs() -> None:
    """If one request of a batch has `logprob_token_ids`, the others get no top logprobs."""
    from vllm.v1.sample.sampler import Sampler

    stock = Sampler.forward

    def forward(sampler: Any, logits: Any, sampling_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        named, count = sampling_metadata.logprob_token_ids, sampling_metadata.max_num_logprobs
        if named and count:
            # With -1, speculative decoding asks for all logprobs, and must get them.
            for_each = dict(enumerate(logits.topk(count).indices.tolist())) | named if count > 0 else None
            sampling_metadata = replace(sampling_metadata, logprob_token_ids=for_each)
        return stock(sampler, logits, sampling_metadata, *args, **kwargs)

    Sampler.forward = forward


def _obey_seeds_on_cpu() -> None:
    """A seed is ignored beside a request with none, and ends the engine if a prompt is read in parts."""
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    stock_forward, stock_sample = TopKTopPSampler.forward_cpu, CPUModelRunner.sample_tokens

    def forward(sampler: Any, logits: Any, generators: dict[int, Any], *args: Any) -> Any:
        return (TopKTopPSampler.forward_native if generators else stock_forward)(
            sampler, logits, generators, *args
        )

    def sample_tokens(runner: Any, *args: Any, **kwargs: Any) -> Any:
        # vLLM would draw from these and then rewind them, which only a GPU's generators can do.
        generators, is_reading = runner.input_batch.generators, runner.discard_request_mask.np
        set_aside = {row: generators.pop(row) for row in list(generators) if is_reading[row]}
        try:
            return stock_sample(runner, *args, **kwargs)
        finally:
            generators.update(set_aside)

    TopKTopPSampler.forward_cpu, CPUModelRunner.sample_tokens = forward, sample_tokens


if find_spec("vllm.v1.sample.sampler"):  # gone by 0.36
    _keep_top_logprobs()
    if current_platform.is_cpu():
        _obey_seeds_on_cpu()
