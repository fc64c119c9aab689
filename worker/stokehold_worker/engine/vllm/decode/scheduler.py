"""vLLM's scheduler, with a burst of decode steps after each ordinary step.

An ordinary step admits requests, reads prompts and reserves cache for the burst. The burst gives several
tokens to each request that can ride, and none of vLLM's Python runs for a request between them. Tokens past
a stop are dropped, and never enter the prefix cache.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from stokehold_core.jobs.status import PRIORITY_STEPS
from stokehold_worker.engine.vllm.decode.coverage import why_no_bursts
from stokehold_worker.engine.vllm.decode.pace import Pace


@dataclass
class Burst(SchedulerOutput):
    steps: int = 1
    running: int = 0  # requests, riders or not
    matchers: dict[str, Any] = field(default_factory=dict)  # xgrammar's, of the riders that have a grammar
    # The runner fills these in, as it shares the scheduler's process.
    gpu_seconds: float = 0
    accepted: Counter[str] = field(default_factory=Counter)  # how many tokens each matcher has taken already


def scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """For `scheduler_cls`."""
    usual: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    chosen = usual if why_no_bursts(vllm_config) else BurstScheduler
    return chosen(vllm_config=vllm_config, **arguments)


class BurstScheduler(AsyncScheduler):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.pace = Pace()
        self._most_tokens: int = self.max_num_scheduled_tokens
        self._may_ride: list[str] = []  # those of the last step, if a burst may follow it

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        self.pace.began(_is_interactive(request))

    def _free_request(self, request: Any, *args: Any, **options: Any) -> Any:
        if _is_interactive(request):
            self.pace.interactive_ended()
        return super()._free_request(request, *args, **options)

    def schedule(self, *args: Any, **options: Any) -> Any:
        return self._burst() or self._ordinary_step(*args, **options)

    def _ordinary_step(self, *args: Any, **options: Any) -> Any:
        are_enough = len(self.requests) >= self.pace.fewest_riders()
        self.num_lookahead_tokens = self.pace.steps(len(self.running)) if are_enough else 0
        self.max_num_scheduled_tokens = self._tokens_for_a_step()
        step = super().schedule(*args, **options)
        prompts_are_left = step.total_num_scheduled_tokens == self.max_num_scheduled_tokens
        if self.num_lookahead_tokens and not prompts_are_left:
            self._may_ride = list(step.num_scheduled_tokens)
        return step

    def _tokens_for_a_step(self) -> int:
        """Half as many of bulk prompts beside urgent requests, which wait for the steps in flight."""
        may_split_prompts = self.scheduler_config.enable_chunked_prefill
        if may_split_prompts and self.pace.mixes_urgent_and_bulk(len(self.requests)):
            return (self._most_tokens + len(self.running)) // 2
        return self._most_tokens

    def _burst(self) -> Burst | None:
        names, self._may_ride = self._may_ride, []
        steps = min(self.num_lookahead_tokens, self.pace.steps(len(self.running)))
        running = filter(None, map(self.requests.get, names))
        riders = [request for request in running if self._can_ride(request, steps)]
        if not steps or len(riders) < self.pace.fewest_riders() or self._holds_up_an_urgent_request(riders):
            return None
        # Those that cannot ride wait meanwhile, so the more they are, the shorter the burst.
        steps = math.ceil(steps * len(riders) / len(self.running))
        steps = min(steps, max(map(_tokens_left, riders)))

        burst: Burst = Burst(**vars(SchedulerOutput.make_empty()))
        burst.steps, burst.running, cached = steps, len(self.running), burst.scheduled_cached_reqs
        cached.req_ids = [request.request_id for request in riders]
        cached.num_computed_tokens = [request.num_computed_tokens for request in riders]
        cached.new_block_ids = [None] * len(riders)
        burst.num_scheduled_tokens = dict.fromkeys(cached.req_ids, 1)  # in each of its steps
        burst.total_num_scheduled_tokens = len(riders)
        for request in riders:
            request.num_computed_tokens += steps
            request.num_in_flight_tokens += steps
            request.num_output_placeholders += steps
            if request.use_structured_output:
                burst.matchers[request.request_id] = request.structured_output_request.grammar.matcher
        burst.pending_structured_output_tokens = bool(burst.matchers)  # they have yet to see the last token
        return burst

    def _can_ride(self, request: Any, steps: int) -> bool:
        return (
            request.status == RequestStatus.RUNNING
            and not request.is_prefill_chunk
            and (not request.use_structured_output or self._grammar_can_ride(request))
            and request.num_computed_tokens + steps < self.max_model_len
            and _tokens_left(request) > 0
        )

    def _grammar_can_ride(self, request: Any) -> bool:
        """Not while the model reasons: only the scheduler can tell where the grammar takes over."""
        is_in_force = self.structured_output_manager.should_fill_bitmask(request)
        return bool(is_in_force and isinstance(request.structured_output_request.grammar, XgrammarGrammar))

    def _holds_up_an_urgent_request(self, riders: list[Any]) -> bool:
        if not self.waiting:
            return False
        return bool(self.waiting.peek_request().priority < max(request.priority for request in riders))

    def update_from_output(self, step: Any, output: Any) -> Any:
        if not isinstance(step, Burst):
            return super().update_from_output(step, output)
        riders, before = step.num_scheduled_tokens, len(self.requests)
        step.num_scheduled_tokens = dict.fromkeys(riders, step.steps)  # vLLM counts them off as one step's
        # vLLM asks this which tokens a grammar is to take. No rider is still reasoning.
        grammars = self.structured_output_manager
        grammars.trim_reasoning_for_advance = lambda request, new: new[step.accepted[request.request_id] :]
        outputs = super().update_from_output(step, output)
        del grammars.trim_reasoning_for_advance
        self.pace.record(step.steps, step.gpu_seconds, step.running, len(riders), before - len(self.requests))
        return outputs

    def _update_request_with_output(self, request: Any, tokens: list[int]) -> tuple[list[int], bool]:
        """vLLM adds and checks a token at a time. Those before the last go in at once, if none can stop."""
        early = tokens[:-1]
        if not early or request.async_tokens_to_discard or self._may_stop(request, early):
            return super()._update_request_with_output(request, tokens)  # type: ignore[no-any-return]
        request.append_output_token_ids(early)
        request.num_output_placeholders -= len(early)
        _, stopped = super()._update_request_with_output(request, tokens[-1:])
        return tokens, stopped

    def _may_stop(self, request: Any, tokens: list[int]) -> bool:
        params = request.sampling_params
        return (
            request.num_output_tokens + len(tokens) >= request.max_tokens
            or not params.all_stop_token_ids.isdisjoint(tokens)
            or params.repetition_detection is not None
        )


def _tokens_left(request: Any) -> int:
    """Of its `max_tokens`, once all that is in flight has come."""
    return int(request.num_prompt_tokens + request.max_tokens - request.num_computed_tokens - 1)


def _is_interactive(request: Any) -> bool:
    streams = request.sampling_params.output_kind == RequestOutputKind.DELTA
    return bool(streams or request.priority < PRIORITY_STEPS["bulk"])
