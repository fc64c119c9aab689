"""Refuses a run before its models are loaded, for the faults that show without them, and tells its size."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

from stokehold.bulk.builder import Pipeline
from stokehold.bulk.builder.inputs import Sink
from stokehold.bulk.cells import spellings_of
from stokehold.bulk.options import PARAMS, RunOptions
from stokehold.bulk.served import Served, leaves_chat_open
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import Kind
from stokehold_core.settings.model import Workload
from stokehold_core.store.records import Registration

_MAX_GUESSES = 27
_BYTES_PER_TOKEN = 4
_USUAL_ANSWER_TOKENS = 256
_FILE_TOKENS = 2000  # what a document, an image or a recording counts as


def check_run(
    data: Any, sink: Sink, options: RunOptions, models: Mapping[str, Registration]
) -> dict[str, Workload] | None:
    """Where tasks are to follow from the models, a run is refused only if it would be with any."""
    if not (isinstance(data, str | os.PathLike | Sequence) or hasattr(data, "shape")):
        return None  # it may be that it can be read only once
    earlier, steps, refusals = sink.earlier() or Origin(settings={}), options.model_steps, []
    for guess in islice(product(*(_guesses(options, name, earlier, models) for name in steps)), _MAX_GUESSES):
        try:
            pipeline = Pipeline(data, sink, options, dict(zip(steps, guess, strict=True)), models)
            sink.check(pipeline.contents)
            return _workloads(pipeline, options, {model.name for model in models.values()})
        except InvalidRequest as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _guesses(
    options: RunOptions, name: str, earlier: Origin, models: Mapping[str, Registration]
) -> Iterator[Served]:
    step, was = options.model_steps[name], earlier.settings_of(name)
    tasks = [step.task]
    if step.model and not step.task:
        before = [task for task in PARAMS if (was.get("model"), was.get("task")) == (step.model, task)]
        tasks = [*(before or [task for task in PARAMS if _takes(task, step.params)] or PARAMS)]
    for task in tasks:
        is_chat = was.get("chat") if leaves_chat_open(options, name, task) else step.chat
        yield Served(models.get(step.model or ""), task, bool(is_chat))


def _takes(task: Kind, params: tuple[Any, ...]) -> bool:
    try:
        PARAMS[task].join(*params)
    except InvalidRequest:
        return False
    return True


def _workloads(pipeline: Pipeline, options: RunOptions, models: set[str]) -> dict[str, Workload]:
    """Roughly what is left to ask of each model, which decides how it is started."""
    source, reads, read_tokens = pipeline.input.source, pipeline.asking.reads, _FILE_TOKENS
    for batch in () if source.is_slow or options.image_column else islice(source.batches(reads), 1):
        cells = batch.cells
        assert cells
        values = list(map(cells.values, spellings_of(reads, cells.columns))) or cells.data
        read_tokens = len(str(values)) // len(cells) // _BYTES_PER_TOKEN
    rows = options.preview or pipeline.total or len(source.files)
    rows = max(0, rows - pipeline.sink.tally.rows // options.copies)
    workloads: dict[str, Workload] = {}
    for name, step in options.model_steps.items():
        settings, rows = pipeline.asking.settings[name], rows * (step.samples or 1) * (len(step.ask) or 1)
        answer = 0 if "labels" in settings else settings.get("params.max_tokens", _USUAL_ANSWER_TOKENS)
        prompt = read_tokens + len((step.template or "") + (step.system or "")) // _BYTES_PER_TOKEN
        own = Workload(prompt_tokens=rows * prompt, answer_tokens=rows * answer * settings.get("params.n", 1))
        for model in [step.model] if step.model else models:  # batch lines may name any
            workloads[model] = workloads[model] + own if model in workloads else own
        read_tokens += answer if settings["task"] == "generate" else 0
    return workloads
