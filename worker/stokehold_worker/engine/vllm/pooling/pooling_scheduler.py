"""vLLM's scheduler for a pooling model that may run an input over several steps.

vLLM keeps a model's last position for the token that it samples. A pooling model samples none, so an input
of the full length, as truncation makes them, would wait for ever for its last token to be scheduled.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


def pooling_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """For `scheduler_cls`. A class there would decide whether scheduling is asynchronous."""
    usual: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    scheduler = usual(vllm_config=vllm_config, **arguments)
    scheduler.num_sampled_tokens_per_step = 0
    return scheduler
