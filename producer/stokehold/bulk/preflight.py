"""Refuses a run before its models are loaded, for the faults that show without them, and tells its size."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

from stokehold.bulk.build import Pipeline, Sink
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
    earlier = sink.earlier() or Origin(settings={})
    guesses = product(*(_guesses(options, name, earlier, models) for name in options.model_steps))
    refusals = []
    for served in islice(guesses, _MAX_GUESSES):
        try:
            pipeline = Pipeline(
                data, sink, options, dict(zip(options.model_steps, served, strict=True)), models
            )
            sink.check(pipeline.contents)
            return _workloads(pipeline, options, [model.name for model in models.values()])
        except InvalidRequest as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _guesses(
    options: RunOptions, name: str, earlier: Origin, models: Mapping[str, Registration]
) -> Iterator[Served]:
    step, was = options.model_steps[name], earlier.settings_of(name)
    model = models[step.model] if step.model else None
    task = step.task or (
        was["task"] if model and was.get("model") == model.name and was["task"] in PARAMS else None
    )
    tasks: list[Kind | None] = [task]
    if model and not task:
        tasks = [task for task in PARAMS if _takes(task, step.params)] or list(PARAMS)
    for task in tasks:
        yield Served(
            model, task, bool(was.get("chat") if leaves_chat_open(options, name, task) else step.chat)
        )


def _takes(task: Kind, params: tuple[Any, ...]) -> bool:
    try:
        PARAMS[task].join(*params)
    except InvalidRequest:
        return False
    return True


def _workloads(pipeline: Pipeline, options: RunOptions, models: list[str]) -> dict[str, Workload]:
    """Roughly what is left to ask of each model, which decides how it is started."""
    prompt_tokens = _FILE_TOKENS
    if not (pipeline.source.is_slow or options.image_column):
        cells = next((batch.cells for batch in pipeline.source.batches(pipeline.reads)), None)
        values = (
            [cells.values(name) for name in spellings_of(pipeline.reads, cells.columns)] or cells.data
            if cells
            else []
        )
        prompt_tokens = len(str(values)) // len(cells or [0]) // _BYTES_PER_TOKEN
    rows = min(pipeline.total or len(pipeline.source.files), options.preview or 2**63)
    rows = max(0, rows - pipeline.sink.tally.rows // pipeline.copies)
    workloads: dict[str, Workload] = {}
    for name, step in options.model_steps.items():
        params = pipeline.contents.origin.settings_of(name)
        rows *= step.samples or 1
        answer = 0 if params.get("labels") else params.get("params.max_tokens", _USUAL_ANSWER_TOKENS)
        prompts = rows * (len(step.ask) or 1)
        prompt = prompt_tokens + (len(step.template or "") + len(step.system or "")) // _BYTES_PER_TOKEN
        own = Workload(
            prompt_tokens=prompts * prompt, answer_tokens=prompts * answer * params.get("params.n", 1)
        )
        for model in [step.model] if step.model else set(models):  # batch lines may name any
            workloads[model] = workloads[model] + own if model in workloads else own
        prompt_tokens += answer if params["task"] == "generate" else 0
    return workloads
