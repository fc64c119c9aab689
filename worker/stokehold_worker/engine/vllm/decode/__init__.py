"""Decoding faster inside vLLM's own runner, in two ways.

bursts: several steps for each pass of the scheduler    scheduler, pace ──▶ bursts, grammars ──▶ stop_strings
sharing: a shared prefix is attended to once            sharing, groups ──▶ attention ──▶ ../kernels
"""

import logging
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.speedups import speedups
from stokehold_worker.engine.vllm.decode import check, stop_strings
from stokehold_worker.engine.vllm.decode.coverage import why_stock
from stokehold_worker.engine.vllm.starting.arguments import least_batch_tokens

logger = logging.getLogger(__name__)

_SPEEDUP = "fast decoding"
_WORKER, _SCHEDULER = f"{__name__}.worker.DecodeWorker", f"{__name__}.scheduler.scheduler"
_WAYS = {"bursts": "takes several decode steps a pass", "sharing": "attends to a shared prefix once"}

_LARGEST_STOCK_GRAPH = 512
_GRAPH_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 32)]
_NARROW_MODEL_WIDTH, _SMALL_MODEL_WIDTH = 1024, 2048


def fill_in(arguments: Any, model: ModelSettings, config: Any) -> None:
    """Sets the engine arguments that fast decoding needs, where it applies. `config` is a `ModelConfig`."""
    if reason := _why_not(arguments, model, config):
        logger.info("%s decodes as stock vLLM does, as %s", model.name, reason)
        return
    batch_tokens, batch = _batch_limits(arguments)
    arguments.worker_cls, arguments.scheduler_cls = _WORKER, _SCHEDULER
    if arguments.max_num_batched_tokens is None:
        _size_batches(arguments, config, batch_tokens, most=batch * config.max_model_len)
    if batch > _LARGEST_STOCK_GRAPH and not _sizes_its_own_graphs(arguments):
        arguments.cudagraph_capture_sizes = [size for size in _GRAPH_SIZES if size < batch + 32]


def _size_batches(arguments: Any, config: Any, usual: int, most: int) -> None:
    """`usual` is vLLM's own batch, and `most` is all its sequences at full length. Both are in tokens."""
    width = config.get_hidden_size()
    # Prompts now enter once for several steps, but only a small model reads as many with no long wait.
    in_a_step = min(most, usual * (2 if width <= _SMALL_MODEL_WIDTH else 1))
    in_a_step = max(in_a_step, least_batch_tokens(arguments, config))
    # The packed path takes twice vLLM's batch, which then holds a long document with all its questions.
    # A narrow model would end even that in the time that the host needs to launch it.
    packed = min(most, usual * (4 if width <= _NARROW_MODEL_WIDTH else 2))
    arguments.max_num_batched_tokens = max(packed, in_a_step)
    arguments.max_num_scheduled_tokens = arguments.max_num_scheduled_tokens or in_a_step


def _why_not(arguments: Any, model: ModelSettings, config: Any) -> str | None:
    if reason := why_stock(arguments, config) if model.fast_decode else "fast_decode is off":
        return reason
    if _batch_limits(arguments)[1] < check.SEQUENCES or config.max_model_len < check.TOKENS:
        return "its batch or its context is too small to gain"
    return None if speedups.begin(_SPEEDUP) else "a faster start failed"


def _batch_limits(arguments: Any) -> tuple[int, int]:
    """vLLM's usual tokens in a step, and this engine's sequences."""
    tokens, sequences = (sizes[UsageContext.OPENAI_API_SERVER] for sizes in EngineArgs.get_batch_defaults(1))
    return tokens, arguments.max_num_seqs or sequences


def _sizes_its_own_graphs(arguments: Any) -> bool:
    places = (arguments, arguments.compilation_config)
    return any(place.cudagraph_capture_sizes or place.max_cudagraph_capture_size for place in places)


async def attach(llm: Any, model: ModelSettings) -> None:
    """Checks a started engine. If it fails here, the next start goes without fast decoding."""
    if llm.vllm_config.parallel_config.worker_cls != _WORKER:
        return
    [obstacles] = await llm.collective_rpc("decode_obstacles")
    if not obstacles["bursts"]:
        speedups.begin(_SPEEDUP)
        stop_strings.check_after_each_token(llm.output_processor)
        try:
            difference = await check.find_difference(llm)
        except Exception as error:
            raise StartFailure(f"{_SPEEDUP} failed its check: {error!r}", fatal=False) from error
        if difference:
            raise StartFailure(f"{_SPEEDUP} differs from stock vLLM: {difference}", fatal=False)
        [uses] = await llm.collective_rpc("decode_counts")
        for way in (way for way in _WAYS if not obstacles[way] and not uses[way]):
            logger.warning("%s gave the check at start no chance to try %s", model.name, way)
    for way, deed in _WAYS.items():
        if obstacles[way]:
            logger.info("%s never %s, as %s", model.name, deed, obstacles[way])
        else:
            logger.info("%s %s", model.name, deed)
