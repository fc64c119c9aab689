"""Mends vLLM's older model runner. Its model process imports this module, as a worker extension.

If one request of a batch has `logprob_token_ids`, that runner gives the others no top logprobs.
"""

from dataclasses import replace
from typing import Any


class Extension:
    """It adds no method: the import does the work."""


def _forward(sampler: Any, logits: Any, sampling_metadata: Any, *args: Any, **kwargs: Any) -> Any:
    named, count = sampling_metadata.logprob_token_ids, sampling_metadata.max_num_logprobs
    if named and count:
        # With -1, speculative decoding asks for all logprobs, and must get them.
        for_each = dict(enumerate(logits.topk(count).indices.tolist())) | named if count > 0 else None
        sampling_metadata = replace(sampling_metadata, logprob_token_ids=for_each)
    return _stock_forward(sampler, logits, sampling_metadata, *args, **kwargs)


try:
    from vllm.v1.sample.sampler import Sampler
except ImportError:  # gone by 0.36
    pass
else:
    _stock_forward, Sampler.forward = Sampler.forward, _forward
