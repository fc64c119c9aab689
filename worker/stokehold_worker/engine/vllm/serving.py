"""Starts vLLM's engine and its serving handlers, as `vllm serve` does, but with no HTTP server."""

import copy
import json
import operator
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import State
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from stokehold_core.extras import missing
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.pooling.pipeline import Pipeline, read_pipeline
from stokehold_worker.engine.vllm import decode, packed, versions
from stokehold_worker.engine.vllm.access import Access
from stokehold_worker.engine.vllm.pooling import pipelines
from stokehold_worker.engine.vllm.source import Source
from stokehold_worker.engine.vllm.speech import whisper_rules
from stokehold_worker.engine.vllm.starting import arguments, environment, pending_calls
from stokehold_worker.engine.vllm.tokenizing.prompts import PromptTokenizer, prompt_tokenizer
from stokehold_worker.engine.vllm.tokens import Tokens

GENERATING_TASKS = frozenset({"generate", "transcription"})

# Left to itself, vLLM on a CPU claims most of the machine's memory and compiles for minutes.
_ON_CPU = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**30, "max_model_len": "auto"}
# By name, since only the engine's process should pay for importing vLLM's scheduler.
_POOLING_SCHEDULER = "stokehold_worker.engine.vllm.pooling.pooling_scheduler.pooling_scheduler"
_MOST_LORAS_IN_A_BATCH = 8
_SPARE_LORAS = 3  # for those that are added while it runs
_TEXT_MODELS = ("ForCausalLM", "ForSequenceClassification", "Model")  # how their architectures' names end
_MOST_TOKENISING_THREADS = 4  # each has its own copy of the tokenizer


@dataclass(frozen=True, slots=True)
class Serving:
    model: ModelSettings
    llm: Any  # vLLM's AsyncLLM
    handlers: Any  # what `vllm serve` keeps in its app's state
    tasks: tuple[str, ...]
    tokens: Tokens
    access: Access
    activation: Callable[[Any], Any] | None  # of a classifier, where the engine leaves it to us
    pipeline: Pipeline
    prompts: PromptTokenizer | None  # of a generator


@asynccontextmanager
async def serve(model: ModelSettings, source: Source, pipeline: Pipeline) -> AsyncIterator[Serving]:
    if current_platform.is_cpu():
        environment.on_cpu()
    # At an architecture's first start, vLLM would import itself once more to read the model's class. That
    # keeps CUDA out of a process that forks, and this one only spawns.
    registry._run_in_subprocess = operator.call
    table = _defaults(model, source) | model.engine | {"model": model.model}
    if "://" in model.model:
        pipeline = _pipeline_in_bucket(model, table)
    pipelines.add_arguments(pipeline, table)
    if steps := pipelines.extra_steps(pipeline, model):
        table["worker_extension_cls"] = packed.EXTENSION
    versions.correct_sliding_window(source.config, table)
    activation = versions.take_over_activation(source.config, table)
    args, config = _parse(table)
    if config.runner_type == "pooling":
        _fill_in_for_pooling(args, model, config)
    else:
        extension = "stokehold_worker.engine.vllm.starting.older_runner.Extension"
        if config.hf_config.model_type in ("idefics3", "smolvlm"):
            from stokehold_worker.engine.vllm.starting.image_tiles import EXTENSION as extension
        if "worker_extension_cls" not in model.engine:
            args.worker_extension_cls = extension
        if rules := whisper_rules.logits_processors(config):
            args.logits_processors = [*(args.logits_processors or ()), *rules]
        decode.fill_in(args, model, config)
    if args.enforce_eager and current_platform.is_cpu():
        environment.without_compiler()
    if args.enable_lora and current_platform.is_cpu():
        # In a mixed batch, a request with no adapter reads the last slot, which must therefore stay empty.
        args.max_loras = max(args.max_loras, len(args.lora_modules or ()) + _SPARE_LORAS + 1)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    if args.tool_call_parser:
        ToolParserManager.get_tool_parser(args.tool_call_parser)  # a wrong name fails before the model loads

    pending_calls.fail_on_death()
    async with versions.build_async_engine_client(args) as llm, Access(model) as access:
        tasks = tuple(await llm.get_supported_tasks())
        if GENERATING_TASKS.isdisjoint(tasks) and llm.model_config.get_pooling_task(tasks) is None:
            raise StartFailure(f"the model neither generates nor pools; it offers {tasks}", fatal=True)
        if tasks == ("transcription",) and (hint := missing("audio")):
            raise StartFailure(hint, fatal=True)
        _limit_to_positions(llm.model_config)
        if pipeline.max_length and config.runner_type == "pooling" and "max_model_len" not in model.engine:
            llm.model_config.max_model_len = min(llm.model_config.max_model_len, pipeline.max_length)
        if steps:
            await llm.collective_rpc("install_modules", kwargs=steps)
        await decode.attach(llm, model)
        handlers = State()
        await versions.init_app_state(llm, handlers, args, tasks)
        tokens = Tokens(llm)
        async with prompt_tokenizer(tokens, handlers) if "generate" in tasks else nullcontext() as prompts:
            yield Serving(model, llm, handlers, tasks, tokens, access, activation, pipeline, prompts)


