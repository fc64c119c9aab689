"""Refuses a run before its models are loaded, for the faults that show without them, and tells its size."""

import os
from collections.abc import Sequence
from itertools import islice
from typing import Any

from more_itertools import takewhile_inclusive

from stokehold.bulk.builder import Pipeline
from stokehold.bulk.builder.inputs import Sink
from stokehold.bulk.cells import spellings_of
from stokehold.bulk.options import PARAMS, RunOptions
from stokehold.bulk.served import Models, Served, expected
from stokehold_core.settings.model import Workload

_BYTES_PER_TOKEN = 4
_USUAL_ANSWER_TOKENS = 256
_FILE_TOKENS = 2000  # what a document, an image or a recording counts as


def check_run(data: Any, sink: Sink, options: RunOptions, models: Models) -> dict[str, Workload] | None:
    """It stops after a step whose task only the model can tell, since later ones may read its columns."""
    if not (isinstance(data, str | os.PathLike | Sequence) or hasattr(data, "shape")):
        return None  # it may be that it can be read only once
    served = expected(options, models, sink.earlier())
    sure = takewhile_inclusive(lambda name: not served.get(name, Served()).is_guess, options.steps)
    checked = options.model_copy(update={"steps": {name: options.steps[name] for name in sure}})
    pipeline = Pipeline(data, sink, checked, served, models)
    sink.check(pipeline.contents)
    return _workloads(pipeline, options, {model.name for model in models.values()})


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
    workloads = dict.fromkeys(models, Workload())
    for name, step in options.model_steps.items():
        served, rows = pipeline.served[name], rows * (step.samples or 1) * (len(step.ask) or 1)
        params = PARAMS[served.task or "generate"].join(*step.params).given()
        answer = 0 if step.labels or "labels" in params else params.get("max_tokens") or _USUAL_ANSWER_TOKENS
        prompt = read_tokens + len((step.template or "") + (step.system or "")) // _BYTES_PER_TOKEN
        own = Workload(prompt_tokens=rows * prompt, answer_tokens=rows * answer * params.get("n", 1))
        for model in [served.model.name] if served.model else models:  # batch lines may name any
            workloads[model] += own
        read_tokens += answer if served.task == "generate" else 0
    return workloads
