"""vLLM's own engine loop, scheduler and cache around a model whose tokens are known.

The model's next token is a hash of all that it reads from the cache through a request's blocks. So a
block that is missing, reused too early or cached with a wrong token changes the answer.
"""

import contextlib
import zlib
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import RequestOutputKind
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from stokehold_worker.engine.vllm.decode.scheduler import Burst, BurstScheduler

BLOCK = 16
CONTEXT = 160
VOCABULARY = 250
BULK, URGENT = 9, 0
DELTA = RequestOutputKind.DELTA


def next_token(past):
    return zlib.crc32(bytes(past)) % VOCABULARY


def right_answer(prompt, max_tokens=CONTEXT, stop_token_ids=(), min_tokens=0):
    answer = []
    while len(answer) < max_tokens and len(prompt) + len(answer) < CONTEXT:
        answer.append(next_token(prompt + answer))
        if answer[-1] in stop_token_ids and len(answer) >= min_tokens:
            break
    return answer


@dataclass
class _Sequence:
    tokens: list
    blocks: list
    computed: int


class Model:
    """In the place of vLLM's executor. As on a GPU, work is done in the order in which it is sent."""

    def __init__(self, step_seconds):
        self.step_seconds = step_seconds
        self.steps, self.tokens = [], 0
        self._cache = {}
        self._sequences = {}

    def execute_model(self, step, non_block):
        self.steps.append(step)
        self.tokens += step.total_num_scheduled_tokens * getattr(step, "steps", 1)
        for name in step.finished_req_ids | (step.preempted_req_ids or set()):
            self._sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            self._sequences[new.req_id] = _Sequence(
                list(new.prefill_token_ids), list(new.block_ids[0]), new.num_computed_tokens
            )
        old = step.scheduled_cached_reqs
        for name, computed, blocks in zip(
            old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
        ):
            assert self._sequences[name].computed == computed
            self._sequences[name].blocks += blocks[0] if blocks else []
        names = list(step.num_scheduled_tokens)
        sampled = [[] for _ in names]
        for _ in range(step.steps if isinstance(step, Burst) else 1):
            for name in names:
                self._write(self._sequences[name], step.num_scheduled_tokens[name])
            for name, tokens in zip(names, sampled, strict=True):
                tokens += self._sample(self._sequences[name])
        if isinstance(step, Burst):
            step.gpu_seconds = step.steps * self.step_seconds
        self._output = ModelRunnerOutput(names, {name: at for at, name in enumerate(names)}, sampled)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar, non_block):
        future = Future()
        future.set_result(self._output)
        return future

    def _write(self, sequence, count):
        for at in range(sequence.computed, sequence.computed + count):
            self._cache[sequence.blocks[at // BLOCK], at % BLOCK] = sequence.tokens[at]
        sequence.computed += count

    def _sample(self, sequence):
        if sequence.computed < len(sequence.tokens):
            return []
        past = [self._cache[sequence.blocks[at // BLOCK], at % BLOCK] for at in range(sequence.computed)]
        sequence.tokens.append(next_token(past))
        assert len(sequence.tokens) <= CONTEXT, "the runner's table of tokens would overflow"
        return sequence.tokens[-1:]


@cache
def _config(folder):
    model = ModelConfig(str(folder), max_model_len=CONTEXT, dtype="float32", skip_tokenizer_init=True)
    limits = {"max_num_seqs": 32, "max_num_batched_tokens": 512, "max_model_len": CONTEXT}
    scheduling = SchedulerConfig(policy="priority", is_encoder_decoder=False, **limits)
    config = VllmConfig(model, CacheConfig(block_size=BLOCK), scheduler_config=scheduling)
    config.scheduler_config.async_scheduling = True  # which vLLM turns off on a CPU
    init_none_hash(sha256)
    return config


class Engine:
    def __init__(self, folder, *, blocks=400, step_seconds=0.015):
        config = _config(folder)
        config.cache_config.num_gpu_blocks = blocks
        spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        grammars = SimpleNamespace(should_advance=lambda request: False, grammar_bitmask=lambda *_: None)
        grammars.should_fill_bitmask = lambda request: False  # as while a model reasons
        self.scheduler = BurstScheduler(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)]),
            structured_output_manager=grammars,
            block_size=BLOCK,
        )
        self.scheduler.use_v2_model_runner = True
        self.model = Model(step_seconds)
        self.answers, self.endings, self.requests = defaultdict(list), {}, {}
        self._blocks = blocks
        self._core = SimpleNamespace(
            scheduler=self.scheduler,
            model_executor=self.model,
            batch_queue=deque(),
            batch_queue_size=2,
            is_ec_consumer=True,
            is_pooling_model=False,
            check_for_draft_tokens=False,
            log_error_detail=contextlib.nullcontext,
            capture_iteration_details=contextlib.nullcontext,
            _should_throttle_prefills=lambda: False,
            _process_aborts_queue=lambda: None,
            _attach_iteration_details=lambda *_: None,
        )

    def add(self, name, prompt, *, priority=BULK, grammar=False, **params):
        params = SamplingParams(**{"max_tokens": CONTEXT} | params)
        hasher = get_request_block_hasher(BLOCK, sha256)
        request = self.requests[name] = Request(
            name, prompt, params, None, priority=priority, block_hasher=hasher
        )
        if grammar:
            request.structured_output_request = SimpleNamespace()
        self.scheduler.add_request(request)

    def cancel(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        outputs, _ = EngineCore.step_with_batch_queue(self._core)
        for output in outputs[0].outputs if outputs else ():
            assert output.request_id not in self.endings
            self.answers[output.request_id] += output.new_token_ids
            if output.finished:
                self.endings[output.request_id] = str(output.finish_reason)

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.has_requests() and not self._core.batch_queue:
                free = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
                assert free == self._blocks - 1, "a block has leaked"  # vLLM keeps one as a placeholder
                return
            self.step()
        raise AssertionError("the engine is stuck")

    @property
    def bursts(self):
        return [step for step in self.model.steps if isinstance(step, Burst)]