def _parse(table: dict[str, Any]) -> tuple[Any, Any]:
    """vLLM's arguments, and what it makes of the model."""
    args = arguments.parse(make_arg_parser(FlexibleArgumentParser()), table)
    validate_parsed_serve_args(args)
    return args, AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_model_config()


def _pipeline_in_bucket(model: ModelSettings, table: dict[str, Any]) -> Pipeline:
    """Only vLLM can read a bucket. It copies a model's JSON files to a folder, but no module's weights."""
    pipeline = read_pipeline(model.model_copy(update={"model": _parse(table)[1].model}), Source())
    if pipelines.is_set_up_by_hand(model):
        return Pipeline(settings=pipeline.settings)
    if pipelines.obstacle(pipeline, model) or pipeline.config_of("Dense") or pipeline.config_of("LayerNorm"):
        raise StartFailure(f"vLLM cannot run {model.model} from a bucket: copy it to a folder", fatal=True)
    return pipeline


def _fill_in_for_pooling(args: Any, model: ModelSettings, config: Any) -> None:
    """Defaults that depend on what vLLM finds the model to be."""
    if config.is_chunked_prefill_supported and args.scheduler_cls is None:
        args.scheduler_cls = _POOLING_SCHEDULER
    may_pack = model.packed and not (config.is_multimodal_model or config.is_attention_free)
    if may_pack and not current_platform.is_cpu() and args.max_num_batched_tokens is None:
        args.max_num_batched_tokens = max(
            packed.batch_tokens(config), arguments.least_batch_tokens(args, config)
        )


def _limit_to_positions(config: Any) -> None:
    """RoBERTa counts positions from after its padding id. vLLM's limit ignores that, and ends the engine."""
    network = config.hf_config
    learned = getattr(network, "position_embedding_type", "absolute") == "absolute"
    if learned and network.model_type in ("roberta", "xlm-roberta", "camembert"):
        positions = network.max_position_embeddings - network.pad_token_id - 1
        config.max_model_len = min(config.max_model_len, positions)


def _defaults(model: ModelSettings, source: Source) -> dict[str, Any]:
    table: dict[str, Any] = {"served_model_name": model.name, "scheduling_policy": "priority"}
    table["seed"] = secrets.randbits(31)  # vLLM's is 0, so replicas would sample the same answers
    # This cache assumes that the engine has every image that was processed. If that job is then refused
    # or cancelled, the engine never gets the image, and every later job with it fails.
    table["mm_processor_cache_gb"] = 0
    table["use_tqdm_on_load"] = False
    # A GPU reads cached prefixes faster than one thread can tokenise them.
    reads_text = any(name.endswith(_TEXT_MODELS) for name in source.config.get("architectures") or ())
    caches_images = model.engine.get("mm_processor_cache_gb")  # which is not thread-safe
    if reads_text and not caches_images:
        table["renderer_num_workers"] = min(_MOST_TOKENISING_THREADS, os.cpu_count() or 1)
    if current_platform.is_cpu():
        table |= _ON_CPU
    if model.share and current_platform.is_sleep_mode_available():
        table["enable_sleep_mode"] = True
    if model.loras or model.engine.get("enable_lora"):
        table["enable_lora"] = True
        table["max_loras"] = min(len(model.loras) + _SPARE_LORAS, _MOST_LORAS_IN_A_BATCH)
        table["lora_modules"] = [
            json.dumps({"name": name, "path": path}) for name, path in model.loras.items()
        ]
    return table | packed.engine_arguments(model)
