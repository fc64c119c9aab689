"""Chooses a back end: vLLM where that gives the answers of the model's library, or else the library."""

import asyncio
import logging
import os

from stokehold_core import extras
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import Engine, StartFailure
from stokehold_worker.engine.pooling.pipeline import Pipeline, read_pipeline
from stokehold_worker.engine.vllm.pooling import pipelines
from stokehold_worker.engine.vllm.source import Source, locate
from stokehold_worker.engine.vllm.starting import failures

logger = logging.getLogger(__name__)

_OTHER_KIND = "It is not a model that embeds, reranks or classifies a text"


async def start(model: ModelSettings) -> Engine:
    _require(model.backend)
    os.environ.update(model.env)
    source = locate(model)
    pipeline = pipelines.with_default_pooling(read_pipeline(model, source), model)
    if model.backend == "sentence-transformers":
        return await _start_library(model, source, pipeline, "its `backend` says so")
    if obstacle := pipelines.obstacle(pipeline, model):
        if not pipelines.is_set_up_by_hand(model):
            return await _start_library(model, source, pipeline, obstacle)
        logger.warning("%s runs as its engine arguments say, though %s", model.name, obstacle)
        pipeline = Pipeline(settings={"prompts": pipeline.settings.get("prompts")})
    if pipelines.extra_steps(pipeline, model):
        _require("sentence-transformers")
    if pipelines.was_misread(pipeline, model):
        source = source.decided_by(pipeline="followed")
    from stokehold_worker.engine.vllm.adapter import VllmEngine

    try:
        return await VllmEngine.start(model, source, pipeline)
    except StartFailure as failure:
        is_unknown = pipeline.architecture and not pipelines.has_code_for(pipeline.architecture)
        if not (is_unknown and failure.fatal and failure.__cause__):
            raise
        refusal = _refusal(model, f"vLLM has no code for {pipeline.architecture}")
        raise StartFailure(f"{refusal}. {_OTHER_KIND}. vLLM said: {failure!s:.200}", fatal=True) from failure


async def _start_library(model: ModelSettings, source: Source, pipeline: Pipeline, reason: str) -> Engine:
    refusal = _refusal(model, reason)
    if pipeline.task not in ("embed", "classify", "token_classify"):
        raise StartFailure(f"{refusal}. {_OTHER_KIND}", fatal=True)
    if model.loras:
        raise StartFailure(
            f"{refusal}. Only vLLM takes LoRA adapters, so merge them into the model", fatal=True
        )
    _require("sentence-transformers")
    from stokehold_worker.engine.library.engine import LibraryEngine

    # With no modules to say how, each back end pools an encoder in its own way.
    is_pooled_by_default = pipeline.task == "embed" and not pipeline.modules
    if model.backend == "vllm" or is_pooled_by_default or pipelines.was_misread(pipeline, model):
        source = source.decided_by(pipeline="followed")
    gpus_were_busy = failures.gpus_are_busy()
    try:
        engine = await asyncio.to_thread(LibraryEngine, model, pipeline, source.revision, reason)
    except StartFailure:
        raise
    except Exception as error:
        failure = failures.explain(error, None, gpus_were_busy)
        raise StartFailure(
            f"{refusal}. {failure}" if failure.fatal else str(failure), fatal=failure.fatal
        ) from error
    logger.info("%s runs on sentence-transformers, as %s", model.name, reason)
    return engine


def _refusal(model: ModelSettings, reason: str) -> str:
    if model.backend == "vllm":
        return f"neither vLLM nor sentence-transformers can run {model.model}: {reason}"
    return f"sentence-transformers cannot run {model.model}"


def _require(extra: str) -> None:
    if hint := extras.missing(extra):
        raise StartFailure(hint, fatal=True)
